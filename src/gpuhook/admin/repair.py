"""Grants of running containers: whether they still hold, and their repair."""

from ..apply import cgroup
from ..apply.cgroup import v1, v2
from ..apply.cgroup.group import Cgroup, folder_of
from ..base import deadline, files
from ..base.linux import forked
from ..host import Host, records
from ..model.errors import Refusal
from ..model.rules import Numbers
from ..vendors import identity

NO_DEVICE = (4094, 1048574)  # only a container that may open anything may open this


class Standing:
    """How one container's grant stands. Each list holds the paths of its nodes."""

    def __init__(self, record: records.Record, host: Host) -> None:
        self.record = record
        # A grant names devices. These numbers no longer stand for them, each for its reason.
        self.gone, self.moved = identity.outdated(record, host)
        self.lost: list[str] = []  # denied, although they are still its own
        self.exposed: list[str] = []  # moved, and still allowed

    def numbers(self, paths: list[str]) -> Numbers:
        return sorted({(self.record["nodes"][p][0], self.record["nodes"][p][1]) for p in paths})

    def valid(self) -> list[str]:
        return [p for p in self.record["nodes"] if p not in self.gone and p not in self.moved]

    def restorable(self) -> list[str]:
        """Nothing, once a number has moved: a grant is whole or not at all."""
        return [] if self.moved else self.lost

    def outdated(self) -> str:
        """Why the container needs a restart, if it does."""
        return "; ".join(dict.fromkeys((self.moved | self.gone).values()))


def valid_numbers(record: records.Record, host: Host) -> Numbers:
    """Those that are only gone stay: the driver may come back with them."""
    standing = Standing(record, host)
    return standing.numbers([*standing.valid(), *standing.gone])


def sweep(host: Host) -> None:
    """Drop what ended containers left."""
    records.sweep(host.store)
    v2.sweep()


def survey(host: Host) -> list[Standing]:
    running = sorted(records.running(host.store), key=lambda record: record["started"])
    standings = [Standing(record, host) for record in running]
    _ask_the_kernel(standings)
    return [s for s in standings if records.is_running(s.record)]  # an ended one has lost nothing


def _ask_the_kernel(standings: list[Standing]) -> None:
    questions = [
        (standing, place)
        for standing in standings
        if (group := _cgroup(standing.record))
        for place in (group, *_busy_children(group))
    ]
    asked = [(g, [*s.numbers(list(s.record["nodes"])), NO_DEVICE]) for s, g in questions]
    confined: dict[Standing, bool] = {}
    for (standing, group), denied in zip(questions, cgroup.denied(asked), strict=True):
        is_denied = {p: tuple(pair) in denied for p, pair in standing.record["nodes"].items()}
        if standing not in confined:  # its own cgroup comes before its children
            standing.lost = [path for path in standing.valid() if is_denied[path]]
            standing.exposed = []
            confined[standing] = NO_DEVICE in denied and group.own > 0
            if confined[standing]:
                standing.exposed = [path for path in standing.moved if not is_denied[path]]
        elif confined[standing]:  # a privileged one may restrict its children on purpose
            standing.lost = [p for p in standing.valid() if is_denied[p] or p in standing.lost]


def _busy_children(group: Cgroup) -> list[Cgroup]:
    """On v1 each has a list of its own."""
    folders = [] if group.unified or not group.own else v1.descendants(group)
    return [Cgroup(path, 0, "") for path in folders if files.text(f"{path}/cgroup.procs")]


def repair(standing: Standing) -> None:
    """Withdraw the numbers that have moved, and restore what is lost."""
    forked.call(f"repair {standing.record['container']}", lambda: _repair(standing))


def _repair(standing: Standing) -> None:
    deadline.arm()
    group = _cgroup(standing.record)
    if group is None or not records.is_running(standing.record):
        raise Refusal("its process has ended or left its cgroup", "nothing was changed")
    if standing.exposed:
        cgroup.withdraw(group, standing.numbers(standing.exposed))
    if standing.restorable():
        numbers = standing.numbers(standing.valid())
        cgroup.Lasting(group, numbers, []).wait()
        cgroup.allow(group, numbers)
    _ask_the_kernel([standing])
    if standing.restorable() or standing.exposed:
        raise Refusal("the kernel has not taken the change", "restart the container")


def _cgroup(record: records.Record) -> Cgroup | None:
    """The cgroup that was granted, if the container is still in that very one."""
    if not record["cgroup"]:
        return None
    group = Cgroup(**record["cgroup"])
    within = f"{folder_of(record['pid'])}/".startswith(group.path + "/")
    return group if within and group.identity() == record["cgroup_id"] else None

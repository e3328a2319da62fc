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
lazy from ..model.shapes import Record

NO_DEVICE = (4094, 1048574)  # only a container that may open anything may open this


class Grant:
    """A running container's grant, as the kernel has it now. Each list holds nodes' paths."""

    def __init__(self, record: Record, host: Host) -> None:
        self.record = record
        # A grant names devices. These numbers no longer stand for them, each for its reason.
        self.gone, self.moved = identity.outdated(record, host)
        self.nodes = record.get("detached", {}) | record["nodes"]
        self.lost: list[str] = []  # denied, although they are still its own
        self.exposed: list[str] = []  # moved or detached, and still allowed

    def numbers(self, paths: list[str]) -> Numbers:
        return sorted({(self.nodes[p][0], self.nodes[p][1]) for p in paths})

    def valid(self) -> list[str]:
        return [p for p in self.record["nodes"] if p not in self.gone and p not in self.moved]

    def restorable(self) -> list[str]:
        """Nothing, once a number has moved: a grant is whole or not at all."""
        return [] if self.moved else self.lost

    def outdated(self) -> str:
        """Why the container needs a restart, if it does."""
        return "; ".join(dict.fromkeys((self.moved | self.gone).values()))


def sweep(host: Host) -> None:
    """Drop what ended containers left."""
    records.sweep(host.store)
    v2.sweep()


def survey(host: Host) -> list[Grant]:
    running = sorted(records.running(host.store), key=lambda record: record["started"])
    grants = [Grant(record, host) for record in running]
    _ask_the_kernel(grants)
    return [s for s in grants if records.is_running(s.record)]  # an ended one has lost nothing


def _ask_the_kernel(grants: list[Grant]) -> None:
    questions = [
        (grant, asked)
        for grant in grants
        if (group := _cgroup(grant.record))
        for asked in (group, *_busy_children(group))
    ]
    probes = [(g, [*s.numbers(list(s.nodes)), NO_DEVICE]) for s, g in questions]
    confined: dict[Grant, bool] = {}
    for (grant, group), denied in zip(questions, cgroup.denied(probes), strict=True):
        is_denied = {p: tuple(pair) in denied for p, pair in grant.nodes.items()}
        if grant not in confined:  # its own cgroup comes before its children
            grant.lost = [path for path in grant.valid() if is_denied[path]]
            grant.exposed = []
            confined[grant] = NO_DEVICE in denied and group.own > 0
            if confined[grant]:
                barred = (*grant.moved, *grant.record.get("detached", ()))
                grant.exposed = [path for path in barred if not is_denied[path]]
        elif confined[grant]:  # a privileged one may restrict its children on purpose
            grant.lost = [p for p in grant.valid() if is_denied[p] or p in grant.lost]


def _busy_children(group: Cgroup) -> list[Cgroup]:
    """On v1 each has a list of its own."""
    folders = [] if group.unified or not group.own else v1.descendants(group)
    return [Cgroup(path, 0, "") for path in folders if files.text(f"{path}/cgroup.procs")]


def repair(grant: Grant) -> None:
    """Withdraw the numbers that have moved, and restore what is lost."""
    forked.call(f"repair {grant.record['container']}", lambda: _repair(grant))


def _repair(grant: Grant) -> None:
    deadline.arm()
    group = _cgroup(grant.record)
    if group is None or not records.is_running(grant.record):
        raise Refusal("its process has ended or left its cgroup", "nothing was changed")
    if grant.exposed:
        cgroup.withdraw(group, grant.numbers(grant.exposed))
    if grant.restorable():
        numbers = grant.numbers(grant.valid())
        cgroup.Lasting(group, numbers, []).wait()
        cgroup.allow(group, numbers)
    _ask_the_kernel([grant])
    if grant.restorable() or grant.exposed:
        raise Refusal("the kernel has not taken the change", "restart the container")


def _cgroup(record: Record) -> Cgroup | None:
    """The cgroup that was granted, if the container is still in that very one."""
    if not record["cgroup"]:
        return None
    group = Cgroup(**record["cgroup"])
    within = f"{folder_of(record['pid'])}/".startswith(group.path + "/")
    return group if within and group.identity() == record["cgroup_id"] else None

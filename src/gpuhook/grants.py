"""Grants of running containers: whether they still hold, and their repair."""

from . import cgroup, records, start
from .cgroup import Cgroup, Numbers
from .errors import Refusal
from .fastjson import Json
from .host import Host
from .inject.container import of_running
from .linux import forked, privileges


def survey(host: Host) -> list[tuple[Json, list[str]]]:
    """Each running container's record, and the nodes that the kernel now denies it."""
    running = sorted(records.running(host.store), key=lambda record: record["started"])
    groups = {r["pid"]: (group, _numbers(r)) for r in running if (group := _cgroup(r))}
    denied = dict(zip(groups, cgroup.denied(list(groups.values())), strict=True))
    return [
        (r, [path for path, pair in r["nodes"].items() if tuple(pair) in denied.get(r["pid"], ())])
        for r in running
        if records.is_running(r)  # one that ended meanwhile has lost nothing
    ]


def repair(record: Json, host: Host) -> None:
    forked.call(f"repair {record['container']}", lambda: _repair(record, host))


def _repair(record: Json, host: Host) -> None:
    start.set_deadline()
    container = of_running(record["pid"], record["own_dev"])
    # Checked after its namespace is open, so that a reused pid cannot slip in between.
    group = _cgroup(record)
    if group is None or not records.is_running(record):
        raise Refusal("its process has ended or left its cgroup", "nothing was changed")
    for driver, major in record["majors"].items():
        if host.major(driver) != major:
            raise Refusal(f"{driver} was reloaded and has a new number", "restart the container")
    numbers = _numbers(record)
    cgroup.make_lasting(group, numbers, [])
    privileges.confine(as_other_user=container.owner is not None)
    cgroup.allow(group, numbers, container)
    if cgroup.denied([(group, numbers)])[0]:
        raise Refusal("the kernel still denies its devices", "restart the container")


def _numbers(record: Json) -> Numbers:
    return sorted({(major, minor) for major, minor in record["nodes"].values()})


def _cgroup(record: Json) -> Cgroup | None:
    """The cgroup that was granted, if the container is still in that very one."""
    if not record["cgroup"]:
        return None
    group = Cgroup(**record["cgroup"])
    within = f"{cgroup.folder_of(record['pid'])}/".startswith(group.path + "/")
    return group if within and group.identity() == record["cgroup_id"] else None

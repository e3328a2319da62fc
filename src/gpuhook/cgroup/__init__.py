"""Let a container's device cgroup allow the plan's nodes, and nothing else that it did not."""

import os

from .. import files, linux
from ..bundle import Bundle
from ..errors import Refusal
from ..fastjson import Json

MOUNT = "/sys/fs/cgroup"
Numbers = list[tuple[int, int]]


class Cgroup:
    def __init__(self, path: str, own: int, unit: str) -> None:
        self.unified = is_unified()
        self.path = path  # the folder of the cgroup that holds the container's processes
        self.own = own  # how many levels, from there up, belong to this container alone
        self.unit = unit  # its systemd scope, if the systemd driver made one
        self.must_outlive_reload = False

    def own_folders(self) -> list[str]:
        """From the top down."""
        return [self.path.rsplit("/", level)[0] for level in reversed(range(self.own))]

    def identity(self) -> int | None:
        """Differs for a later cgroup of the same name."""
        stamp = files.stamp(self.path)
        return stamp[1] if stamp else None


def is_unified() -> bool:
    return os.path.exists(f"{MOUNT}/cgroup.controllers")


def folder_of(pid: int | str) -> str | None:
    """None on a host without a device controller."""
    unified = is_unified()
    for line in files.text(f"/proc/{pid}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if unified and not controllers:
            return MOUNT + path.rstrip("/")
        if not unified and "devices" in controllers.split(","):
            return f"{MOUNT}/{controllers}{path.rstrip('/')}"
    return None


def of_new_container(pid: int, inside: bool, bundle: Bundle, name: str) -> Cgroup | None:
    runtime = linux.parent(pid) if inside else "self"
    if inside and bundle.has_namespace("cgroup"):  # from in there, its path reads "/"
        linux.setns(os.open(f"/proc/{runtime}/ns/cgroup", os.O_RDONLY), linux.CLONE_NEWCGROUP)
    path = folder_of(pid)
    if path is None:
        return None
    if path == folder_of(runtime):
        return Cgroup(path, 0, "")  # started with cgroups disabled: it shares its caller's
    wanted = bundle.get(str, "linux", "cgroupsPath")
    if wanted.count(":") == 2:
        units = ["-".join(filter(None, wanted.split(":")[1:])) + ".scope"]
    else:
        units = [] if wanted else [f"runc-{name}.scope", f"crun-{name}.scope"]
    for own, unit in enumerate(reversed(path.split("/")[-2:]), 1):  # crun adds a sub-cgroup
        if unit in units:
            return Cgroup(path, own, unit)
    return Cgroup(path, 1, "")


def make_lasting(group: Cgroup | None, numbers: Numbers, rules: list[Json]) -> None:
    """systemd reapplies its own idea of the rules at any time, so it hears of ours first."""
    if group and group.unit:
        from . import systemd

        systemd.declare(group, numbers, rules)


def allow(group: Cgroup, numbers: Numbers) -> None:
    if group.unified:
        from . import v2

        settled = v2.allow(group, numbers)
    else:
        from . import v1

        settled = v1.allow(group, numbers)
    if not settled and (lost := denied([(group, numbers)])[0]):
        raise Refusal(
            "a cgroup above the container, shared with others, denies device {}:{}".format(
                *lost[0]
            ),
            f"allow GPUs in the ancestors of {group.path} (DeviceAllow= of its slice or service)",
        )


def withdraw(group: Cgroup, numbers: Numbers) -> None:
    from . import systemd, v1, v2

    if group.unit:
        systemd.withdraw(group, numbers)
    (v2 if group.unified else v1).deny(group, numbers)


def denied(questions: list[tuple[Cgroup, Numbers]]) -> list[Numbers]:
    """For each cgroup, the devices that the kernel would not let it open."""
    from . import probe

    return probe.denied(questions) if questions else []

"""A container's device cgroup, and how to find it."""

import os

from ...base import files, linux
from ...model.spec import Spec

MOUNT = "/sys/fs/cgroup"


class Cgroup:
    def __init__(self, path: str, own: int, unit: str) -> None:
        self.unified = is_unified()
        self.path = path  # the folder of the cgroup that holds the container's processes
        self.own = own  # how many levels, from there up, belong to this container alone
        self.unit = unit  # its systemd scope, if the systemd driver made one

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


def join(folder: str) -> None:
    with open(f"{folder}/cgroup.procs", "w") as procs:
        procs.write("0")


def of_container(
    pid: int, name: str, spec: Spec, *, inside: bool = False, is_running: bool = False
) -> Cgroup | None:
    runtime = linux.parent(pid) if inside else "self"
    if inside and "cgroup" in spec.namespaces:  # from in there, its path reads "/"
        with files.Descriptor(os.open(f"/proc/{runtime}/ns/cgroup", os.O_RDONLY)) as outer:
            os.setns(outer, linux.CLONE_NEWCGROUP)
    path = folder_of(pid)
    if path is None:
        return None
    if path == folder_of(runtime):
        return Cgroup(path, 0, "")  # started with cgroups disabled: it shares its caller's
    if is_running:  # its first process may have moved further down, as systemd does
        last = spec.cgroups_path.replace(":", "/").rstrip("/").rpartition("/")[2] or name
        for end in (f"/{last}/", f"-{last}.scope/"):
            above, found, _ = path.removeprefix(MOUNT).partition(end)
            path = f"{MOUNT}{above}{found}".rstrip("/")
        path += "/container" * os.path.isdir(f"{path}/container")  # crun's
    wanted = spec.cgroups_path
    if wanted.count(":") == 2:
        units = ["-".join(filter(None, wanted.split(":")[1:])) + ".scope"]
    else:
        units = [] if wanted else [f"runc-{name}.scope", f"crun-{name}.scope"]
    for own, unit in enumerate(reversed(path.split("/")[-2:]), 1):  # crun adds a sub-cgroup
        if unit in units:
            return Cgroup(path, own, unit)
    return Cgroup(path, 1, "")

"""Put a simulated host at the real paths, in a mount namespace that nothing else sees."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .. import linux
from . import SimulatedHost

MS_BIND, MS_REC, MNT_DETACH = 1 << 12, 1 << 14, 2
COVERED = (
    "/proc/driver",
    "/proc/devices",
    "/sys/class",
    "/sys/bus/pci/devices",
    "/sys/module",
    "/sys/devices/platform",
    "/etc/gpuhook",
    "/var/log",
    "/run",
    "/dev",
)


def mount(
    source: str | Path, target: str | Path, kind: str = "", flags: int = 0, data: str = ""
) -> None:
    words = (os.fsencode(source), os.fsencode(target), kind.encode())
    linux.libc("mount", *words, flags, data.encode() or None)


@contextmanager
def mounted(
    source: str | Path, target: str | Path, kind: str = "", data: str = ""
) -> Iterator[None]:
    """A file system of `kind`, or else a bind."""
    mount(source, target, kind, 0 if kind else MS_BIND | MS_REC, data)
    try:
        yield
    finally:
        linux.libc("umount2", os.fsencode(target), MNT_DETACH)


def enter_private(scratch: Path) -> None:
    """From here on, this process's mounts are its own, and `scratch` is a tmpfs."""
    linux.unshare(linux.CLONE_NEWNS)
    mount("none", "/", flags=MS_REC | linux.MS_PRIVATE)
    mount("tmpfs", scratch, "tmpfs", data="mode=755")
    # A user namespace may mount proc and sysfs only while an uncovered one exists.
    for kind in ("proc", "sysfs"):
        (scratch / kind).mkdir()
        mount(kind, scratch / kind, kind)
    # A place for /etc/gpuhook without writing to the real /etc: a copy made of binds.
    (scratch / "etc").mkdir()
    for entry in Path("/etc").iterdir():
        copy = scratch / "etc" / entry.name
        if entry.is_symlink():
            copy.symlink_to(os.readlink(entry))
        else:
            copy.mkdir() if entry.is_dir() else copy.touch()
            mount(entry, copy, flags=MS_BIND | MS_REC)
    (scratch / "etc/gpuhook").mkdir(exist_ok=True)
    mount(scratch / "etc", "/etc", flags=MS_BIND | MS_REC)


@contextmanager
def _copy_of_dev(copy: Path) -> Iterator[None]:
    """A start makes the host's nodes, and simulated ones must not land in the real /dev."""
    copy.mkdir(exist_ok=True)
    with mounted("tmpfs", copy, "tmpfs", "mode=755"):
        for entry in Path("/dev").iterdir():
            info = entry.lstat()
            if entry.name.startswith(("nvidia", "gdrdrv", "dri", "kfd")):
                continue
            if entry.is_symlink():
                (copy / entry.name).symlink_to(os.readlink(entry))
            elif entry.is_dir():
                (copy / entry.name).mkdir()
                mount(entry, copy / entry.name, flags=MS_BIND | MS_REC)
            elif entry.is_char_device():
                os.mknod(copy / entry.name, info.st_mode, info.st_rdev)
                (copy / entry.name).chmod(info.st_mode)
        yield


@contextmanager
def active(host: SimulatedHost, paths: tuple[str, ...] = COVERED) -> Iterator[None]:
    with ExitStack() as stack:
        if "/dev" in paths:
            stack.enter_context(_copy_of_dev(host.path("/dev")))
        for path in paths:
            if os.path.exists(path):
                stack.enter_context(mounted(host.path(path), path))
        yield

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
def active(host: SimulatedHost, paths: tuple[str, ...] = COVERED) -> Iterator[None]:
    with ExitStack() as stack:
        for path in paths:
            if os.path.exists(path):
                stack.enter_context(mounted(host.path(path), path))
        yield

"""Put a simulated host at the real paths, in a mount namespace that nothing else sees."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..base.linux import mounts
from ..base.linux.mounts import MS_BIND, MS_REC, mount, mounted
from . import COVERED, SimulatedHost


@contextmanager
def private(prefix: str) -> Iterator[Path]:
    """A scratch folder, in a mount namespace where a simulated host can be made active."""
    with mounts.scratch(prefix) as scratch:
        _prepare(scratch)
        yield scratch


def _prepare(scratch: Path) -> None:
    # A user namespace may mount proc and sysfs only while an uncovered one exists.
    for kind in ("proc", "sysfs"):
        (scratch / kind).mkdir()
        mount(kind, scratch / kind, kind)
    # For as long as the namespace lasts: a process can outlive the host that it was started on.
    for folder in (Path("/etc"), Path("/run")):
        _cover_with_binds(folder, scratch / folder.name)
    Path("/etc/gpuhook").mkdir()
    mount("tmpfs", "/var/log", "tmpfs")
    with _copy_of_dev(scratch / "dev"):
        mount(scratch / "dev", "/dev", flags=MS_BIND | MS_REC)


def _cover_with_binds(folder: Path, copy: Path) -> None:
    """All but our own files are the real ones, and nothing new lands among those."""
    copy.mkdir()
    for entry in (entry for entry in folder.iterdir() if entry.name != "gpuhook"):
        place = copy / entry.name
        if entry.is_symlink():
            place.symlink_to(os.readlink(entry))
        else:
            place.mkdir() if entry.is_dir() else place.touch()
            mount(entry, place, flags=MS_BIND | MS_REC)
    mount(copy, folder, flags=MS_BIND | MS_REC)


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

"""The copies of gpuhook that the chart's pods keep on the host, where runtimes can run the hook.

Each pod has its own, with its own settings, so an upgrade changes nothing under a start. One copy
is active: the engine's links lead to it, and it stays when its pod has gone. A pod holds a lock on
its copy, and any pod may remove one that is neither locked nor active, nor has lately been.
"""

import fcntl
import os
import re
import shutil
import time
from pathlib import Path

from ..base import files, launchers, linux
from ..model.errors import Refusal

ACTIVE = "active"
NAMES = re.compile(r"copy-[0-9a-f-]+|pod-[0-9a-f-]+")  # the second are release 0.2's
GRACE_SECONDS = 20  # between a container's creation, which may name a copy, and its start
REMEDY = "set the chart's hostFolder to another folder"


def install(source: Path, copy: Path, extras: dict[Path, str]) -> int:
    """Copy `source`, unless that is done. Returns the lock. It runs where imports must fail."""
    _check(copy.parent)
    while True:  # another pod may be removing it just now
        copy.mkdir(exist_ok=True)
        fcntl.flock(lock := os.open(copy, os.O_RDONLY), fcntl.LOCK_EX)
        if os.fstat(lock).st_nlink:
            break
        os.close(lock)
    if not (copy / "complete").exists():
        # Not copytree, which would bring the container's SELinux labels along.
        for above, _, names in os.walk(source):
            (target := copy / os.path.relpath(above, source)).mkdir(exist_ok=True)
            for name in names:
                shutil.copy(f"{above}/{name}", target / name)
        python = f"{copy}/python/bin/python3"
        programs = {Path("bin", p): launchers.installed(p, python) for p in launchers.PROGRAMS}
        for path, text in (extras | programs).items():
            (copy / path).write_text(text)
        # Every container's start will need it, also after a power cut.
        linux.libc("syncfs", lock)
        (copy / "complete").touch()
    return lock


def _check(folder: Path) -> None:
    if not re.fullmatch(r"[\w/.+@-]{1,120}", str(folder)):
        raise Refusal(f"{folder} is too long or odd for the first line of a script", REMEDY)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"cannot make {folder} on the host: {error.strerror}", REMEDY) from None
    if os.statvfs(folder).f_flag & (os.ST_NOEXEC | os.ST_RDONLY):
        raise Refusal(f"the host's {folder} is mounted noexec or read-only", REMEDY)
    for path in (folder.resolve(), *folder.resolve().parents, *folder.parents):
        if path.stat().st_uid or path.stat().st_mode & 0o022:
            raise Refusal(f"others than root may write to the host's {path}", REMEDY)


def active(folder: Path) -> Path | None:
    return link.readlink() if (link := folder / ACTIVE).is_symlink() else None


def has_pod(copy: Path) -> bool:
    try:
        with files.Descriptor(os.open(copy, os.O_RDONLY | os.O_NOFOLLOW)) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def others(copy: Path) -> list[Path]:
    return [p for p in copy.parent.iterdir() if NAMES.fullmatch(p.name) and p != copy]


def remove_others(copy: Path) -> None:
    for other in others(copy):
        try:
            with files.Descriptor(os.open(other, os.O_RDONLY | os.O_NOFOLLOW)) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_idle = abs(time.time() - os.fstat(lock).st_mtime) > GRACE_SECONDS
                if is_idle and other != active(copy.parent):
                    remove(other)
        except BlockingIOError, FileNotFoundError:
            pass


def remove(copy: Path) -> None:
    (copy / "complete").unlink(missing_ok=True)  # so that no half is ever taken for the whole
    shutil.rmtree(copy)

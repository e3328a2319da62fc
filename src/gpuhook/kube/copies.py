"""The copies of gpuhook that the chart's pods keep on the host, where runtimes can run the hook.

Each pod has its own, with its own settings, so an upgrade changes nothing under a start. A pod
holds a lock on its copy, and any other pod may remove one that is not locked.
"""

import fcntl
import glob  # noqa: F401 - pathlib imports it lazily, and on the host nothing can be imported
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..base import files
from ..model.errors import Refusal
from ..setup import links

PREFIX = "pod-"
TREE = "tree"
CDI_HOOK = Path("bin/gpuhook-cdi-hook")
REMEDY = "set the chart's hostFolder to another folder"


def place(folder: str, pod_uid: str) -> Path:
    """A new one for each boot: after a power cut, files may be torn."""
    return Path(folder, f"{PREFIX}{pod_uid}-{files.text('/proc/sys/kernel/random/boot_id')[:8]}")


def install(source: Path, home: Path, extras: dict[Path, str]) -> int:
    """Copy `source` to `home`/tree, unless that is there. Returns the lock."""
    _check(home.parent)
    while True:  # another pod may be removing it just now
        home.mkdir(exist_ok=True)
        fcntl.flock(lock := os.open(home, os.O_RDONLY), fcntl.LOCK_EX)
        if os.fstat(lock).st_nlink:
            break
        os.close(lock)
    if not (home / TREE).exists():
        draft = home / "draft"
        # Not copytree, which would bring the container's SELinux labels along.
        for above, _, names in os.walk(source):
            (target := draft / os.path.relpath(above, source)).mkdir(exist_ok=True)
            for name in names:
                shutil.copy(f"{above}/{name}", target / name)
        for path, text in extras.items():
            (draft / path).write_text(text)
        draft.rename(home / TREE)
    return lock


def _check(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"cannot make {folder} on the host: {error.strerror}", REMEDY) from None
    if os.statvfs(folder).f_flag & (os.ST_NOEXEC | os.ST_RDONLY):
        raise Refusal(f"the host's {folder} is mounted noexec or read-only", REMEDY)
    for path in (folder.resolve(), *folder.resolve().parents, *folder.parents):
        if path.stat().st_uid or path.stat().st_mode & 0o022:
            raise Refusal(f"others than root may write to the host's {path}", REMEDY)


def supply(names: list[Path], home: Path, *, take_over: bool) -> None:
    """Lead each free name to our CDI hook. To `take_over` is to take those of other pods too."""
    for name in names:
        if not name.exists() or (take_over and _leads_to(name, home.with_name(f"{PREFIX}*"))):
            try:
                links.point(name, str(home / TREE / CDI_HOOK))
            except OSError as error:
                cause = f"cannot make the host's {name}: {error.strerror}"
                raise Refusal(cause, "name another path in the chart's cdiHookPaths") from None


def hand_over(names: list[Path], home: Path) -> None:
    """To a pod that goes on, as when an upgrade is rolled back."""
    ours = [name for name in names if _leads_to(name, home)]
    heirs = [other for other, is_free in _others(home) if not is_free and (other / TREE).exists()]
    if heirs:
        return supply(ours, heirs[0], take_over=True)
    for name in ours:
        name.unlink()


def _leads_to(name: Path, home: Path) -> bool:
    return name.is_symlink() and name.readlink().match(f"{home.name}/{TREE}/{CDI_HOOK}")


def remove_others(home: Path) -> None:
    """Those of pods that were killed, or went with a reboot."""
    for other, is_free in _others(home):
        if is_free:
            remove(other)


def remove(home: Path) -> None:
    if (home / TREE).exists():
        (home / TREE).rename(home / "gone")  # so that no half is ever taken for the whole
    shutil.rmtree(home)


def _others(home: Path) -> Iterator[tuple[Path, bool]]:
    """Each with whether it is free. Then we hold its lock, until the next is asked for."""
    for other in sorted(set(home.parent.glob(f"{PREFIX}*-{'[0-9a-f]' * 8}")) - {home}):
        try:
            with files.Descriptor(os.open(other, os.O_RDONLY | os.O_NOFOLLOW)) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield other, True
        except BlockingIOError:
            yield other, False
        except FileNotFoundError:
            pass

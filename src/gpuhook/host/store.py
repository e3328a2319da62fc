"""/run/gpuhook: caches and records. Any of it may be deleted, torn or unwritable at any time."""

import posix
lazy import fcntl
lazy import os
lazy import time
lazy from collections.abc import Callable
lazy from typing import Any

from .. import __version__
from ..base import fastjson, files

FOLDER = "/run/gpuhook"
LOCK_WAIT_SECONDS = 8


class Store:
    def __init__(self, folder: str, *, writable: bool = True) -> None:
        self.folder = folder
        self.writable = writable

    def get(self, name: str) -> Any:
        """The stored value, if no one else could have written it."""
        try:
            if not _only_ours(posix.lstat(self.folder)):
                return None
            flags = posix.O_RDONLY | posix.O_NOFOLLOW | posix.O_NONBLOCK
            with open(posix.open(f"{self.folder}/{name}", flags), "rb", buffering=0) as file:
                if _only_ours(posix.fstat(file.fileno())):
                    return fastjson.loads(file.readall() or b"")
        except OSError, ValueError, RecursionError:
            pass
        return None

    def put(self, name: str, value: object) -> bool:
        if not self.prepare():
            return False
        try:
            files.replace(f"{self.folder}/{name}", fastjson.dumps(value), 0o600)
        except OSError:
            return False
        return True

    def recall(self, name: str, key: object) -> Any:
        """What this release remembered under that very key, or None."""
        entry = self.get(name)
        fresh = isinstance(entry, dict) and entry.get("key") == [__version__, key]
        return entry.get("value") if fresh else None

    def remember(self, name: str, key: object, value: object) -> None:
        self.put(name, {"key": [__version__, key], "value": value})

    def cached[T](
        self,
        name: str,
        key: object,
        compute: Callable[[], T],
        is_usable: Callable[[T], bool] = lambda _: True,
    ) -> T:
        """`compute()`, remembered for as long as `key` stays the same and it `is_usable`."""

        def stored() -> T | None:
            value = self.recall(name, key)
            return value if value is not None and is_usable(value) else None

        value = stored()
        if value is None:
            with self.locked(name):
                if (value := stored()) is None:
                    self.remember(name, key, value := compute())
        return value

    def prepare(self) -> bool:
        """Whether the folder is there, and ours alone to write to."""
        try:
            if self.writable and not files.stat(self.folder, follow_links=False):
                os.makedirs(self.folder, 0o700, exist_ok=True)
            return self.writable and _only_ours(posix.lstat(self.folder))
        except OSError:
            return False

    def locked(self, name: str, seconds: int = LOCK_WAIT_SECONDS) -> files.Owner:
        """After a boot many containers start at once: one computes, the others wait for it."""
        flags, owner = posix.O_CREAT | posix.O_NOFOLLOW | posix.O_NONBLOCK, files.Owner()
        try:
            if not self.prepare():
                return owner
            lock = owner.own(posix.open(f"{self.folder}/{name}.lock", flags, 0o600))
        except OSError:
            return owner
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.01)
        return owner


def _only_ours(info: posix.stat_result) -> bool:
    return info.st_uid == posix.geteuid() and not info.st_mode & 0o022

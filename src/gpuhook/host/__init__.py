"""The machine that gpuhook runs on: its files, its kernel's device numbers, its settings."""

import posix
lazy from collections.abc import Callable
lazy from typing import Any

from ..base import deadline, files
from ..model.errors import explain
from . import settings
from .store import FOLDER, Store

LAST_SECONDS = 2  # what is left for the rest, once a deadline has passed


class Host:
    def __init__(
        self, store: Store, *, rootless: bool = False, prefix: str = "", checked: bool = True
    ) -> None:
        self.store = store
        self.rootless = rootless  # the engine is in a user namespace, or runs as a user
        self.prefix = prefix  # where a simulated host lies; empty for the real one
        self.tried_modules: dict[str, str] = {}  # and why each failed, if it did
        self._memo: dict[str, Any] = {}
        self.read_settings(checked=checked)

    @classmethod
    def current(cls, *, in_containers_user_namespace: bool = False) -> Host:
        """The host as the engine that called us may use it."""
        user = _rootless_user()
        store = Store(_folder_of(user))
        rootless = user is not None and not in_containers_user_namespace
        return cls(store, rootless=rootless, checked=False)

    @classmethod
    def real(cls) -> Host:
        """As a rootful engine's hook sees it, whoever is asking."""
        host = cls(Store(FOLDER, writable=posix.geteuid() == 0))
        host.may_load_modules &= posix.geteuid() == 0
        return host

    @classmethod
    def to_look_at(cls, *, rootless: bool = False) -> Host:
        """Nothing is written, not even a cache. A user sees the records of their own engine."""
        return cls(Store(_folder_of(_rootless_user()), writable=False), rootless=rootless)

    def read_settings(self, *, checked: bool) -> None:
        """It never stops a start: after any fault they count as broken."""
        try:
            self.settings = settings.load(self.store, self.prefix, checked=checked)
        except (Exception, deadline.Timeout) as error:
            if isinstance(error, deadline.Timeout):
                deadline.arm(LAST_SECONDS)
            self.settings = settings.broken(self.store, f"reading them failed: {explain(error)}")
        self.may_load_modules = self.settings.load_modules and not self.rootless

    def is_users(self) -> bool:
        return self.store.folder.startswith("/run/user/") and (
            self.rootless or not self.store.writable
        )

    def text(self, path: str) -> str:
        return files.text(self.prefix + path)

    def names(self, folder: str) -> list[str]:
        return files.names(self.prefix + folder)

    def exists(self, path: str) -> bool:
        return bool(files.stat(self.prefix + path))

    def once[T](self, key: str, look: Callable[[], T]) -> T:
        """What need not be looked up twice in one start, unless a module is loaded between."""
        key += f" {len(self.tried_modules)}"
        if key not in self._memo:
            self._memo[key] = look()
        found: T = self._memo[key]
        return found

    def majors(self) -> dict[str, int]:
        """Asked of the kernel at each start: reloading a module changes its major."""

        def read() -> dict[str, int]:
            characters = self.text("/proc/devices").partition("Block devices")[0]
            rows = (row for row in map(str.split, characters.splitlines()) if len(row) == 2)
            return {name: int(n) for n, name in rows if n.isascii() and n.isdigit() and len(n) < 5}

        return self.once("majors", read)

    def major(self, driver: str) -> int | None:
        return self.majors().get(driver)


def _folder_of(user: int | None) -> str:
    return FOLDER if user is None else f"/run/user/{user}/gpuhook"


def _rootless_user() -> int | None:
    """The engine's user as the host knows it, unless that is the real root."""
    mapping = files.text("/proc/self/uid_map").split()
    if not mapping or mapping == ["0", "0", "4294967295"]:
        return posix.geteuid() or None
    return int(mapping[1])

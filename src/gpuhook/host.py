"""The machine that gpuhook runs on: its files, its kernel's device numbers, its settings."""

import posix

from . import deadline, files, settings
from .errors import explain
from .fastjson import Json
from .store import FOLDER, Store

LAST_SECONDS = 2


class Host:
    _current: "Host | None" = None

    def __init__(
        self, store: Store, rootless: bool = False, prefix: str = "", fault: str = ""
    ) -> None:
        """With a `fault`, the settings are not read, and count as broken for that reason."""
        self.store = store
        self.rootless = rootless
        self.prefix = prefix  # where a simulated host lies; empty for the real one
        self.settings = settings.broken(store, fault) if fault else settings.load(store, prefix)
        self.log: int | None = None  # its descriptor, while it is held open
        self.memo: dict[str, Json] = {}  # what need not be looked up twice in one start
        self.majors: dict[str, int] = {}  # as last read
        self.may_load_modules = self.settings.load_modules and not rootless
        self.tried_modules: dict[str, str] = {}  # and why each failed, if it did

    @classmethod
    def current(cls) -> "Host":
        """The host as the engine that called us may use it. Its settings never stop a start."""
        try:
            Host._current = cls(*_engines_store())
        except (Exception, deadline.Timeout) as error:
            Host._current = cls(*_engines_store(), fault=f"reading them failed: {explain(error)}")
            deadline.arm(LAST_SECONDS if isinstance(error, deadline.Timeout) else deadline.SECONDS)
        return Host._current

    @classmethod
    def known(cls) -> "Host":
        """The one that this process has been working with."""
        return Host._current or cls.current()

    def text(self, path: str) -> str:
        return files.text(self.prefix + path)

    def names(self, folder: str) -> list[str]:
        return files.names(self.prefix + folder)

    def exists(self, path: str) -> bool:
        return files.exists(self.prefix + path)

    def major(self, driver: str) -> int | None:
        """Asked of the kernel at each start: reloading a module changes its major."""
        if driver not in self.majors:
            characters = self.text("/proc/devices").partition("Block devices")[0]
            rows = (line.split() for line in characters.splitlines())
            self.majors = {r[1]: int(r[0]) for r in rows if len(r) == 2 and is_number(r[0])}
        return self.majors.get(driver)


def _engines_store() -> tuple[Store, bool]:
    user = rootless_user()
    return Store(FOLDER if user is None else f"/run/user/{user}/gpuhook"), user is not None


def rootless_user() -> int | None:
    """The engine's user as the host knows it, unless that is the real root."""
    mapping = files.text("/proc/self/uid_map").split()
    if not mapping or mapping == ["0", "0", "4294967295"]:
        return posix.geteuid() or None
    return int(mapping[1])


def is_number(text: str) -> bool:
    """Whether int() will take it, and it is short enough to be an index or a device number."""
    return text.isascii() and text.isdigit() and len(text) < 10


def drm_minor(name: str) -> int | None:
    """The kernel names a DRM node after its minor. Connectors and controlD* are no nodes."""
    number = name.removeprefix("card").removeprefix("renderD")
    return int(number) if number != name and is_number(number) else None

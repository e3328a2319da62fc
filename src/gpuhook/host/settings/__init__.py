"""Settings as the start path reads them: a validated snapshot, checked with a few stat calls."""

from ...base import files
from ..store import Store
from .keys import Settings
lazy from . import reader

MAIN_FILE = "/etc/gpuhook/config.toml"
DROP_INS = "/etc/gpuhook/conf.d"
CHARTS_FILE = f"{__file__.rpartition('/')[0]}/chart.toml"  # only in a copy that a pod installed
_CHARTS_STAMP = files.stamp(CHARTS_FILE)
IS_CHARTS = bool(_CHARTS_STAMP)
# Beside a package, or during an upgrade, two installations must not take turns at one snapshot.
SNAPSHOT = f"settings-{_CHARTS_STAMP[1]}.json" if _CHARTS_STAMP else "settings.json"


def paths(prefix: str = "") -> list[str]:
    """The files, in the order in which they apply."""
    found = files.names(prefix + DROP_INS)
    names = [name for name in found if name.endswith(".toml") and not name.startswith(".")]
    drop_ins = [f"{prefix}{DROP_INS}/{name}" for name in names]
    return [prefix + MAIN_FILE, *drop_ins, *([CHARTS_FILE] if _CHARTS_STAMP else [])]


def load(store: Store, prefix: str = "", *, checked: bool = True) -> Settings:
    """A full check takes pydantic and 16 MiB, and a hook may be charged to its pod's memory."""

    def read() -> dict[str, object]:
        return reader.snapshot(paths(prefix), _earlier(store), checked=checked)

    def is_usable(values: dict[str, object]) -> bool:
        return not checked or bool(values.get("is_checked", True))

    settings = Settings()
    key = [[path, files.stamp(path)] for path in paths(prefix)]
    if len(key) > 1 or files.stat(prefix + MAIN_FILE, follow_links=False):
        vars(settings).update(store.cached(SNAPSHOT, key, read, is_usable))
    return settings


def broken(store: Store, fault: str) -> Settings:
    """For this process alone: the fault may pass."""
    settings = Settings()
    earlier = _earlier(store)
    vars(settings).update({key: earlier[key] for key in ("runtime", "log_file") if key in earlier})
    settings.error = fault
    return settings


def _earlier(store: Store) -> dict[str, object]:
    previous = store.get(SNAPSHOT)
    return (previous.get("value") if isinstance(previous, dict) else None) or {}

"""Settings as the start path reads them: a validated snapshot, checked with a few stat calls."""

from .. import files
from ..fastjson import Json
from ..store import Store

MAIN_FILE = "/etc/gpuhook/config.toml"
DROP_INS = "/etc/gpuhook/conf.d"
CAPABILITIES = ("compute", "utility", "graphics", "video", "display", "ngx", "compat32")
SNAPSHOT = "settings.json"


class Settings:
    """The defaults. `model.py` describes and validates each of them."""

    trust_env = "privileged"
    shared_devices: "tuple[str, ...]" = ()
    capabilities: "tuple[str, ...]" = CAPABILITIES
    driver_root = ""
    device_root = ""
    library_dirs: "tuple[str, ...]" = ()
    load_modules = True
    check_requirements = True
    cuda_compat = "auto"
    runtime = ""
    log_file = "/var/log/gpuhook.log"
    debug = False

    error = ""  # why the files are not in force; no GPU is granted until it is mended


def paths(prefix: str = "") -> list[str]:
    """The files, in the order in which they apply."""
    found = files.names(prefix + DROP_INS)
    names = [name for name in found if name.endswith(".toml") and not name.startswith(".")]
    return [prefix + MAIN_FILE] + [f"{prefix}{DROP_INS}/{name}" for name in names]


def load(store: Store, prefix: str = "") -> Settings:
    settings = Settings()
    key: Json = [[path, files.stamp(path)] for path in paths(prefix)]
    if len(key) > 1 or files.exists(key[0][0], follow_links=False):
        vars(settings).update(store.cached(SNAPSHOT, key, lambda: _snapshot(store, prefix)))
    return settings


def broken(store: Store, fault: str) -> Settings:
    """For this process alone: the fault may pass."""
    settings = Settings()
    earlier = _earlier(store)
    vars(settings).update({key: earlier[key] for key in ("runtime", "log_file") if key in earlier})
    settings.error = fault
    return settings


def _earlier(store: Store) -> Json:
    previous = store.get(SNAPSHOT)
    return (previous.get("value") if isinstance(previous, dict) else None) or {}


def _snapshot(store: Store, prefix: str) -> Json:
    from . import reader

    return reader.snapshot(paths(prefix), _earlier(store))

"""Where the driver's files are. The search runs again when a folder that it read changes."""

from ...base import files
from ...host import Host
lazy from . import search
lazy from .shapes import DriverFiles, Listing

# The GPU Operator's driver container, GKE's installer, the host's own packages.
ROOTS = ("/run/nvidia/driver", "/home/kubernetes/bin/nvidia", "")


def roots(host: Host) -> list[str]:
    if host.settings.driver_root:
        return [host.settings.driver_root.rstrip("/")]
    return [root for root in ROOTS if not root or host.exists(root)]


def device_roots(host: Host) -> list[str]:
    if host.settings.device_root:
        return [host.settings.device_root.rstrip("/")]
    return list(dict.fromkeys([*roots(host), ""]))


def find(host: Host, version: str) -> DriverFiles:
    """The files of the loaded driver's version, from the first root that has them."""

    def look() -> DriverFiles:
        return search.search(host, roots(host), version)

    key = [version, roots(host), list(host.settings.library_dirs)]
    return host.once("driver", lambda: host.store.cached("driver.json", key, look, is_fresh))


def is_fresh(found: DriverFiles | Listing) -> bool:
    return all(files.stamp(path) == stamp for path, stamp in found["stamps"].items())


def core_libraries(found: DriverFiles | Listing, *more: str) -> list[str]:
    """To load in this order: NVML loads libcuda by name, which the host's loader may not know."""
    paths = {lib["stem"]: lib["path"] for lib in reversed(found["libraries"]) if lib["wide"]}
    return [paths[stem] for stem in ("libcuda", "libnvidia-ml", *more) if stem in paths]

"""Where the driver's files are. The search runs again when one of these folders changes."""

import os

from ... import files
from ...fastjson import Json
from ...host import Host

# The GPU Operator's driver container, GKE's installer, the host's own packages.
ROOTS = ("/run/nvidia/driver", "/home/kubernetes/bin/nvidia", "")
MULTIARCH = f"{os.uname().machine}-linux-gnu"
LIBRARY_TOPS = (
    f"/usr/lib/{MULTIARCH}",
    "/usr/lib64",
    "/usr/lib",
    "/lib64",
    "/lib",
    "/usr/local/lib",
    "/usr/lib/i386-linux-gnu",
    "/usr/lib32",
)
LIBRARY_SUBFOLDERS = ("", "/nvidia", "/nvidia/current", "/vdpau", "/nvidia/xorg")
XORG_FOLDERS = ("/xorg/modules/drivers", "/xorg/modules/extensions")
PROGRAM_FOLDERS = ("/usr/bin", "/bin", "/usr/sbin", "/usr/local/bin", "/opt/bin")
DATA_TOPS = ("/etc", "/usr/local/share", "/usr/share", "")
DATA_FOLDERS = (
    "vulkan/icd.d",
    "vulkan/implicit_layer.d",
    "glvnd/egl_vendor.d",
    "egl/egl_external_platform.d",
    "nvidia",
)
FIRMWARE_TOPS = ("/lib/firmware/updates", "/lib/firmware", "/firmware")


def roots(host: Host) -> list[str]:
    if host.settings.driver_root:
        return [host.settings.driver_root.rstrip("/")]
    return [root for root in ROOTS if not root or host.exists(root)]


def device_roots(host: Host) -> list[str]:
    if host.settings.device_root:
        return [host.settings.device_root.rstrip("/")]
    return list(dict.fromkeys([*roots(host), ""]))


def library_folders(host: Host) -> list[str]:
    found = [top + sub for top in LIBRARY_TOPS for sub in (*LIBRARY_SUBFOLDERS, *XORG_FOLDERS)]
    return [*host.settings.library_dirs, *found]


def find(host: Host, version: str) -> Json:
    """The files of the loaded driver's version, from the first root that has them."""

    def search() -> Json:
        from . import search

        return search.search(host, version)

    def is_usable(found: Json) -> bool:
        return all(files.stamp(path) == stamp for path, stamp in found["stamps"])

    if "driver" not in host.memo:
        key = [version, roots(host), list(host.settings.library_dirs)]
        host.memo["driver"] = host.store.cached("driver.json", key, search, is_usable)
    return host.memo["driver"]

"""Whether a running container has what GPUs need, from us or from any other tool."""

import os

from ..base import files
from ..host import Host
from ..model import plan
from ..model.spec import Request
from . import VENDORS, dispatch

LIBRARY_FOLDERS = (f"/usr/lib/{os.uname().machine}-linux-gnu", "/usr/lib64", "/usr/lib")
# Ours, the host's or the operator's as pods mount them, and GKE's.
DRIVER_FOLDERS = [f"{plan.HOME}/lib", "/dev/gpuhook/lib", "/usr/local/nvidia/lib64"]
DRIVER_FOLDERS += [
    root + folder
    for root in ("", "/run/nvidia/driver", "/driver-root", "/host")
    for folder in LIBRARY_FOLDERS
]


def has_gpus(name: str, image: plan.ImageReader, host: Host) -> bool:
    vendor = VENDORS[name]
    folder = "/dev/dri" if vendor.is_drm else "/dev"
    found = (files.device(image.stat(f"{folder}/{node}")) for node in image.names(folder))
    numbers = [pair for pair in found if pair and pair[0] == vendor.major]
    if vendor.is_drm:
        return dispatch.owns_a_node(Request(name, "engine", "", [], numbers), host)
    libraries = (
        f"{top}/{stem}.so.1" for top in DRIVER_FOLDERS for stem in ("libcuda", "libnvidia-ml")
    )
    # A committed image can have the empty files that another tool once mounted over.
    return bool(numbers) and any(info and info.st_size for info in map(image.stat, libraries))

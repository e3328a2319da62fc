"""Intel GPUs under i915 or xe, in PCI order."""

import os

from ...host import Host
from .. import drm_minor
from .gpu import DrmGpu

DRM = "/sys/class/drm"


def find(host: Host) -> list[DrmGpu]:
    found = []
    for card in host.names(DRM):
        device = f"{DRM}/{card}/device"
        if not card.startswith("card") or drm_minor(card) is None:
            continue
        driver = os.path.basename(os.path.realpath(f"{host.prefix}{device}/driver"))
        if host.text(f"{device}/vendor").strip() != "0x8086" or driver not in ("i915", "xe"):
            continue
        if host.text(f"{device}/sriov_numvfs").strip() not in ("", "0"):
            continue  # its virtual functions belong to others
        address = os.path.basename(os.path.realpath(host.prefix + device))
        model = f"{driver} {host.text(f'{device}/device').strip()}"
        found.append(DrmGpu("intel", "", address, model, host.names(f"{device}/drm")))
    found.sort(key=lambda gpu: gpu.address)
    for index, gpu in enumerate(found):
        gpu.index = str(index)
    return found

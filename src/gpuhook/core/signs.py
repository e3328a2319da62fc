"""Without a usable config.json, look for signs of a request: a container with none must start."""

import os

from ..base import files
from ..host import Host
from ..vendors import ENV_SIGNS, VENDORS

MARKERS = [vendor.markers.removeprefix("/var") + "/" for vendor in VENDORS.values()]
NEEDY = [vendor for vendor in VENDORS.values() if not vendor.is_drm]  # DRM nodes work without us
OUTRIGHT = {*(b'"major":%d' % vendor.major for vendor in NEEDY), *map(str.encode, MARKERS)}
ADMIN = b'"CAP_SYS_ADMIN"'


def in_text(path: str, host: Host) -> bool:
    """Searches in constant memory, however large or deep the file is."""
    found = set()
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            left, tail = os.fstat(file.fileno()).st_size, b""
            while left > 0 and (block := file.read(1 << 20)):
                window = tail + block.translate(None, b" \t\r\n\\\0")
                found |= {sign for sign in (*OUTRIGHT, *ENV_SIGNS, ADMIN) if sign in window}
                left, tail = left - len(block), window[-64:]
    except OSError, ValueError:
        return False
    trusted = ADMIN in found or host.settings.trust_env == "always"
    return bool(found & OUTRIGHT or (trusted and found & set(ENV_SIGNS)))


def in_process(pid: int, runtime: int) -> bool:
    """Whether the runtime has given the container's first process a marker, or a GPU's node."""
    for place in _mount_points(pid) - _mount_points(runtime):
        if any(sign in place for sign in MARKERS):
            return True
        if place.endswith("/dev"):
            folder = f"/proc/{pid}/root{place}"
            if any(_is_gpu(f"{folder}/{name}") for name in files.names(folder)):
                return True
    return False


def _mount_points(pid: int) -> set[str]:
    rows = map(str.split, files.text(f"/proc/{pid}/mountinfo").splitlines())
    return {row[4].replace("\\040", " ") for row in rows}


def _is_gpu(path: str) -> bool:
    numbers = files.device(files.stat(path, follow_links=False))
    return any(numbers and vendor.may_own(*numbers) for vendor in NEEDY)

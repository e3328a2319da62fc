"""Without config.json, tell whether a container wants a GPU: one that does not must start."""

from . import files
from .errors import wrong_stage
from .host import Host
from .request import DRM_MAJOR, MARKER_FOLDERS, NVIDIA_MAJOR

MARKERS = [folder.removeprefix("/var") + "/" for folder in MARKER_FOLDERS.values()]
OUTRIGHT = {b'"major":%d' % NVIDIA_MAJOR, b'"major":%d' % DRM_MAJOR, *map(str.encode, MARKERS)}
BY_ENV = {b"_VISIBLE_DEVICES=", b'"CUDA_VERSION='}
ADMIN = b'"CAP_SYS_ADMIN"'


def may_be_granted(path: str) -> bool:
    """Search, in constant memory, a config.json that is too large or deep to parse."""
    found = set()
    with open(path, "rb") as file:
        tail = b""
        while block := file.read(1 << 20):
            window = tail + block.translate(None, b" \t\r\n\\")
            found |= {sign for sign in (*OUTRIGHT, *BY_ENV, ADMIN) if sign in window}
            tail = window[-64:]
    host = Host.current()
    trusted = ADMIN in found or host.rootless or host.settings.trust_env == "always"
    return bool(found & OUTRIGHT or (trusted and found & BY_ENV))


def refuse_if_gpus_are_mounted() -> None:
    """In a user namespace a createContainer hook cannot read the bundle, but sees its mounts."""
    mounts = files.text("/proc/self/mountinfo")
    if any(sign in mounts for sign in (*MARKERS, "/dev/nvidiactl")):
        raise wrong_stage("a user namespace")

"""Whether a container asks for a GPU, and for which. Nothing here is trusted yet."""

lazy import os

from ..model.spec import Request, Spec, markers, split
from ..vendors import DOCKERS_HOOK, MARKERS_WORD, VARIABLE_WORDS, VENDORS, Vendor
lazy from ..base import files, linux

NEEDY = [vendor for vendor in VENDORS.values() if not vendor.is_drm]  # DRM nodes work without us
ADMIN = b'"CAP_SYS_ADMIN"'


def read(spec: Spec) -> list[Request]:
    """Every request in the spec, each vendor's in order of precedence.

    The kubelet's has no ids yet: only the host can tell whether there are any.
    """
    requests = []
    # Nodes by number and rule, never by path: an annotation can give /dev/fuse any name.
    numbers = sorted({pair for _, pair in spec.granted_nodes("rw")})
    for name, vendor in VENDORS.items():
        # Docker appends this variable after the image's, and the last one counts.
        if by_flag := not vendor.is_drm and DOCKERS_HOOK in spec.dockers_hooks:
            ids = split(spec.env.get(vendor.variable, ""))
            requests += [Request(name, "docker", "--gpus", ids, [])] * bool(ids)
        if ids := [m for m, _ in markers(spec, vendor.markers) if not m.startswith("imex/")]:
            requests.append(Request(name, "marker", f"{name} markers", ids, []))
        if any(vendor.may_own(*pair) for pair in numbers):
            title = f"{name} nodes granted by the engine"
            requests.append(Request(name, "engine", title, [], numbers))
        # A pod can change the value that its device plugin has set, but cannot unset it.
        if vendor.variable in spec.env and spec.termination_logs():
            requests.append(Request(name, "kubelet", "the kubelet's record", [], []))
        by_env = Request(name, "env", vendor.variable, ids_in(spec.env, vendor), [])
        if by_env.ids and not (by_env.is_void() or by_flag):
            requests.append(by_env)
    return requests


def is_essential(request: Request) -> bool:
    """DRM nodes from the engine work without us; we only add links and a usable mode."""
    return request.source != "engine" or not VENDORS[request.vendor].is_drm


def ids_in(env: dict[str, str], vendor: Vendor) -> list[str]:
    if allocated := vendor.swarms_ids(env):  # they outrank the image's `all`
        return allocated
    if vendor.variable not in env:
        return vendor.implied_ids(env)
    # With the volume-mounts strategy the device plugin sets the variable to the markers' folder.
    return [item for item in split(env[vendor.variable]) if item != vendor.markers]


def may_be_in(text: bytes) -> bool:
    """False if no marker or variable in `text` can be a request. It is quicker than `read`."""
    return any(word in text for word in (MARKERS_WORD.encode(), *VARIABLE_WORDS))


def may_be_in_file(path: str, *, trusts_any_env: bool) -> bool:
    """For a config.json that cannot be parsed. It needs constant memory, whatever the file is."""
    outright = {folder.encode() for folder in _marker_folders()}
    outright |= {b'"major":%d' % vendor.major for vendor in NEEDY}
    outright |= {DOCKERS_HOOK.encode()} if "/moby" in path else set()
    found = set()
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            left, tail = os.fstat(file.fileno()).st_size, b""
            while left > 0 and (block := file.read(1 << 20)):
                window = tail + block.translate(None, b" \t\r\n\\\0")
                found |= {word for word in (*outright, *VARIABLE_WORDS, ADMIN) if word in window}
                left, tail = left - len(block), window[-64:]
    except OSError, ValueError:
        return False
    is_trusted = trusts_any_env or ADMIN in found
    return bool(found & outright or (is_trusted and found & set(VARIABLE_WORDS)))


def is_in_process(pid: int, runtime: int) -> bool:
    """Whether the runtime has given the container's first process a marker, or a GPU's node."""
    for point in linux.mount_points(pid) - linux.mount_points(runtime):
        if any(folder in point for folder in _marker_folders()):
            return True
        if point.endswith("/dev"):
            folder = f"/proc/{pid}/root{point}"
            if any(_is_gpu(f"{folder}/{name}") for name in files.names(folder)):
                return True
    return False


def _marker_folders() -> list[str]:
    return [vendor.markers.removeprefix("/var") + "/" for vendor in VENDORS.values()]


def _is_gpu(path: str) -> bool:
    numbers = files.device(files.stat(path, follow_links=False))
    return any(numbers and vendor.may_own(*numbers) for vendor in NEEDY)

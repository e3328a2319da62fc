"""What a container asks for, by each of the three sources. Nothing here is trusted yet."""

from ..model.spec import Request, Spec, markers, split
from ..vendors import VENDORS, Vendor


def read(spec: Spec) -> list[Request]:
    """Every request in the spec, each vendor's in order of precedence."""
    requests = []
    # Nodes by number and rule, never by path: an annotation can give /dev/fuse any name.
    numbers = sorted({pair for _, pair in spec.granted_nodes("rw")})
    for name, vendor in VENDORS.items():
        if ids := [rest for rest, _ in markers(spec, vendor.markers) if vendor.names_a_gpu(rest)]:
            requests.append(Request(name, "marker", f"{name} markers", ids, []))
        if any(vendor.may_own(*pair) for pair in numbers):
            title = f"{name} nodes granted by the engine"
            requests.append(Request(name, "engine", title, [], numbers))
        by_env = Request(name, "env", vendor.variable, _env_ids(spec.env, vendor), [])
        if by_env.ids and not by_env.is_void():
            requests.append(by_env)
    return requests


def is_essential(request: Request) -> bool:
    """DRM nodes from the engine work without us; we only add links and a usable mode."""
    return request.source != "engine" or not VENDORS[request.vendor].is_drm


def _env_ids(env: dict[str, str], vendor: Vendor) -> list[str]:
    if vendor.variable not in env:
        return vendor.implied_ids(env)
    # With the volume-mounts strategy the device plugin sets the variable to the markers' folder.
    return [item for item in split(env[vendor.variable]) if item != vendor.markers]

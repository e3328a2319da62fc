"""What a container asks for, by each of the three sources. Nothing here is trusted yet."""

from .bundle import Bundle, clean
from .errors import Refusal, quoted
from .fastjson import Json

NVIDIA_MAJOR = 195
NVIDIA_FIRST_CONTROL_MINOR = 248
DRM_MAJOR = 226
MAX_IDS = 4096

MARKER_FOLDERS = {
    "nvidia": "/var/run/nvidia-container-devices",
    "amd": "/var/run/amd-container-devices",
    "intel": "/var/run/intel-container-devices",
}
VARIABLES = {
    "nvidia": "NVIDIA_VISIBLE_DEVICES",
    "amd": "AMD_VISIBLE_DEVICES",
    "intel": "INTEL_VISIBLE_DEVICES",
}


class Request:
    """One source's wish: `ids` from markers and env, device `numbers` from the engine."""

    def __init__(
        self, vendor: str, source: str, ids: list[str], numbers: list[tuple[int, int]]
    ) -> None:
        self.vendor = vendor
        self.source = source  # "marker", "engine" or "env"
        self.ids = ids
        self.numbers = numbers

    def __str__(self) -> str:
        if self.source == "engine":
            return f"{self.vendor} nodes granted by the engine"
        name = VARIABLES[self.vendor] if self.source == "env" else f"{self.vendor} markers"
        return f"{name}={quoted(','.join(self.ids))}"


def read(bundle: Bundle) -> list[Request]:
    """Every request in the bundle, each vendor's in order of precedence."""
    requests = []
    numbers = _engine_nodes(bundle)
    for vendor in VARIABLES:
        if ids := [name for name in markers(bundle, vendor) if not name.startswith("imex/")]:
            requests.append(Request(vendor, "marker", ids, []))
        if any(_is_gpu(vendor, *pair) for pair in numbers):
            requests.append(Request(vendor, "engine", [], numbers))
        if ids := _env_ids(bundle.env, vendor):
            requests.append(Request(vendor, "env", ids, []))
    return requests


def marker(name: str, vendor: str = "nvidia") -> Json:
    """The mount that asks for `name`."""
    place = f"{MARKER_FOLDERS[vendor]}/{name}"
    return {"destination": place, "type": "bind", "source": "/dev/null", "options": ["rbind"]}


def marker_mounts(bundle: Bundle, vendor: str) -> list[Json]:
    folder = MARKER_FOLDERS[vendor] + "/"
    return [
        mount
        for mount in bundle.mounts
        if isinstance(source := mount.get("source"), str)
        and "null" in source  # spares most mounts the cleaning
        and source.startswith("/")
        and clean(source) == "/dev/null"
        and clean(mount.get("destination")).startswith(folder)
    ]


def markers(bundle: Bundle, vendor: str) -> list[str]:
    start = len(MARKER_FOLDERS[vendor]) + 1
    return [clean(mount["destination"])[start:] for mount in marker_mounts(bundle, vendor)]


def split(value: str) -> list[str]:
    return [item for part in value.split(",") if (item := part.strip())]


def distinct(ids: list[str]) -> list[str]:
    if len(ids) > MAX_IDS:
        raise Refusal(f"the request has {len(ids)} ids", f"name at most {MAX_IDS}")
    return list(dict.fromkeys(ids))


def is_legacy_cuda_image(env: dict[str, str]) -> bool:
    """Images from before NVIDIA_REQUIRE_CUDA ask for everything by saying nothing."""
    return bool(env.get("CUDA_VERSION")) and not env.get("NVIDIA_REQUIRE_CUDA")


def _env_ids(env: dict[str, str], vendor: str) -> list[str]:
    value = env.get(VARIABLES[vendor])
    if value is None:
        return ["all"] if vendor == "nvidia" and is_legacy_cuda_image(env) else []
    # With the volume-mounts strategy the device plugin sets the variable to the markers' folder.
    ids = [item for item in split(value) if item != MARKER_FOLDERS[vendor]]
    return [] if is_void(ids) else ids


def is_void(ids: list[str]) -> bool:
    return any(name.lower() == "void" for name in ids)


def is_nvidia_gpu(major: int, minor: int) -> bool:
    return major == NVIDIA_MAJOR and minor < NVIDIA_FIRST_CONTROL_MINOR


def _is_gpu(vendor: str, major: int, minor: int) -> bool:
    if vendor == "nvidia":
        return is_nvidia_gpu(major, minor)
    return major == DRM_MAJOR  # whose it is, only the host can tell


def _engine_nodes(bundle: Bundle) -> list[tuple[int, int]]:
    """Nodes by number and rule, never by path: an annotation can name /dev/fuse /dev/nvidia0."""
    if not any(device.get("major") in (NVIDIA_MAJOR, DRM_MAJOR) for device in bundle.devices):
        return []
    return sorted(set(bundle.granted_nodes("rw").values()))

"""AMD and Intel GPUs: nodes and links, no libraries."""

from ...host import Host
from ...model.errors import Refusal, is_reserved, quoted
from ...model.plan import Plan
from ...model.spec import Request, distinct, is_number
from .. import DRM_MAJOR
from . import amd, intel
from .gpu import DrmGpu


def discover(vendor: str, host: Host) -> list[DrmGpu]:
    def find() -> list[DrmGpu]:
        gpus: list[DrmGpu] = (amd if vendor == "amd" else intel).find(host)
        for gpu in gpus:
            if len(partitions := [other for other in gpus if other.address == gpu.address]) > 1:
                gpu.lasting_id = f"{gpu.address}/{partitions.index(gpu)}"
        return gpus

    return host.once(vendor, find)


def add(plan: Plan, request: Request, host: Host) -> None:
    gpus = discover(request.vendor, host)
    by_engine = request.source == "engine"
    chosen = (
        granted(request, gpus)
        if by_engine
        else _select(request, gpus, reserved(request.vendor, host))
    )
    for gpu in chosen:
        plan.gpus.append(gpu)
        for name, minor in gpu.nodes.items():
            if not by_engine or (DRM_MAJOR, minor) in request.numbers:
                plan.add_drm_node(name, (DRM_MAJOR, minor), gpu.address if gpu.on_pci else "")
    if chosen and request.vendor == "amd":
        major = host.major("kfd")
        if major is None and not by_engine:
            raise Refusal("the kernel has no kfd device", "run: modprobe amdgpu")
        if major is not None and (not by_engine or (major, 0) in request.numbers):
            plan.nodes["/dev/kfd"] = (major, 0)


def granted(request: Request, gpus: list[DrmGpu]) -> list[DrmGpu]:
    minors = {minor for major, minor in request.numbers if major == DRM_MAJOR}
    return [gpu for gpu in gpus if minors & set(gpu.nodes.values())]


def reserved(vendor: str, host: Host) -> list[DrmGpu]:
    names = host.settings.reserved(vendor)
    return [gpu for name in names for gpu in matches(name, discover(vendor, host))]


def _select(request: Request, gpus: list[DrmGpu], barred: list[DrmGpu]) -> list[DrmGpu]:
    chosen: list[DrmGpu] = []
    for name in distinct(request.ids):
        if name.lower() == "none":
            return []
        if name.lower() == "all" and (gpus or request.source == "env"):
            return [gpu for gpu in gpus if gpu not in barred]
        found = matches(name, gpus)
        if not found:
            valid = "valid ids: " + "; ".join(", ".join(ids(gpu)) for gpu in gpus)
            remedy = valid if gpus else "this node has none, or its driver is not loaded"
            raise Refusal(f"unknown {request.vendor} GPU {quoted(name)}", remedy, "unknown-id")
        for gpu in (gpu for gpu in found if gpu in barred):
            raise is_reserved(gpu.name)
        chosen += found
    return [gpu for gpu in gpus if gpu in chosen]


def ids(gpu: DrmGpu) -> list[str]:
    names = (gpu.index, gpu.uuid, gpu.address, *gpu.nodes, gpu.lasting_id)
    return list(dict.fromkeys(filter(None, names)))


def matches(name: str, gpus: list[DrmGpu]) -> list[DrmGpu]:
    """A unique id or an address selects all of a GPU's partitions."""
    first, dash, last = name.partition("-")
    last = last if dash else first
    if is_number(first) and is_number(last) and len(first) <= 8:
        found = [gpu for gpu in gpus if gpu.index and int(first) <= int(gpu.index) <= int(last)]
        return found if len(found) == int(last) - int(first) + 1 else []
    lower = name.lower()
    unique = "0x" + lower.removeprefix("0x").lstrip("0")
    if not lower.startswith("0x") and len(lower) <= 8:
        unique = "too short to be one"
    by_name = [gpu for gpu in gpus if name in gpu.nodes or lower in (gpu.address, gpu.lasting_id)]
    return by_name or [gpu for gpu in gpus if gpu.uuid == unique]

"""Every GPU of the host, with each id that a request may use for it."""

from dataclasses import dataclass

from ..base import linux
from ..host import Host
from ..model.errors import Refusal
from ..model.plan import Gpu, Plan
from . import DRM_MAJOR, NVIDIA, VENDORS, drm, is_lasting
from .nvidia import driver, features, host_setup, mig, nvml, payload, procfs, selection


@dataclass
class Item:
    gpu: Gpu
    ids: list[str]
    marker: str  # the one that is least likely to change its meaning
    numbers: list[tuple[int, int]]  # of the nodes that are its own; none if it does not answer


def take(host: Host, *, patient: bool = True) -> list[Item]:
    """A `patient` caller wakes GPUs for their UUIDs, and waits for a slow NVML."""
    items = _nvidia(host, patient=patient) if host.exists(NVIDIA.driver_path) else []
    for gpu in (gpu for v in VENDORS.values() if v.is_drm for gpu in drm.discover(v.name, host)):
        numbers = [(DRM_MAJOR, minor) for minor in gpu.nodes.values()]
        items.append(Item(gpu, drm.ids(gpu), gpu.lasting_id, numbers))
    return items


def _nvidia(host: Host, *, patient: bool) -> list[Item]:
    cards = procfs.read(host, patience=0) if patient else procfs.read(host)
    aliases, _ = selection.aliases(cards, host, needed=patient)
    items = []
    for card in cards:
        ids = [name for name in (card.index, card.address, card.uuid) if name]
        numbers = [] if card.minor is None else list(card.nodes(host).values())
        items.append(Item(card, ids, card.uuid or card.address, numbers))
        for device in mig.instances(card, host):
            where = (card, *map(int, device.slice.split("/")))
            known = [alias for alias in aliases if aliases[alias] == where]
            ids = sorted([device.name, *known], key=is_lasting)
            marker = next(filter(is_lasting, known), device.name)
            items.append(Item(device, ids, marker, list(device.nodes(host).values())))
    return items


def driver_version(host: Host) -> str | None:
    """Of the one driver whose files containers need."""
    return procfs.driver_version(host) if host.exists(NVIDIA.driver_path) else None


def driver_root(host: Host) -> str:
    return driver.find(host, procfs.driver_version(host))["root"] or "/"


def core_libraries(host: Host) -> list[str]:
    """With the compiler of kernels, which libcuda also loads by name."""
    found = driver.find(host, procfs.driver_version(host))
    return driver.core_libraries(found, "libnvidia-ptxjitcompiler")


def sockets(host: Host) -> list[str]:
    return list(payload.sockets(driver.find(host, procfs.driver_version(host)), host).values())


def features_of(host: Host) -> dict[str, bool]:
    found = {name: bool(features.nodes_of(name, host)) for name in features.MODULES}
    return found | {"imex": host.major(features.IMEX) is not None}


def warm_driver(host: Host) -> bool:
    """The part that wakes no GPU. Returns whether the driver is ready."""
    try:
        driver_root(host)
    except Refusal:
        return False
    nvml.ask("cuda", [], host)
    return True


def warm_caches(host: Host) -> bool:
    """Learn now what a start would have to wait for. Returns whether the driver is ready."""
    if is_ready := warm_driver(host):
        selection.aliases(procfs.read(host), host, needed=False)
    return is_ready


def gpu_numbers(plan: Plan) -> list[tuple[int, int]]:
    """Of the GPUs themselves. An NVIDIA GPU works without its DRM nodes."""
    nvidias = [pair for pair in plan.numbers() if NVIDIA.may_own(*pair)]
    return nvidias or [pair for pair in plan.numbers() if pair[0] == DRM_MAJOR]


def driver_mounts(pid: int) -> list[str]:
    """Where any tool has mounted the driver's libraries for a running container."""
    names = ("/libcuda.so", "/libnvidia-", "/libGLX_nvidia", "/libEGL_nvidia")
    return [point for point in linux.mount_points(pid) if any(name in point for name in names)]


def has_gpu(host: Host) -> bool:
    """Even before its driver is installed."""
    is_drm = any(drm.discover(v.name, host) for v in VENDORS.values() if v.is_drm)
    return is_drm or host.exists(NVIDIA.driver_path) or bool(host_setup.cards_on_pci(host))

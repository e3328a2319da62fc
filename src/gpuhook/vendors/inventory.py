"""Every GPU of the host, with each id that a request may use for it."""

from dataclasses import dataclass

from ..base import linux
from ..host import Host
from ..model.errors import Refusal
from ..model.plan import Gpu, Plan
from . import DRM_MAJOR, NVIDIA, VENDORS, drm, is_lasting
from .nvidia import driver, features, host_setup, mig, nvml, payload, platforms, procfs, selection


@dataclass
class Item:
    gpu: Gpu
    ids: list[str]
    marker: str  # the one that is least likely to change its meaning
    numbers: list[tuple[int, int]]  # of the nodes that are its own; none if it does not answer
    is_reserved: bool = False


def take(host: Host, *, patient: bool = True) -> list[Item]:
    """A `patient` caller wakes GPUs for their UUIDs, and waits for a slow NVML."""
    items = _nvidia(host, patient=patient) if NVIDIA.has_driver(host) else []
    for gpu in (gpu for v in VENDORS.values() if v.is_drm for gpu in drm.discover(v.name, host)):
        numbers = [(DRM_MAJOR, minor) for minor in gpu.nodes.values()]
        items.append(
            Item(gpu, drm.ids(gpu), gpu.lasting_id, numbers, gpu in drm.reserved(gpu.vendor, host))
        )
    return items


def _nvidia(host: Host, *, patient: bool) -> list[Item]:
    if NVIDIA.platform(host):
        gpus, pairs = platforms.gpus(host), list(platforms.nodes(host).values())
        is_barred = any(platforms.is_reserved(gpu, host) for gpu in gpus)
        named = [[name for name in (gpu.index, gpu.uuid) if name and not gpus[1:]] for gpu in gpus]
        return [
            Item(gpu, ids, "all", pairs, is_barred) for gpu, ids in zip(gpus, named, strict=True)
        ]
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
    barred = selection.reserved(cards, host)
    for item in items:
        item.is_reserved = selection.is_among(item.gpu, barred)
    return items


def driver_version(host: Host) -> str | None:
    """Of the one driver whose files containers need."""
    return NVIDIA.platform(host) or (
        procfs.driver_version(host) if NVIDIA.has_driver(host) else None
    )


def driver_root(host: Host) -> str:
    if NVIDIA.platform(host) and platforms.listing(host):
        return "/"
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
    return is_drm or NVIDIA.has_driver(host) or bool(host_setup.cards_on_pci(host))

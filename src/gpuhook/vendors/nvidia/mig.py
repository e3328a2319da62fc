"""MIG devices as procfs has them. Only NVML knows their UUIDs and their order."""

from ...host import Host
from ...model.errors import Refusal
from ...model.spec import is_number
from . import procfs
from .procfs import PROC, Device


def folder(card: Device) -> str:
    return f"capabilities/gpu{card.minor}/mig"


def slices(card: Device, host: Host) -> list[tuple[int, int]]:
    """Each (GPU instance, compute instance) that exists now."""

    def numbered(folder: str, prefix: str) -> list[int]:
        names = (name.removeprefix(prefix) for name in host.names(f"{PROC}/{folder}"))
        return sorted(map(int, filter(is_number, names)))

    top = folder(card)
    return [(gi, ci) for gi in numbered(top, "gi") for ci in numbered(f"{top}/gi{gi}", "ci")]


def cap_minor(path: str, host: Host) -> int | None:
    minor = procfs.fields(host.text(f"{PROC}/{path}")).get("DeviceFileMinor", "")
    return int(minor) if is_number(minor) else None


def device(card: Device, gi: int, ci: int, host: Host) -> Device | None:
    """With both capabilities, or not at all."""
    found = card.part(gi, ci)
    for path in (f"{folder(card)}/gi{gi}/access", f"{folder(card)}/gi{gi}/ci{ci}/access"):
        minor = cap_minor(path, host)
        if minor is None:
            return None
        found.caps[path] = minor
    return found


def instances(card: Device, host: Host) -> list[Device]:
    return [found for gi, ci in slices(card, host) if (found := device(card, gi, ci, host))]


def possible_caps(card: Device, host: Host) -> list[int]:
    """The minors of every slice that this GPU could have."""
    rows = map(str.split, host.text("/proc/driver/nvidia-caps/mig-minors").splitlines())
    prefix = f"gpu{card.minor}/"
    return [int(r[1]) for r in rows if len(r) == 2 and r[0].startswith(prefix) and is_number(r[1])]


def granted(card: Device, listed: set[int], readable: set[int], host: Host) -> list[Device]:
    """The slices that an engine's nodes stand for. None means that it granted the whole GPU."""
    found = [part for part in instances(card, host) if set(part.caps.values()) <= readable]
    rest = listed - {minor for part in found for minor in part.caps.values()}
    is_manager = cap_minor("capabilities/mig/config", host) in readable
    if rest and not is_manager and (stray := rest & set(possible_caps(card, host))):
        raise Refusal(
            f"the engine grants nvidia-cap{min(stray)} of GPU {card.index}, "
            "which is not part of a whole MIG device that exists now",
            "restart the device plugin after repartitioning, and recreate the pod",
        )
    return found

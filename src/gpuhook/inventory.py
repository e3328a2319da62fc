"""Every GPU of the host, with each id that a request may use for it."""

from dataclasses import dataclass

from .host import Host
from .plan import Gpu
from .policy import DRIVER_SIGNS
from .vendors import drm
from .vendors.nvidia import gpus, mig


@dataclass
class Item:
    gpu: Gpu
    ids: list[str]
    marker: str  # the one that is least likely to change its meaning
    usable: bool = True


def take(host: Host, patient: bool = True) -> list[Item]:
    """A `patient` caller wakes GPUs for their UUIDs, and waits for a slow NVML."""
    items = _nvidia(host, patient) if host.exists(DRIVER_SIGNS["nvidia"]) else []
    for vendor in ("amd", "intel"):
        items += [Item(gpu, drm.ids(gpu), gpu.lasting_id) for gpu in drm.discover(vendor, host)]
    return items


def _nvidia(host: Host, patient: bool) -> list[Item]:
    cards = gpus.read(host, patience=0) if patient else gpus.read(host)
    aliases, _ = mig.aliases(cards, host, needed=patient)
    items = []
    for card in cards:
        ids = [name for name in (card.index, card.address, card.uuid) if name]
        items.append(Item(card, ids, ids[-1], usable=card.minor is not None))
        for device in mig.instances(card, host):
            known = [
                alias
                for alias, (parent, gi, ci) in aliases.items()
                if parent is card and f"{gi}/{ci}" == device.slice
            ]
            ids = [*known[:1], device.name, *known[1:]]
            items.append(Item(device, ids, ids[-1]))
    return items

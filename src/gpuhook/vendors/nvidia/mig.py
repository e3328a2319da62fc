"""MIG devices. procfs tells which exist; only NVML knows their UUIDs and their order."""

from ... import files
from ...errors import Refusal, quoted
from ...host import Host, is_number
from . import gpus
from .gpus import PROC, Device


def _folder(card: Device) -> str:
    return f"capabilities/gpu{card.minor}/mig"


def slices(card: Device, host: Host) -> list[tuple[int, int]]:
    """Each (GPU instance, compute instance) that exists now."""

    def numbered(folder: str, prefix: str) -> list[int]:
        names = host.names(f"{PROC}/{folder}")
        return sorted(int(n[2:]) for n in names if n.startswith(prefix) and is_number(n[2:]))

    top = _folder(card)
    return [(gi, ci) for gi in numbered(top, "gi") for ci in numbered(f"{top}/gi{gi}", "ci")]


def cap_minor(path: str, host: Host) -> int | None:
    minor = gpus.fields(host.text(f"{PROC}/{path}")).get("DeviceFileMinor", "")
    return int(minor) if is_number(minor) else None


def device(card: Device, gi: int, ci: int, host: Host) -> Device | None:
    """With both capabilities, or not at all."""
    found = card.part(gi, ci)
    for path in (f"{_folder(card)}/gi{gi}/access", f"{_folder(card)}/gi{gi}/ci{ci}/access"):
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


def aliases(
    cards: list[Device], host: Host, needed: bool = True
) -> tuple[dict[str, tuple[Device, int, int]], str]:
    """What each `i:j` and MIG UUID stands for; and why NVML could not tell all, if so."""
    from . import nvml

    # A slice that is destroyed and made again keeps its numbers, but not its inode or UUID.
    layout = [
        [card.address, gi, ci, files.stamp(f"{host.prefix}{PROC}/{_folder(card)}/gi{gi}/ci{ci}")]
        for card in cards
        for gi, ci in slices(card, host)
    ]
    if not layout:
        return {}, ""
    addresses = sorted({str(row[0]) for row in layout})
    answer, failure = nvml.ask("mig", addresses, host, layout, needed)
    found = {}
    for card in cards:
        for place, uuid, gi, ci in answer.get(card.address, ()):
            if card.index:
                found[f"{card.index}:{place}"] = (card, gi, ci)
            found[uuid] = (card, gi, ci)
    return found, failure


def find(name: str, cards: list[Device], host: Host) -> Device:
    parent, *numbers = name[4:].split("/")
    failure = ""
    valid = []
    target = None
    if len(numbers) == 2 and all(map(is_number, numbers)):
        target = (gpus.find_card(parent, cards, host), int(numbers[0]), int(numbers[1]))
    else:
        known, failure = aliases(cards, host)
        valid = list(known)
        target = next((known[alias] for alias in known if gpus.same_uuid(alias, name)), None)
    if target and (found := device(*target, host)):
        # Its numbers go to the next slice that is made in its place; its UUID does not.
        uuids = (alias for alias in valid if known[alias] == target and alias.startswith("MIG-"))
        found.lasting_id = next(uuids, found.lasting_id)
        return found
    valid += [other.name for card in cards for other in instances(card, host)]
    remedy = f"valid ids: {', '.join(valid)}" if valid else "this node has no MIG device"
    if failure:
        raise Refusal(f"cannot resolve {quoted(name)}, as NVML failed ({failure})", remedy)
    raise Refusal(f"unknown MIG device {quoted(name)}", remedy)

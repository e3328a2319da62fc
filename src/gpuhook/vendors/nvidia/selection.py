"""Which of the host's GPUs and MIG devices a request names."""

import os

from ...base import files
from ...host import Host
from ...model.errors import Refusal, is_reserved, quoted
from ...model.plan import Gpu, Plan
from ...model.spec import Request, Spec, distinct, is_number
from .. import NVIDIA, NVIDIA_MAJOR
from . import driver
from .procfs import PROC, Device, pci_numbers, read
lazy from . import mig, nvml


def select(
    request: Request, spec: Spec, cards: list[Device], host: Host, plan: Plan
) -> list[Device]:
    if request.source == "engine":
        chosen = [card for card in cards if (NVIDIA_MAJOR, card.minor) in request.numbers]
        if not chosen:
            raise _unknown(request.numbers, "the engine granted no node of a known GPU:", cards)
        major = host.major("nvidia-caps")
        listed = {pair[1] for _, pair in spec.nodes if pair[0] == major}
        if not listed:
            return chosen
        readable = {pair[1] for _, pair in spec.granted_nodes("r") if pair[0] == major}
        return [d for card in chosen for d in mig.granted(card, listed, readable, host) or [card]]
    names = distinct([bare(name) for name in request.ids])
    blanket = next((name for name in names if name in ("all", "none")), None)
    if blanket == "none":
        return []
    if blanket == "all":
        for card in (card for card in cards if card.minor is None):
            plan.note("dead-gpu", f"GPU {card.index} ({card.address}) does not answer")
        chosen = [card for card in cards if card.minor is not None]
        if host.rootless:  # a batch job's cgroup may allow only some
            chosen = [card for card in chosen if not _is_barred(card, host)] or chosen
        if any(name.startswith("gpu") for name in host.names(f"{PROC}/capabilities")):
            chosen += [device for card in chosen for device in mig.instances(card, host)]
        barred = reserved(cards, host)
        return [device for device in chosen if not is_among(device, barred)]
    devices, barred = [_find(name, cards, host) for name in names], reserved(cards, host)
    for device in (device for device in devices if is_among(device, barred)):
        raise is_reserved(device.name)
    return list({(device.address, device.slice): device for device in devices}.values())


def reserved(cards: list[Device], host: Host) -> list[Device]:
    found = []
    for name in host.settings.reserved(NVIDIA.name):
        try:
            found.append(_find(bare(name), cards, host))
        except Refusal as error:  # it is another vendor's, unless a GPU's UUID cannot be told
            is_open = name.upper().startswith("GPU-") and not all(card.uuid for card in cards)
            if error.code != "unknown-id" or is_open:
                raise Refusal(f"reserved_gpus: {error.cause}", error.remedy, "reserved") from None
    return found


def is_among(gpu: Gpu, others: list[Device]) -> bool:
    """A whole GPU stands for its MIG devices too."""
    return any(gpu.address == other.address and other.slice in ("", gpu.slice) for other in others)


def _is_barred(card: Device, host: Host) -> bool:
    paths = (f"{host.prefix}{root}/dev/nvidia{card.minor}" for root in driver.device_roots(host))
    return any(files.stat(path) and not os.access(path, os.R_OK | os.W_OK) for path in paths)


def bare(name: str) -> str:
    """One spelling: no CDI kind before it, no replica's number after it, no leading zeros."""
    kind, equals, device = name.removeprefix("cdi/").replace("/gpu/", "/gpu=", 1).partition("=")
    if equals and kind.endswith("nvidia.com/gpu"):
        name = device
    name = name.partition("::")[0]
    numbers = name.removeprefix("gpu").removeprefix("mig").split(":")  # CDI's gpu0 and mig0:1
    numbers = [number.removeprefix("+") for number in numbers]
    if len(numbers) <= 2 and all(number.isascii() and number.isdigit() for number in numbers):
        return ":".join(number.lstrip("0") or "0" for number in numbers)
    return name.lower() if name.lower() in ("all", "none") else name


def _find(name: str, cards: list[Device], host: Host) -> Device:
    index, colon, position = name.partition(":")
    if name.upper().startswith("MIG-") or (colon and is_number(index) and is_number(position)):
        return _find_slice(name, cards, host)
    return find_card(name, cards, host)


def find_card(name: str, cards: list[Device], host: Host) -> Device:
    if is_number(name):
        found = [card for card in cards if card.index == name]
    elif numbers := pci_numbers(name):
        found = [card for card in cards if pci_numbers(card.address) == numbers]
    else:
        found = _with_uuid(name, cards, host)
    if len(found) != 1:
        raise _unknown(name, "several GPUs answer to" if found else "unknown GPU", cards)
    return found[0]


def _with_uuid(name: str, cards: list[Device], host: Host) -> list[Device]:
    def matches() -> list[Device]:
        return [card for card in cards if card.uuid and same_uuid(card.uuid, name)]

    def is_open() -> bool:
        return name.upper().startswith("GPU-") and not (matches() or all(c.uuid for c in cards))

    if is_open():
        uuids = {card.address: card.uuid for card in read(host, patience=0)}
        for card in cards:
            card.uuid = uuids.get(card.address, "")
    if is_open():
        facts, failure = nvml.describe(cards, host, needed=True)
        for card in cards:
            card.uuid = card.uuid or facts.get(card.address, {}).get("uuid", "")
        if is_open() and failure == nvml.WORKING:
            raise Refusal(f"cannot resolve {quoted(name)} without NVML", failure, "nvml")
    return matches()


def same_uuid(one: str, other: str) -> bool:
    return one.lower().replace("-", "") == other.lower().replace("-", "")


def _unknown(name: object, fault: str, cards: list[Device]) -> Refusal:
    valid = "; ".join(", ".join(filter(None, (c.index, c.uuid, c.address))) for c in cards)
    remedy = f"valid ids: {valid}" if cards else "the driver has found no GPU, see `dmesg`"
    if not all(card.uuid for card in cards):
        remedy += " (a GPU shows its UUID once initialised: turn persistence mode on)"
    return Refusal(f"{fault} {quoted(name)}", remedy, "unknown-id")


def aliases(
    cards: list[Device], host: Host, *, needed: bool = True
) -> tuple[dict[str, tuple[Device, int, int]], str]:
    """What each `i:j` and MIG UUID stands for; and why NVML could not tell all, if so."""
    # A slice that is destroyed and made again keeps its numbers, but not its inode or UUID.
    layout = [
        [card.address, gi, ci, files.stamp(f"{host.prefix}{PROC}/{mig.folder(card)}/gi{gi}/ci{ci}")]
        for card in cards
        for gi, ci in mig.slices(card, host)
    ]
    if not layout:
        return {}, ""
    addresses = sorted({str(row[0]) for row in layout})
    answer, failure = nvml.ask("mig", addresses, host, layout, needed=needed)
    found = {}
    for card in cards:
        for position, uuid, gi, ci in answer.get(card.address, ()):
            if card.index:
                found[f"{card.index}:{position}"] = (card, gi, ci)
            found[uuid] = (card, gi, ci)
    return found, failure


def _find_slice(name: str, cards: list[Device], host: Host) -> Device:
    parent, *numbers = name.partition("-")[2].split("/")
    failure = ""
    valid = []
    target = None
    if len(numbers) == 2 and all(map(is_number, numbers)):
        target = (find_card(parent, cards, host), int(numbers[0]), int(numbers[1]))
    else:
        known, failure = aliases(cards, host)
        valid = list(known)
        target = next((known[alias] for alias in known if same_uuid(alias, name)), None)
    if target and (found := mig.device(*target, host)):
        # Its numbers go to the next slice that is made in its place; its UUID does not.
        uuids = (alias for alias in valid if known[alias] == target and alias.startswith("MIG-"))
        found.lasting_id = next(uuids, found.lasting_id)
        return found
    valid += [other.name for card in cards for other in mig.instances(card, host)]
    remedy = f"valid ids: {', '.join(valid)}" if valid else "this node has no MIG device"
    if failure:
        raise Refusal(f"cannot resolve {quoted(name)}, as NVML failed ({failure})", remedy, "nvml")
    raise Refusal(f"unknown MIG device {quoted(name)}", remedy, "unknown-id")

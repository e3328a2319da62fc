"""The host's NVIDIA GPUs as procfs has them, and which of them a request names."""

import time

from ... import files
from ...bundle import Bundle
from ...errors import Refusal, quoted
from ...fastjson import Json
from ...host import Host, drm_minor, is_number
from ...plan import Gpu
from ...request import DRM_MAJOR, NVIDIA_FIRST_CONTROL_MINOR, NVIDIA_MAJOR, Request, distinct

PROC = "/proc/driver/nvidia"
KNOWN = "gpus.json"
PLACEHOLDER_SECONDS = 300


class Device(Gpu):
    """A whole GPU, or a MIG device on one."""

    def __init__(self, folder: str, information: str, stamp: Json) -> None:
        facts = fields(information)
        uuid, minor = facts.get("GPU UUID", ""), facts.get("Device Minor", "")
        address = folder if pci_numbers(folder) else facts.get("Bus Location", folder)
        uuid = "" if "?" in uuid else uuid  # a placeholder until the GPU is initialised
        super().__init__("nvidia", "", uuid, address, facts.get("Model", ""))
        self.folder = folder
        self.stamp = stamp  # changes when the driver takes hold of the GPU anew
        self.excluded = facts.get("GPU Excluded") == "Yes"
        # None where the driver does not answer for this GPU.
        usable = is_number(minor) and int(minor) < NVIDIA_FIRST_CONTROL_MINOR
        self.minor = int(minor) if usable else None
        self.caps: dict[str, int] = {}  # a MIG device's access files below PROC, and their minors

    def part(self, gi: int, ci: int) -> "Device":
        device = Device(self.folder, "", self.stamp)
        vars(device).update(vars(self), slice=f"{gi}/{ci}", caps={})
        device.lasting_id = f"MIG-{self.address}/{device.slice}"
        return device

    def nodes(self, host: Host) -> dict[str, tuple[int, int]]:
        if self.minor is None:
            raise Refusal(
                f"the driver reports nothing usable for GPU {self.index} ({self.address})",
                "look for NVRM errors in `dmesg`",
            )
        nodes = {f"/dev/nvidia{self.minor}": (NVIDIA_MAJOR, self.minor)}
        return nodes | cap_nodes(host, list(self.caps.values()))

    def drm_nodes(self, host: Host) -> dict[str, tuple[int, int]]:
        """A DRM node reaches the whole GPU, so a MIG device gets none."""
        names = [] if self.slice else host.names(f"/sys/bus/pci/devices/{self.address}/drm")
        return {n: (DRM_MAJOR, minor) for n in names if (minor := drm_minor(n)) is not None}


def capabilities(cards: list[Device], host: Host) -> dict[str, dict[str, str]]:
    """The fields of each capability's file below PROC: the host-wide ones, and those of `cards`."""
    theirs = {f"gpu{card.minor}" for card in cards}
    tops = host.names(f"{PROC}/capabilities")
    paths = [f"capabilities/{top}" for top in tops if top in theirs or not top.startswith("gpu")]
    found = {}
    for path in paths:  # grows by what each folder holds
        if names := host.names(f"{PROC}/{path}"):
            paths += [f"{path}/{name}" for name in names]
        elif is_number((facts := fields(host.text(f"{PROC}/{path}"))).get("DeviceFileMinor", "")):
            found[path] = facts
    return found


def cap_nodes(host: Host, minors: list[int]) -> dict[str, tuple[int, int]]:
    if not minors:
        return {}
    major = host.major("nvidia-caps")
    if major is None:
        raise Refusal("/proc/devices has no nvidia-caps, which MIG needs", "reload the driver")
    return {f"/dev/nvidia-caps/nvidia-cap{minor}": (major, minor) for minor in minors}


def fields(text: str) -> dict[str, str]:
    rows = (line.partition(":") for line in text.splitlines())
    return {name.strip(): value.strip() for name, _, value in rows}


def driver_version(host: Host) -> str:
    text = host.text(f"{PROC}/version")
    for word in text.partition("\n")[0].split():
        if "." in word and all(map(is_number, word.split("."))):
            return word
    if text:
        raise Refusal(f"{PROC}/version names no version: {quoted(text)}", "reinstall the driver")
    raise Refusal(
        f"the NVIDIA driver is not loaded (no {PROC}/version)",
        "install the driver, or run: modprobe nvidia",
    )


def pci_numbers(address: str) -> tuple[int, ...] | None:
    """Domain, bus, device and function, however wide each was written."""
    place, _, function = address.lower().partition(".")
    parts = [part.removeprefix("0x") for part in (*place.split(":"), function or "0")]
    shaped = len(parts) == 4 and len(address) < 40
    if not shaped or not all(part and not part.strip("0123456789abcdef") for part in parts):
        return None
    return tuple(int(part, 16) for part in parts)


def read(host: Host, patience: float = PLACEHOLDER_SECONDS) -> list[Device]:
    """In PCI order, as nvidia-smi counts. Minors follow the order of probing, which differs.

    Reading a GPU's information wakes it and takes the driver's locks, so it is read once. One
    that showed no UUID yet is read again when that answer is older than `patience`.
    """
    known = host.store.recall(KNOWN, None) or {}
    now, kept, cards = time.monotonic(), {}, []
    for folder in host.names(f"{PROC}/gpus"):
        path = f"{host.prefix}{PROC}/gpus/{folder}/information"
        stamp = files.stamp(path)
        old_stamp, text, at = known.get(folder, (None, "", 0))
        card = Device(folder, text, stamp)
        if stamp != old_stamp or not (card.uuid or card.excluded or now - at < patience):
            text, at = files.text(path), now
            card = Device(folder, text, stamp)
        if card.minor is not None:
            kept[folder] = [stamp, text, at]
        if not card.excluded and (stamp or pci_numbers(folder)):
            cards.append(card)
    if kept != known:
        host.store.remember(KNOWN, None, kept)
    cards.sort(key=lambda card: pci_numbers(card.address) or ())
    # With one GPU's place unknown, any index might name its neighbour: give none.
    if all(pci_numbers(card.address) for card in cards):
        for index, card in enumerate(cards):
            card.index = str(index)
    return cards


def select(
    request: Request, bundle: Bundle, cards: list[Device], host: Host, notes: list[str]
) -> list[Device]:
    if request.source == "engine":
        chosen = [card for card in cards if (NVIDIA_MAJOR, card.minor) in request.numbers]
        if not chosen:
            raise _unknown(request.numbers, "the engine granted no node of a known GPU:", cards)
        major = host.major("nvidia-caps")
        listed = {d.get("minor") or 0 for d in bundle.devices if d.get("major") == major}
        if not listed:
            return chosen
        from . import mig

        readable = {pair[1] for pair in bundle.granted_nodes("r").values() if pair[0] == major}
        return [d for card in chosen for d in mig.granted(card, listed, readable, host) or [card]]
    names = distinct([_bare(name) for name in request.ids])
    blanket = next((name for name in names if name in ("all", "none")), None)
    if blanket == "none":
        return []
    if blanket == "all":
        notes += [f"GPU {c.index} ({c.address}) does not answer" for c in cards if c.minor is None]
        chosen = [card for card in cards if card.minor is not None]
        if any(name.startswith("gpu") for name in host.names(f"{PROC}/capabilities")):
            from . import mig

            chosen += [device for card in chosen for device in mig.instances(card, host)]
        return chosen
    devices = [_find(name, cards, host) for name in names]
    return list({(device.address, device.slice): device for device in devices}.values())


def _bare(name: str) -> str:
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
    index, colon, place = name.partition(":")
    if name.upper().startswith("MIG-") or (colon and is_number(index) and is_number(place)):
        from . import mig

        return mig.find(name, cards, host)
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
        from . import nvml

        facts, failure = nvml.describe(cards, host, needed=True)
        for card in cards:
            card.uuid = card.uuid or facts.get(card.address, {}).get("uuid", "")
        if is_open() and failure == nvml.WORKING:
            raise Refusal(f"cannot resolve {quoted(name)} without NVML", failure)
    return matches()


def same_uuid(one: str, other: str) -> bool:
    return one.lower().replace("-", "") == other.lower().replace("-", "")


def _unknown(name: object, fault: str, cards: list[Device]) -> Refusal:
    valid = "; ".join(", ".join(filter(None, (c.index, c.uuid, c.address))) for c in cards)
    remedy = f"valid ids: {valid}" if cards else "the driver has found no GPU, see `dmesg`"
    if not all(card.uuid for card in cards):
        remedy += " (a GPU shows its UUID once initialised: turn persistence mode on)"
    return Refusal(f"{fault} {quoted(name)}", remedy)

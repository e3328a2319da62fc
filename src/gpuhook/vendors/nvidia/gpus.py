"""The host's NVIDIA GPUs as procfs has them, and which of them a request names."""

from ...errors import Refusal, quoted
from ...host import Host, drm_minor, is_number
from ...plan import Gpu
from ...request import DRM_MAJOR, NVIDIA_FIRST_CONTROL_MINOR, NVIDIA_MAJOR, Request, distinct

PROC = "/proc/driver/nvidia"


class Device(Gpu):
    """A whole GPU, or a MIG device on one."""

    def __init__(self, index: str, uuid: str, address: str, model: str, minor: int | None) -> None:
        super().__init__("nvidia", index, uuid, address, model)
        self.minor = minor  # None where the driver does not answer for this GPU
        self.caps: dict[str, int] = {}  # a MIG device's access files below PROC, and their minors

    def nodes(self, host: Host, with_drm: bool = False) -> dict[str, tuple[int, int]]:
        if self.minor is None:
            raise Refusal(
                f"the driver reports nothing usable for GPU {self.index} ({self.address})",
                "look for NVRM errors in `dmesg`",
            )
        nodes = {f"/dev/nvidia{self.minor}": (NVIDIA_MAJOR, self.minor)}
        nodes |= cap_nodes(host, list(self.caps.values()))
        # A DRM node reaches the whole GPU, so a MIG device gets none.
        if with_drm and not self.slice:
            for name in host.names(f"/sys/bus/pci/devices/{self.address}/drm"):
                if (minor := drm_minor(name)) is not None:
                    nodes[f"/dev/dri/{name}"] = (DRM_MAJOR, minor)
        return nodes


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
    parts = address.lower().replace(".", ":").split(":")
    shaped = len(parts) == 4 and address.count(":") == 2 and len(address) < 32
    if not shaped or not all(part and not part.strip("0123456789abcdef") for part in parts):
        return None
    return tuple(int(part, 16) for part in parts)


def read(host: Host) -> list[Device]:
    """In PCI order, as nvidia-smi counts. Minors follow the order of probing, which differs."""
    cards: list[Device] = []
    found = ((pci_numbers(name), name) for name in host.names(f"{PROC}/gpus"))
    for _, address in sorted((numbers, name) for numbers, name in found if numbers):
        facts = fields(host.text(f"{PROC}/gpus/{address}/information"))
        if facts.get("GPU Excluded") == "Yes":
            continue
        uuid, minor = facts.get("GPU UUID", ""), facts.get("Device Minor", "")
        usable = is_number(minor) and int(minor) < NVIDIA_FIRST_CONTROL_MINOR
        uuid = "" if "?" in uuid else uuid  # a placeholder until the GPU is initialised
        model = facts.get("Model", "")
        cards.append(Device(str(len(cards)), uuid, address, model, int(minor) if usable else None))
    return cards


def select(request: Request, cards: list[Device], host: Host, notes: list[str]) -> list[Device]:
    if request.source == "engine":
        chosen = [card for card in cards if (NVIDIA_MAJOR, card.minor) in request.numbers]
        caps = {minor for major, minor in request.numbers if major == host.major("nvidia-caps")}
        if not chosen:
            raise _unknown(request.numbers, "the engine granted no node of a known GPU:", cards)
        if not caps:
            return chosen
        from . import mig

        return [d for card in chosen for d in mig.with_caps(card, caps, host) or [card]]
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
    """Without a CDI kind before it, or a time-slicing replica's number after it."""
    kind, equals, device = name.removeprefix("cdi/").replace("/gpu/", "/gpu=", 1).partition("=")
    if equals and kind.endswith("nvidia.com/gpu"):
        name = device
    return name.partition("::")[0]


def _find(name: str, cards: list[Device], host: Host) -> Device:
    index, colon, place = name.partition(":")
    if name.upper().startswith("MIG-") or (colon and is_number(index) and is_number(place)):
        from . import mig

        return mig.find(name, cards, host)
    return find_card(name, cards, host)


def find_card(name: str, cards: list[Device], host: Host) -> Device:
    if is_number(name):
        found = cards[int(name) : int(name) + 1]
    elif numbers := pci_numbers(name):
        found = [card for card in cards if pci_numbers(card.address) == numbers]
    else:
        found = [card for card in cards if card.uuid and card.uuid.lower() == name.lower()]
        if not found and name.upper().startswith("GPU-") and not all(card.uuid for card in cards):
            from . import nvml

            nvml.fill_in_uuids(cards, host)
            found = [card for card in cards if card.uuid.lower() == name.lower()]
    if len(found) != 1:
        raise _unknown(name, "several GPUs answer to" if found else "unknown GPU", cards)
    return found[0]


def _unknown(name: object, fault: str, cards: list[Device]) -> Refusal:
    valid = "; ".join(", ".join(filter(None, (c.index, c.uuid, c.address))) for c in cards)
    remedy = f"valid ids: {valid}" if cards else "the driver has found no GPU, see `dmesg`"
    if not all(card.uuid for card in cards):
        remedy += " (a GPU shows its UUID once initialised: turn persistence mode on)"
    return Refusal(f"{fault} {quoted(name)}", remedy)

"""The host's NVIDIA GPUs as procfs has them."""

import time

from ...base import files
from ...host import Host
from ...model.errors import Refusal, quoted
from ...model.plan import Gpu
from ...model.spec import is_number
from .. import DRM_MAJOR, NVIDIA, NVIDIA_FIRST_CONTROL_MINOR, NVIDIA_MAJOR, drm_minor

PROC = "/proc/driver/nvidia"
NO_DRIVER = f"the NVIDIA driver is not loaded (no {PROC}/version)"
KNOWN = "gpus.json"
PLACEHOLDER_SECONDS = 300


class Device(Gpu):
    """A whole GPU, or a MIG device on one."""

    def __init__(self, folder: str, information: str, stamp: list[int] | None) -> None:
        facts = fields(information)
        uuid, minor = facts.get("GPU UUID", ""), facts.get("Device Minor", "")
        address = folder if pci_numbers(folder) else facts.get("Bus Location", folder)
        uuid = "" if "?" in uuid else uuid  # a placeholder until the GPU is initialised
        super().__init__(NVIDIA.name, "", uuid, address, facts.get("Model", ""))
        self.folder = folder
        self.stamp = stamp  # changes when the driver takes hold of the GPU anew
        self.excluded = facts.get("GPU Excluded") == "Yes"
        # None where the driver does not answer for this GPU.
        usable = is_number(minor) and int(minor) < NVIDIA_FIRST_CONTROL_MINOR
        self.minor = int(minor) if usable else None
        self.caps: dict[str, int] = {}  # a MIG device's access files below PROC, and their minors

    @property
    def name(self) -> str:
        whole = self.uuid or self.address
        return f"MIG-{whole}/{self.slice}" if self.slice else whole

    def part(self, gi: int, ci: int) -> Device:
        device = Device(self.folder, "", self.stamp)
        vars(device).update(vars(self), slice=f"{gi}/{ci}", caps={})
        device.lasting_id = f"MIG-{self.address}/{device.slice}"
        return device

    def nodes(self, host: Host) -> dict[str, tuple[int, int]]:
        if self.minor is None:
            cause = f"the driver reports nothing usable for GPU {self.index} ({self.address})"
            raise Refusal(cause, "look for NVRM errors in `dmesg`")
        nodes = {f"/dev/nvidia{self.minor}": (NVIDIA_MAJOR, self.minor)}
        return nodes | cap_nodes(host, list(self.caps.values()))

    def drm_nodes(self, host: Host) -> dict[str, tuple[int, int]]:
        """A MIG device has its parent's."""
        names = host.names(f"/sys/bus/pci/devices/{self.address}/drm")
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
    raise Refusal(NO_DRIVER, "install the driver, or run: modprobe nvidia", "no-driver")


def pci_numbers(address: str) -> tuple[int, ...] | None:
    """Domain, bus, device and function, however wide each was written."""
    bus, _, function = address.lower().partition(".")
    parts = [part.removeprefix("0x") for part in (*bus.split(":"), function or "0")]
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

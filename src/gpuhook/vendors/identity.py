"""A grant names devices, and rules name numbers. This tells when the two have come apart."""

from ..host import Host
from ..model.decision import Decision
from ..model.errors import Refusal
from ..model.plan import Plan
from ..model.rules import Numbers, Pair
from ..model.spec import Spec
from . import DRM_MAJOR, NVIDIA, NVIDIA_MAJOR, VENDORS, is_lasting
lazy from ..model.shapes import Record
lazy from . import drm
lazy from .nvidia import mig, procfs, selection


def outdated(record: Record, host: Host) -> tuple[dict[str, str], dict[str, str]]:
    """A running container's nodes that lead nowhere, and those whose numbers are no longer theirs.

    Each comes with its reason. Whatever cannot be found out counts as unchanged.
    """
    gone: dict[str, str] = {}
    moved: dict[str, str] = {}
    nodes = {path: (major, minor) for path, (major, minor) in record["nodes"].items()}
    if NVIDIA.platform(host):  # all of its numbers stand for the same GPUs
        return gone, moved
    for driver, major in record["majors"].items():
        if major not in (NVIDIA_MAJOR, DRM_MAJOR) and (now := host.major(driver)) != major:
            paths = [path for path, pair in nodes.items() if pair[0] == major]
            if now is None and major not in host.majors().values():
                gone |= dict.fromkeys(paths, f"{driver} is not loaded")
            else:
                moved |= dict.fromkeys(paths, f"{driver} was reloaded and has a new number")
    if not host.exists(NVIDIA.driver_path):
        ours = (path for path in nodes if path.startswith("/dev/nvidia") and path not in moved)
        gone |= dict.fromkeys(ours, "the NVIDIA driver is not loaded")
    # Records of release 0.1 have only the names, which serve as well where they are UUIDs.
    ids = record.get("ids") or [_id_of(name) for name in record["gpus"]]
    own = host.once(f"numbers of {ids}", lambda: [numbers_of(v, name, host) for v, name in ids])
    if None not in own:
        valid = {pair for numbers in own for pair in numbers or ()}
        has_slices = any(name.startswith("MIG-") for _, name in ids)
        is_manager = any(f"/dev/nvidia-caps/nvidia-cap{minor}" in nodes for minor in (1, 2))
        for path, pair in nodes.items():
            if pair in valid or path in gone or path in moved:
                continue
            if path.startswith("/dev/nvidia-caps/") and has_slices and not is_manager:
                moved[path] = "its MIG device no longer exists"
            elif pair in host.once("numbers of all", lambda: _all_numbers(host)):
                moved[path] = f"{path} is now another GPU"
            elif pair[0] == DRM_MAJOR or NVIDIA.may_own(*pair):
                gone[path] = f"{path} is no longer its GPU"
    return gone, moved


def split_numbers(record: Record, host: Host) -> tuple[Numbers, Numbers]:
    """Those that stay, and those that have moved. One that is only gone may come back."""
    nodes = {path: (major, minor) for path, (major, minor) in record["nodes"].items()}
    moved = {nodes[path] for path in outdated(record, host)[1]}
    moved |= {(major, minor) for major, minor in record.get("detached", {}).values()}
    return sorted(set(nodes.values()) - moved), sorted(moved)


def _id_of(name: str) -> list[str]:
    vendor, _, rest = name.partition(":")
    return [vendor, rest] if vendor in ("amd", "intel") else ["nvidia", name]


def _cards(host: Host) -> list[procfs.Device]:
    return host.once("cards", lambda: procfs.read(host))


def numbers_of(vendor: str, name: str, host: Host) -> set[Pair] | None:
    """The numbers that a device has now. None where that cannot be told."""
    if vendor != "nvidia":
        found = drm.matches(name, drm.discover(vendor, host))
        return {(DRM_MAJOR, minor) for gpu in found for minor in gpu.nodes.values()}
    cards = _cards(host)
    whole, *part = name.removeprefix("MIG-").split("/")
    if name.startswith("MIG-") and not part:
        known, failure = host.once("aliases", lambda: selection.aliases(cards, host, needed=False))
        if name not in known:
            return None if failure else set()
        whole, part = known[name][0].address, [str(number) for number in known[name][1:]]
    card = next((card for card in cards if whole in (card.address, card.uuid)), None)
    if card is None:
        return set() if procfs.pci_numbers(whole) or all(card.uuid for card in cards) else None
    try:
        numbers = {*card.nodes(host).values(), *card.drm_nodes(host).values()}
        if part and (device := mig.device(card, int(part[0]), int(part[1]), host)):
            numbers |= set(device.nodes(host).values())
    except Refusal:
        return None
    return numbers


def _all_numbers(host: Host) -> set[Pair]:
    return {pair for vendor in VENDORS for family in _families(vendor, host) for pair in family}


def _families(vendor: str, host: Host) -> list[set[Pair]]:
    """The numbers of the vendor's GPUs, in the sets within which a reload can swap them."""
    if vendor != "nvidia":
        return [{(DRM_MAJOR, n) for gpu in drm.discover(vendor, host) for n in gpu.nodes.values()}]
    own = {(NVIDIA_MAJOR, card.minor) for card in _cards(host) if card.minor is not None}
    return [own, {pair for card in _cards(host) for pair in card.drm_nodes(host).values()}]


def check_engine_nodes(plan: Plan, spec: Spec, decision: Decision, host: Host) -> None:
    """Refuse nodes that the engine took from before a driver was reloaded.

    They come from a CDI spec, the kubelet's checkpoint or the host's /dev, and would stay allowed.
    """
    remedy = "run `gpuhook cdi generate` again, or recreate the pod, and start it again"
    caps, granted = host.major("nvidia-caps"), spec.granted_nodes("r")
    for path, (major, minor) in granted:
        expected = (caps, minor) if path.startswith("/dev/nvidia-caps/") else plan.nodes.get(path)
        is_dynamic = 234 <= major <= 254 or 384 <= major <= 511
        if expected and is_dynamic and minor == expected[1] and major != expected[0]:
            cause = f"the engine grants {path} as {major}:{minor}, a stale number"
            raise Refusal(cause, remedy, "stale-numbers")
    ids = [
        name for request in decision.granted if request.source == "marker" for name in request.ids
    ]
    by_lasting_ids = ids and all(map(is_lasting, ids))
    theirs, ours = {pair for _, pair in granted}, set(plan.nodes.values())
    if not by_lasting_ids or not theirs - ours or not ours - theirs:
        return
    families = [{pair for pair in theirs | ours if pair[0] == caps and pair[1] > 2}]
    for vendor in {gpu.vendor for gpu in plan.gpus}:
        families += _families(vendor, host)
    families.append({pair for pair in theirs | ours if NVIDIA.may_own(*pair)})  # gone ones too
    for family in families:
        if family & (ours - theirs) and (extra := family & (theirs - ours)):
            cause = "the engine grants {}:{}, which is no longer the GPU that the marker names"
            raise Refusal(cause.format(*min(extra)), remedy, "stale-numbers")

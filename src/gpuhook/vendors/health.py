"""What `doctor` asks about drivers, their modules and their nodes."""

from ..base.linux import child
from ..base.programs import which
from ..host import Host
from ..model.finding import Finding, Findings
from ..model.plan import Plan
from ..model.rules import Pair
from . import NVIDIA, VENDORS, drm, inventory, is_lasting
from .nvidia import driver, host_setup, platforms, procfs

DYNAMIC_MAJORS = ("nvidia-uvm", "nvidia-caps-imex-channels", "nvidia-caps", "gdrdrv", "kfd")


def hands_out_gpus(cdi_kind: str, text: str) -> bool:
    return "nvidia.com/" in cdi_kind or NVIDIA.node_prefix in text


def stale_node(name: str, nodes: dict[str, Pair], items: list[inventory.Item], host: Host) -> str:
    """The path of a node of a CDI device that is not what the kernel means by it today."""
    for path, (major, _) in nodes.items():
        owner = next((d for d in DYNAMIC_MAJORS if path.startswith(f"/dev/{d}")), None)
        if owner and host.major(owner) not in (major, None):
            return path
    for item in (item for item in items if name in item.ids and is_lasting(name)):
        if nodes and not set(item.numbers) <= set(nodes.values()):
            return next((p for p, pair in nodes.items() if NVIDIA.may_own(*pair)), min(nodes))
    return ""


def drivers(host: Host) -> Findings:
    others = [gpu for v in VENDORS.values() if v.is_drm for gpu in drm.discover(v.name, host)]
    if others:
        yield Finding("drivers", "ok", f"{len(others)} AMD or Intel GPUs")
    if names := host.settings.reserved_gpus:
        count = sum(item.is_reserved for item in inventory.take(host))
        message = f"reserved_gpus has {len(names)} ids, which reserve {count} GPUs"
        is_short = count < len(names)
        yield Finding(
            "drivers", "warn" if is_short else "ok", message, "see `gpuhook list`" * is_short
        )
    if platform := NVIDIA.platform(host):
        found, nodes = platforms.listing(host), platforms.nodes(host)
        message = f"{platform}, with {len(nodes)} nodes and {len(found['files'])} files"
        is_whole = nodes and driver.core_libraries(found)
        yield Finding(
            "drivers",
            "ok" if is_whole else "fail",
            message,
            "" if is_whole else "install the driver",
        )
        yield from (Finding("drivers", "warn", line, "correct it") for line in found["skipped"])
        return
    if others and not host_setup.cards_on_pci(host) and not host.exists(NVIDIA.driver_path):
        return
    if host.settings.load_modules and _loads_on_demand(host):
        message = "the NVIDIA driver is not loaded yet; the first GPU container will load it"
        yield Finding("drivers", "warn", message, "to check the rest, run: modprobe nvidia")
        return
    version = procfs.driver_version(host)
    cards = procfs.read(host, patience=0)
    root = inventory.driver_root(host)
    yield Finding("drivers", "ok", f"NVIDIA {version}, {len(cards)} GPUs, libraries under {root}")
    for card in cards:
        if card.minor is None:
            message = f"GPU {card.index} ({card.address}) does not answer"
            yield Finding("drivers", "fail", message, "look for NVRM errors in `dmesg`")
        elif not card.uuid:
            message = f"GPU {card.index} shows no UUID yet"
            yield Finding("drivers", "warn", message, "run: nvidia-smi -pm 1")


def _loads_on_demand(host: Host) -> bool:
    if host.exists(NVIDIA.driver_path) or not host_setup.has_unbound_gpu(host):
        return False
    return bool(which("modprobe")) and child.run(["modprobe", "--dry-run", "nvidia"], 5).ok


def modules(host: Host, recent_codes: set[str]) -> Findings:
    if not host.exists(NVIDIA.driver_path) or NVIDIA.platform(host):
        return
    loads = host.settings.load_modules
    if host.major("nvidia-uvm") is None:
        message, remedy = "nvidia-uvm is not loaded", "run: modprobe nvidia-uvm"
        yield Finding("modules", "warn" if loads else "fail", message, remedy)
    else:
        yield Finding("modules", "ok", "nvidia-uvm is loaded")
    plan = Plan()
    plan.device_roots = driver.device_roots(host)
    host_setup.check(plan, procfs.read(host), host)
    missing = list(dict.fromkeys(path[path.rindex("/dev/") :] for path in plan.host_nodes))
    if not any(host.exists(f"{root}/dev") for root in plan.device_roots):
        message = "the host lacks /dev/nvidiactl and the rest: device_root holds no dev/"
        yield Finding("nodes", "warn", message, "correct that setting")
    elif missing and loads:
        yield Finding("nodes", "ok", f"the next GPU container makes {len(missing)} on the host")
    elif missing:
        message = (
            f"the host lacks {', '.join(missing[:12])}, or has stale ones; the device plugin's "
            "device specs, user namespaces and rootless engines need them"
        )
        remedy = "set load_modules = true, or run: nvidia-smi && nvidia-modprobe -u -c 0"
        yield Finding("nodes", "warn", message, remedy)
    if host.major("gdrdrv"):
        yield Finding("gdrdrv", "ok", "loaded")
    elif "no-gdrdrv" in recent_codes:
        message = "containers asked for gdrcopy, but gdrdrv is not loaded"
        remedy = "run: modprobe gdrdrv (GPU Operator: gdrcopy.enabled=true)"
        yield Finding("gdrdrv", "warn", message, remedy)
    else:
        yield Finding("gdrdrv", "ok", "not loaded, and no container has asked for it lately")

"""What a freshly booted host lacks: the driver loads no module and makes no node by itself.

Engines and the device plugin name the host's nodes, so those must exist too.
"""

import os

from ...base import files
from ...host import Host
from ...model.errors import Refusal
from ...model.plan import HostNode, Plan
from ...model.spec import is_number
from .. import NVIDIA_MAJOR
from . import driver, procfs
from .procfs import PROC, Device

CONTROL = {"/dev/nvidiactl": (NVIDIA_MAJOR, 255)}
MODESET = {"/dev/nvidia-modeset": (NVIDIA_MAJOR, 254)}
PCI = "/sys/bus/pci/devices"


def want_module(plan: Plan, name: str, host: Host) -> bool:
    """Ask for a module to be loaded, unless that is not allowed or has been tried."""
    if host.may_load_modules and name not in host.tried_modules:
        roots = driver.roots(host)
        plan.modules[name] = [r for r in roots if not r or host.exists(f"{r}/lib/modules")]
    return name in plan.modules


def not_loaded(name: str, cause: str, host: Host) -> Refusal:
    cause += f" and {why}" if (why := host.tried_modules.get(name)) else ""
    return Refusal(cause, f"as root, run: modprobe {name}", "no-driver")


def cards_on_pci(host: Host) -> list[str]:
    return [
        name
        for name in host.names(PCI)
        if host.text(f"{PCI}/{name}/vendor").strip() == "0x10de"
        and host.text(f"{PCI}/{name}/class").startswith("0x03")
    ]


def has_unbound_gpu(host: Host) -> bool:
    return not all(host.exists(f"{PCI}/{name}/driver") for name in cards_on_pci(host))


def uvm_nodes(host: Host) -> dict[str, tuple[int, int]]:
    major = host.major("nvidia-uvm")
    return {"/dev/nvidia-uvm": (major, 0), "/dev/nvidia-uvm-tools": (major, 1)} if major else {}


def has_modeset(host: Host) -> bool:
    return host.exists("/sys/module/nvidia_modeset")


def check(plan: Plan, cards: list[Device], host: Host) -> None:
    """A few stat calls, unless a node is missing: then all that the driver has is listed."""
    usual = CONTROL | uvm_nodes(host) | (MODESET if has_modeset(host) else {})
    for card in cards:
        if card.minor is not None:
            usual[f"/dev/nvidia{card.minor}"] = (NVIDIA_MAJOR, card.minor)
    usual |= {path: pair for path, pair in plan.nodes.items() if path.startswith("/dev/nvidia-cap")}
    roots = [root for root in plan.device_roots if os.path.isdir(f"{root}/dev")]
    if all(_exists(root + path, pair) for root in roots for path, pair in usual.items()):
        return
    params = procfs.fields(host.text(f"{PROC}/params"))
    if params.get("ModifyDeviceFiles") == "0":  # the administrator makes them
        return
    if not uvm_nodes(host):
        want_module(plan, "nvidia-uvm", host)
    if not has_modeset(host):
        want_module(plan, "nvidia-modeset", host)
    mode = _number(params, "DeviceFileMode", 0o666)
    owner = (_number(params, "DeviceFileUID", 0), _number(params, "DeviceFileGID", 0))
    nodes = {
        path: HostNode(pair, 0o666) if "uvm" in path else HostNode(pair, mode, owner)
        for path, pair in usual.items()
    }
    for facts in procfs.capabilities(cards, host).values():
        for path, pair in procfs.cap_nodes(host, [int(facts["DeviceFileMinor"])]).items():
            nodes[path] = HostNode(pair, _number(facts, "DeviceFileMode", 0o400))
            if facts.get("DeviceFileModify") == "0":
                del nodes[path]
            usual.pop(path, None)
    for path, node in nodes.items():
        # A manager's plan has the capabilities of slices that do not exist yet.
        if not (path in usual and path.startswith("/dev/nvidia-caps/")):
            lacking = (root + path for root in roots if not _exists(root + path, node.numbers))
            plan.host_nodes |= dict.fromkeys(lacking, node)


def _exists(path: str, numbers: tuple[int, int]) -> bool:
    return files.device(files.stat(path)) == numbers


def _number(facts: dict[str, str], name: str, default: int) -> int:
    return int(facts[name]) if is_number(facts.get(name, "")) else default

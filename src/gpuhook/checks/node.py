"""Checks of the settings, the kernel, the drivers and SELinux."""

import os
from typing import Literal

from .. import start
from ..host import Host
from ..installation import which
from ..linux import child
from ..plan import Plan
from ..policy import DRIVER_SIGNS
from ..vendors import drm
from ..vendors.nvidia import driver, gpus, host_setup
from .containers import recent
from .finding import Finding, Findings


def settings(host: Host) -> Findings:
    if host.settings.error:
        yield Finding(
            "settings", "fail", host.settings.error, "mend it; see `gpuhook config check`"
        )
    elif not os.path.isdir(folder := os.path.dirname(host.settings.log_file)):
        yield Finding("settings", "warn", "nothing is logged", f"run: mkdir -p {folder}")
    else:
        yield Finding("settings", "ok", f'valid; trust_env = "{host.settings.trust_env}"')


def kernel(_host: Host) -> Findings:
    start.check_kernel()
    yield Finding("kernel", "ok", f"Linux {os.uname().release}")


def drivers(host: Host) -> Findings:
    others = [gpu for vendor in ("amd", "intel") for gpu in drm.discover(vendor, host)]
    if others:
        yield Finding("drivers", "ok", f"{len(others)} AMD or Intel GPUs")
    pci = "/sys/bus/pci/devices"
    has_card = any(host.text(f"{pci}/{n}/vendor").strip() == "0x10de" for n in host.names(pci))
    if others and not has_card and not host.exists(DRIVER_SIGNS["nvidia"]):
        return
    if host.settings.load_modules and _loads_on_demand(host):
        message = "the NVIDIA driver is not loaded yet; the first GPU container will load it"
        yield Finding("drivers", "warn", message, "to check the rest, run: modprobe nvidia")
        return
    version = gpus.driver_version(host)
    cards = gpus.read(host, patience=0)
    root = driver.find(host, version)["root"] or "/"
    yield Finding("drivers", "ok", f"NVIDIA {version}, {len(cards)} GPUs, libraries under {root}")
    for card in cards:
        if card.minor is None:
            message = f"GPU {card.index} ({card.address}) does not answer"
            yield Finding("drivers", "fail", message, "look for NVRM errors in `dmesg`")
        elif not card.uuid:
            message = f"GPU {card.index} shows no UUID yet"
            yield Finding("drivers", "warn", message, "run: nvidia-smi -pm 1")


def _loads_on_demand(host: Host) -> bool:
    if host.exists(DRIVER_SIGNS["nvidia"]) or not host_setup.has_unbound_gpu(host):
        return False
    return bool(which("modprobe")) and child.run(["modprobe", "--dry-run", "nvidia"], 5).ok


def modules(host: Host) -> Findings:
    if not host.exists(DRIVER_SIGNS["nvidia"]):
        return
    loads = host.settings.load_modules
    verdict: Literal["warn", "fail"] = "warn" if loads else "fail"
    if host.major("nvidia-uvm") is None:
        yield Finding("modules", verdict, "nvidia-uvm is not loaded", "run: modprobe nvidia-uvm")
    else:
        yield Finding("modules", "ok", "nvidia-uvm is loaded")
    plan = Plan()
    plan.device_roots = driver.device_roots(host)
    host_setup.check(plan, gpus.read(host), host)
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
    elif any("gdrdrv is not loaded" in str(entry.get("notes")) for entry in recent(host)):
        message = "containers asked for gdrcopy, but gdrdrv is not loaded"
        remedy = "run: modprobe gdrdrv (GPU Operator: gdrcopy.enabled=true)"
        yield Finding("gdrdrv", "warn", message, remedy)
    else:
        yield Finding("gdrdrv", "ok", "not loaded, and no container has asked for it lately")


def selinux(host: Host) -> Findings:
    if host.text("/sys/fs/selinux/enforce").strip() != "1":
        yield Finding("selinux", "ok", "not enforcing")
        return
    booleans = "/sys/fs/selinux/booleans"
    if host.text(f"{booleans}/container_use_devices").startswith("1"):
        message = "container_use_devices is on; gpuhook does not need it"
        yield Finding("selinux", "warn", message, "run: setsebool -P container_use_devices off")
    yield Finding("selinux", "ok", "enforcing; nodes carry each container's own label")

"""Devices beside the GPUs: gdrcopy, GDS, MOFED, NVSwitch, IMEX channels and MIG management."""

import os

from ...base import files
from ...host import Host
from ...model.decision import Decision
from ...model.errors import Refusal, quoted
from ...model.plan import Plan
from ...model.spec import Spec, distinct, is_number, markers, split
from .. import NVIDIA
from . import driver, procfs
from .procfs import PROC, Device
lazy from . import mig

Nodes = dict[str, tuple[int, int]]
# Feature: its kernel module. All but gdrcopy open devices that every tenant shares.
MODULES = {
    "gdrcopy": "gdrdrv",
    "gds": "nvidia-fs",
    "mofed": "ib_uverbs",
    "nvswitch": "nvidia-nvswitch",
}
SKIPPED = "feature-skipped"
IMEX = "nvidia-caps-imex-channels"


def add(plan: Plan, devices: list[Device], spec: Spec, decision: Decision, host: Host) -> None:
    for feature, module in MODULES.items():
        variable = f"NVIDIA_{feature.upper()}"
        if spec.env.get(variable) != "enabled":
            continue
        allowed = feature in ("gdrcopy", *host.settings.shared_devices) or decision.privileged
        if not devices:
            plan.note(SKIPPED, f"{variable} is ignored: it needs a granted GPU")
        elif not allowed:
            remedy = f'add "{feature}" to shared_devices'
            plan.note(SKIPPED, f"{variable} is ignored: it needs privilege; or {remedy}")
        elif nodes := nodes_of(feature, host):
            plan.nodes |= nodes
            if feature == "gds":
                _add_gds_files(plan, host)
        else:  # device plugins set these on every node
            plan.note(f"no-{module}", f"{variable} is skipped: {module} is not loaded; load it")
    _add_imex_channels(plan, spec, decision, host)
    _add_mig_management(plan, devices, spec.env, decision, host)


def nodes_of(feature: str, host: Host) -> Nodes:
    """Empty where the feature's module is not loaded."""
    if feature == "mofed":
        return _on_disk(host, "/dev/infiniband", ("uverbs", "rdma_cm"))
    major = host.major(MODULES[feature])
    if major is None:
        return {}
    if feature == "gdrcopy":
        return {"/dev/gdrdrv": (major, 0)}
    # The nodes on disk tell how many there are; their majors may be stale.
    found = _on_disk(host, "/dev", (MODULES[feature],))
    nodes = {path: (major, minor) for path, (_, minor) in found.items()}
    if feature == "gds":
        return nodes or {f"/dev/nvidia-fs{minor}": (major, minor) for minor in range(16)}
    switches = len(host.names("/proc/driver/nvidia-nvswitch/devices"))
    nodes |= {f"/dev/nvidia-nvswitch{minor}": (major, minor) for minor in range(switches)}
    return nodes | {"/dev/nvidia-nvswitchctl": (major, 255)}


def _on_disk(host: Host, folder: str, prefixes: tuple[str, ...]) -> Nodes:
    nodes: Nodes = {}
    for root in driver.device_roots(host):
        for name in (name for name in host.names(root + folder) if name.startswith(prefixes)):
            info = files.stat(f"{host.prefix}{root}{folder}/{name}", follow_links=False)
            if numbers := files.device(info):
                nodes.setdefault(f"{folder}/{name}", numbers)
    return nodes


def _add_gds_files(plan: Plan, host: Host) -> None:
    for path in ("/run/udev", "/etc/cufile.json"):
        for root in ("", *driver.roots(host)):
            if host.exists(root + path):
                plan.share(path[1:], os.path.realpath(host.prefix + root + path), [path])
                break


def _add_imex_channels(plan: Plan, spec: Spec, decision: Decision, host: Host) -> None:
    names = [name for name, _ in markers(spec, f"{NVIDIA.markers}/imex")]
    names = names or split(decision.allocated_env.get("NVIDIA_IMEX_CHANNELS", ""))
    if not names and (value := spec.env.get("NVIDIA_IMEX_CHANNELS")):
        if not decision.trusts_env:
            return plan.note(
                SKIPPED, "NVIDIA_IMEX_CHANNELS is ignored: use a marker, imex/<channel>"
            )
        names = split(value)
    # As with NVIDIA's toolkit, `all` is no channel.
    if not names or {"all", "none", "void"} & {name.lower() for name in names}:
        return
    count = procfs.fields(host.text(f"{PROC}/params")).get("ImexChannelCount", "")
    limit = int(count) if is_number(count) else 2048
    major = host.major(IMEX)
    for name in distinct(names):
        if not is_number(name) or int(name) >= limit:
            raise Refusal(f"unknown IMEX channel {quoted(name)}", f"use 0 to {limit - 1}")
        if major is None:
            raise Refusal("this driver has no IMEX channels", "use driver 550 or newer")
        plan.nodes[f"/dev/{IMEX}/channel{int(name)}"] = (major, int(name))


def _add_mig_management(
    plan: Plan, devices: list[Device], env: dict[str, str], decision: Decision, host: Host
) -> None:
    for role in ("config", "monitor"):
        variable = f"NVIDIA_MIG_{role.upper()}_DEVICES"
        if not env.get(variable):
            continue
        if not decision.privileged:
            plan.note(SKIPPED, f"{variable} is ignored: it needs a privileged container")
            continue
        if env[variable].strip().lower() != "all":
            raise Refusal(f"{variable} is {quoted(env[variable])}", "its only value is all")
        whole = [device for device in devices if not device.slice]
        if {device.address for device in devices} - {device.address for device in whole}:
            cause = f"{variable} reaches past the MIG devices that were granted"
            raise Refusal(cause, "name whole GPUs")
        path = f"capabilities/mig/{role}"
        minor = mig.cap_minor(path, host)
        if minor is None:
            plan.note(SKIPPED, f"{variable} is skipped: this driver has no MIG")
            continue
        # Slices come and go under a manager, so it gets the caps of all that could exist.
        minors = [number for device in whole for number in mig.possible_caps(device, host)]
        plan.nodes |= procfs.cap_nodes(host, [minor, *minors])
        view = plan.view_of(PROC)
        for folder in (path, *(f"capabilities/gpu{device.minor}" for device in whole)):
            if host.exists(f"{PROC}/{folder}"):
                view.mounts[folder] = f"{host.prefix}{PROC}/{folder}"

"""NVIDIA GPUs: from a request to nodes, driver files and a private view of procfs."""

import os

from ...bundle import Bundle, clean
from ...errors import Refusal, quoted
from ...host import Host
from ...plan import Plan
from ...policy import Grant
from ...request import NVIDIA_MAJOR, Request, is_legacy_cuda_image, split
from ...settings import CAPABILITIES
from . import driver, gpus, payload
from .gpus import PROC, Device

FEATURE_SIGNS = {"NVIDIA_GDRCOPY", "NVIDIA_GDS", "NVIDIA_MOFED", "NVIDIA_NVSWITCH"}
FEATURE_SIGNS |= {"NVIDIA_IMEX_CHANNELS", "NVIDIA_MIG_CONFIG_DEVICES", "NVIDIA_MIG_MONITOR_DEVICES"}


def add(
    plan: Plan, request: Request, bundle: Bundle, grant: Grant, host: Host, load_modules: bool
) -> None:
    version = plan.driver_version = gpus.driver_version(host)
    wanted = capabilities(bundle.env, host.settings.capabilities)
    devices = gpus.select(request, gpus.read(host), host, plan.notes)
    plan.gpus += devices
    plan.device_roots = [host.prefix + root for root in driver.device_roots(host)]
    add_nodes(plan, devices, wanted, host, load_modules)
    if FEATURE_SIGNS & bundle.env.keys() or any(
        "/imex/" in str(m.get("destination")) for m in bundle.mounts
    ):
        from . import features

        features.add(plan, request, devices, bundle, grant, host)
    _hide_other_gpus(plan, devices, host)
    if _has_driver_mounted(bundle):
        plan.notes.append("the spec mounts a driver already, so no driver files are added")
        return
    mps = grant.privileged or "mps" in host.settings.shared_devices
    payload.add(plan, driver.find(host, version), wanted, devices, host, mps)
    if is_legacy_cuda_image(bundle.env) or any(n.startswith("NVIDIA_REQUIRE_") for n in bundle.env):
        from . import requirements

        requirements.check(plan, bundle.env, devices, host)


def capabilities(env: dict[str, str], allowed: tuple[str, ...]) -> set[str]:
    value = env.get("NVIDIA_DRIVER_CAPABILITIES")
    names = split(value or "")
    if "all" in names or (value is None and is_legacy_cuda_image(env)):
        return set(allowed)
    for name in names:
        if name not in allowed:
            fault = "is not allowed on this node" if name in CAPABILITIES else "is unknown"
            raise Refusal(
                f"NVIDIA_DRIVER_CAPABILITIES: {quoted(name)} {fault}",
                f"choose from all, {', '.join(allowed)}",
            )
    return set(names) or {"compute", "utility"} & set(allowed)


def add_nodes(
    plan: Plan, devices: list[Device], wanted: set[str], host: Host, load_modules: bool
) -> None:
    for device in devices:
        plan.nodes |= device.nodes(host, with_drm=bool(wanted & {"graphics", "display"}))
    plan.nodes["/dev/nvidiactl"] = (NVIDIA_MAJOR, 255)
    if wanted & {"compute", "video"}:
        major = host.major("nvidia-uvm") or _load_uvm(host, load_modules)
        plan.nodes |= {"/dev/nvidia-uvm": (major, 0), "/dev/nvidia-uvm-tools": (major, 1)}
    if "display" in wanted:
        plan.nodes["/dev/nvidia-modeset"] = (NVIDIA_MAJOR, 254)


def _load_uvm(host: Host, may_load: bool) -> int:
    """NVIDIA's own tools load it on demand, so a freshly booted host often lacks it."""
    from ...linux import child

    why = ""
    for root in driver.roots(host) if may_load else ():
        if not root or host.exists(f"{root}/lib/modules"):
            try:
                result = child.run(["modprobe", "-d", root or "/", "nvidia-uvm"], 10)
                why = "" if result.ok else f" and modprobe failed ({result.failure})"
            except Refusal as error:
                why = f" and {error.cause}"
            if major := host.major("nvidia-uvm"):
                return major
    raise Refusal(f"nvidia-uvm is not loaded{why}", "as root, run: modprobe nvidia-uvm")


def _has_driver_mounted(bundle: Bundle) -> bool:
    for mount in bundle.mounts:
        place = str(mount.get("destination"))
        if place.rpartition("/")[2].startswith("libcuda.so"):  # NVIDIA's CDI spec
            return True
        if "nvidia" in place and clean(place) == "/usr/local/nvidia":  # GKE's device plugin
            return os.path.lexists(f"{mount.get('source')}/lib64/libcuda.so.1")
    return False


def _hide_other_gpus(plan: Plan, devices: list[Device], host: Host) -> None:
    view = plan.view_of(PROC)
    for name in ("version", "registry"):
        view.files[name] = host.text(f"{PROC}/{name}").encode()
    # Else the driver's libraries make a node for every GPU that they learn of.
    params = host.text(f"{PROC}/params").replace("ModifyDeviceFiles: 1", "ModifyDeviceFiles: 0")
    view.files["params"] = params.encode()
    for device in devices:
        for path in (f"gpus/{device.address}", *device.caps):
            in_view = "/".join(path.split("/")[:2]) in view.mounts  # as a MIG manager has them
            if not in_view and host.exists(f"{PROC}/{path}"):
                view.mounts[path] = f"{host.prefix}{PROC}/{path}"

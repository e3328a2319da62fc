"""NVIDIA GPUs: from a request to nodes, driver files and a private view of procfs."""

import os

from ...bundle import Allowed, Bundle, clean
from ...errors import Refusal, quoted
from ...host import Host
from ...plan import Plan
from ...policy import Grant
from ...request import Request, is_legacy_cuda_image
from ...settings import CAPABILITIES
from . import driver, gpus, host_setup, payload
from .gpus import PROC, Device

FEATURE_SIGNS = {"NVIDIA_GDRCOPY", "NVIDIA_GDS", "NVIDIA_MOFED", "NVIDIA_NVSWITCH"}
FEATURE_SIGNS |= {"NVIDIA_IMEX_CHANNELS", "NVIDIA_MIG_CONFIG_DEVICES", "NVIDIA_MIG_MONITOR_DEVICES"}


def add(plan: Plan, request: Request, bundle: Bundle, grant: Grant, host: Host) -> None:
    if not host.exists(f"{PROC}/version"):
        if host_setup.want_module(plan, "nvidia", host):
            return
        cause = f"the NVIDIA driver is not loaded (no {PROC}/version)"
        raise host_setup.not_loaded("nvidia", cause, host)
    plan.driver_version = gpus.driver_version(host)
    wanted = capabilities(bundle.env, host.settings.capabilities)
    cards = gpus.read(host)
    devices = gpus.select(request, bundle, cards, host, plan.notes)
    plan.gpus += devices
    plan.device_roots = [host.prefix + root for root in driver.device_roots(host)]
    add_nodes(plan, devices, wanted, host)
    if FEATURE_SIGNS & bundle.env.keys() or any(
        "/imex/" in str(m.get("destination")) for m in bundle.mounts
    ):
        from . import features

        features.add(plan, request, devices, bundle, grant, host)
    plan.read_only_nodes |= {path for path in plan.nodes if path.startswith("/dev/nvidia-caps/")}
    if host.may_load_modules:
        host_setup.check(plan, cards, host)
    if not plan.modules:
        _hide_other_gpus(plan, devices, bundle, host)
        _add_files(plan, devices, wanted, bundle, grant, host)


def capabilities(env: dict[str, str], allowed: tuple[str, ...]) -> set[str]:
    value = env.get("NVIDIA_DRIVER_CAPABILITIES")
    names = (value or "").lower().replace(",", " ").split()
    if "all" in names or (value is None and is_legacy_cuda_image(env)):
        return set(allowed)
    for name in names:
        if name not in allowed and name != "none":
            fault = "is not allowed on this node" if name in CAPABILITIES else "is unknown"
            raise Refusal(
                f"NVIDIA_DRIVER_CAPABILITIES: {quoted(name)} {fault}",
                f"choose from all, {', '.join(allowed)}",
            )
    return set(names) or {"compute", "utility"} & set(allowed)


def add_nodes(plan: Plan, devices: list[Device], wanted: set[str], host: Host) -> None:
    for device in devices:
        plan.nodes |= device.nodes(host)
        if wanted & {"graphics", "display"}:
            for name, numbers in device.drm_nodes(host).items():
                plan.add_drm_node(name, numbers, device.address)
    plan.nodes |= host_setup.CONTROL
    if wanted & {"compute", "video"}:
        plan.nodes |= (uvm := host_setup.uvm_nodes(host))
        if not uvm and not host_setup.want_module(plan, "nvidia-uvm", host):
            raise host_setup.not_loaded("nvidia-uvm", "nvidia-uvm is not loaded", host)
    if "display" in wanted:
        plan.nodes |= host_setup.MODESET
        plan.optional_nodes |= host_setup.MODESET.keys()
        if not host_setup.has_modeset(host):
            host_setup.want_module(plan, "nvidia-modeset", host)


def _add_files(
    plan: Plan, devices: list[Device], wanted: set[str], bundle: Bundle, grant: Grant, host: Host
) -> None:
    own_cuda = _mounts_libcuda(bundle)
    try:
        found = driver.find(host, plan.driver_version)
    except Refusal as error:
        if not own_cuda:
            raise
        plan.notes.append(f"only the driver files that the spec mounts are there: {error.cause}")
        return
    allowed = payload.add(plan, found, wanted, host)
    if "compute" in allowed and (grant.privileged or "mps" in host.settings.shared_devices):
        payload.add_mps_pipes(plan, host)
    if "graphics" in allowed:
        payload.add_graphics(plan, found, devices, bundle.env)
    if wanted & {"graphics", "display"}:
        plan.image_needs["libEGL.so.1"] = "EGL and Vulkan"
        if not found["manifests"]:
            plan.notes.append("the host has no Vulkan or EGL manifests of the driver")
    env = bundle.env
    # What the host's libcuda supports says nothing of another.
    if not own_cuda and (is_legacy_cuda_image(env) or any("NVIDIA_REQUIRE_" in n for n in env)):
        from . import requirements

        requirements.check(plan, env, devices, host)


def _mounts_libcuda(bundle: Bundle) -> bool:
    """As NVIDIA's CDI spec does, or GKE's device plugin with its whole folder."""
    for mount in bundle.mounts:
        place = str(mount.get("destination"))
        if place.rpartition("/")[2].startswith("libcuda.so"):
            return True
        if "nvidia" in place and clean(place) == "/usr/local/nvidia":
            return os.path.lexists(f"{mount.get('source')}/lib64/libcuda.so.1")
    return False


def _hide_other_gpus(plan: Plan, devices: list[Device], bundle: Bundle, host: Host) -> None:
    view = plan.view_of(PROC)
    for name in ("version", "registry"):
        view.files[name] = host.text(f"{PROC}/{name}").encode()
    # Else the driver's libraries make a node for every GPU that they learn of.
    params = host.text(f"{PROC}/params").replace("ModifyDeviceFiles: 1", "ModifyDeviceFiles: 0")
    view.files["params"] = params.encode()
    paths = [path for device in devices for path in (f"gpus/{device.folder}", *device.caps)]
    for path in (*_engine_capabilities(devices, bundle, host), *paths):
        in_view = "/".join(path.split("/")[:2]) in view.mounts  # as a MIG manager has them
        if not in_view and host.exists(f"{PROC}/{path}"):
            view.mounts[path] = f"{host.prefix}{PROC}/{path}"


def _engine_capabilities(devices: list[Device], bundle: Bundle, host: Host) -> list[str]:
    """The driver's libraries learn from procfs which node stands for a capability."""
    major, rules = host.major("nvidia-caps"), bundle.engine_rules()
    if not major or not any(r.get("allow") and r.get("major") in (major, None, -1) for r in rules):
        return []
    readable = Allowed(rules, "r")
    paths = [
        path
        for path, facts in gpus.capabilities(devices, host).items()
        if (major, int(facts["DeviceFileMinor"])) in readable
    ]
    if any(path.startswith("capabilities/mig/") for path in paths):  # slices will come and go
        paths[:0] = [f"capabilities/gpu{device.minor}" for device in devices if not device.slice]
    return paths

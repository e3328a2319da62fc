"""NVIDIA GPUs: from a request to nodes, driver files and a private view of procfs."""

import os
lazy from collections.abc import Sequence

from ...host import Host
from ...host.settings.keys import CAPABILITIES
from ...model.decision import Decision
from ...model.errors import Refusal, quoted
from ...model.plan import Plan
from ...model.rules import Allowed
from ...model.spec import Request, Spec, clean
from .. import NVIDIA, is_legacy_cuda_image
from . import catalog, driver, host_setup, procfs, selection
from .procfs import PROC, Device
lazy from . import features, payload, requirements, search

FEATURE_VARIABLES = {"NVIDIA_GDRCOPY", "NVIDIA_GDS", "NVIDIA_MOFED", "NVIDIA_NVSWITCH"}
FEATURE_VARIABLES |= {
    "NVIDIA_IMEX_CHANNELS",
    "NVIDIA_MIG_CONFIG_DEVICES",
    "NVIDIA_MIG_MONITOR_DEVICES",
}


def add(plan: Plan, request: Request, spec: Spec, decision: Decision, host: Host) -> None:
    if not host.exists(NVIDIA.driver_path):
        if host_setup.want_module(plan, "nvidia", host):
            return
        raise host_setup.not_loaded("nvidia", procfs.NO_DRIVER, host)
    plan.driver_version = procfs.driver_version(host)
    wanted = _capabilities(spec.env, host.settings.capabilities)
    cards = procfs.read(host)
    devices = selection.select(request, spec, cards, host, plan)
    plan.gpus += devices
    plan.device_roots = [host.prefix + root for root in driver.device_roots(host)]
    _add_nodes(plan, devices, wanted, host)
    if FEATURE_VARIABLES & spec.env.keys() or any("/imex/" in m.destination for m in spec.mounts):
        features.add(plan, devices, spec, decision, host)
    plan.read_only_nodes |= {path for path in plan.nodes if path.startswith("/dev/nvidia-caps/")}
    if host.may_load_modules:
        host_setup.check(plan, cards, host)
    if plan.modules:
        return
    own_cuda, env = _mounted_libcuda(spec), spec.env
    if spec.wants_files:
        _hide_other_gpus(plan, devices, spec, host)
        _add_files(plan, devices, wanted, spec, decision, host)
    # What the host's libcuda supports says nothing of another.
    is_hosts = not own_cuda or os.path.realpath(own_cuda).endswith(f".so.{plan.driver_version}")
    if is_hosts and (is_legacy_cuda_image(env) or "NVIDIA_REQUIRE_" in " ".join(env)):
        requirements.check(plan, env, devices, host)


def _capabilities(env: dict[str, str], allowed: Sequence[str]) -> set[str]:
    value = env.get("NVIDIA_DRIVER_CAPABILITIES")
    names = (value or "").lower().replace(",", " ").split()
    if "all" in names or (value is None and is_legacy_cuda_image(env)):
        return set(allowed)
    for name in names:
        if name not in allowed and name != "none":
            fault = "is not allowed on this node" if name in CAPABILITIES else "is unknown"
            cause = f"NVIDIA_DRIVER_CAPABILITIES: {quoted(name)} {fault}"
            raise Refusal(cause, f"choose from all, {', '.join(allowed)}", "bad-request")
    return set(names) or {"compute", "utility"} & set(allowed)


def _add_nodes(plan: Plan, devices: list[Device], wanted: set[str], host: Host) -> None:
    for device in devices:
        plan.nodes |= device.nodes(host)
        if wanted & {"graphics", "display"}:
            for name, numbers in device.drm_nodes(host).items():
                plan.add_drm_node(name, numbers, device.address)
                if device.slice:
                    plan.optional_nodes.add(f"/dev/dri/{name}")
    plan.nodes |= host_setup.CONTROL
    plan.nodes |= (uvm := host_setup.uvm_nodes(host))
    if not wanted & {"compute", "video"}:
        plan.optional_nodes |= uvm.keys()
    elif not uvm and not host_setup.want_module(plan, "nvidia-uvm", host):
        raise host_setup.not_loaded("nvidia-uvm", "nvidia-uvm is not loaded", host)
    # No node without its module: a device plugin names each that it sees as the host's own.
    if wanted & {"graphics", "display"} and host_setup.has_modeset(host):
        plan.nodes |= host_setup.MODESET
        plan.optional_nodes |= host_setup.MODESET.keys()
    elif "display" in wanted:
        host_setup.want_module(plan, "nvidia-modeset", host)


def _add_files(
    plan: Plan, devices: list[Device], wanted: set[str], spec: Spec, decision: Decision, host: Host
) -> None:
    try:
        found = driver.find(host, plan.driver_version)
    except Refusal as error:
        if not (_mounted_libcuda(spec) or _has_own_folder(spec)):
            raise
        plan.note("driver-files", f"only those that the spec mounts are there: {error.cause}")
        return
    allowed = payload.add(plan, found, wanted, host)
    if "compute" in allowed and (decision.privileged or "mps" in host.settings.shared_devices):
        payload.add_mps_pipes(plan, host)
    if "graphics" in allowed:
        payload.add_graphics(plan, found, devices, spec.env, wanted)
    if wanted & {"graphics", "display"}:
        plan.image_needs["libEGL.so.1"] = "EGL and Vulkan"
        if not found["manifests"]:
            plan.note("driver-files", "the host has no Vulkan or EGL manifests of the driver")


def _mounted_libcuda(spec: Spec) -> str:
    """Its path on the host. CDI specs mount the file, and GKE's device plugin its whole folder."""
    for mount in spec.mounts:
        if mount.destination.rpartition("/")[2].startswith("libcuda.so"):
            return mount.source
        if "nvidia" in mount.destination and clean(mount.destination) == "/usr/local/nvidia":
            return path if os.path.lexists(path := f"{mount.source}/lib64/libcuda.so.1") else ""
    return ""


def _has_own_folder(spec: Spec) -> bool:
    folders = ("", "/lib", "/lib64", "/usr/lib64", f"/usr/lib/{search.MULTIARCH}")
    sources = (mount.source for mount in spec.mounts if mount.is_bind)
    return any(os.path.lexists(f"{top}{f}/libcuda.so.1") for top in sources for f in folders)


def _hide_other_gpus(plan: Plan, devices: list[Device], spec: Spec, host: Host) -> None:
    view = plan.view_of(PROC)
    for name in ("version", "registry"):
        view.files[name] = host.text(f"{PROC}/{name}").encode()
    view.files["params"] = catalog.without_node_making(host.text(catalog.PARAMS)).encode()
    paths = [path for device in devices for path in (f"gpus/{device.folder}", *device.caps)]
    for path in (*_engine_capabilities(devices, spec, host), *paths):
        in_view = "/".join(path.split("/")[:2]) in view.mounts  # as a MIG manager has them
        if not in_view and host.exists(f"{PROC}/{path}"):
            view.mounts[path] = f"{host.prefix}{PROC}/{path}"


def _engine_capabilities(devices: list[Device], spec: Spec, host: Host) -> list[str]:
    """The driver's libraries learn from procfs which node stands for a capability."""
    major = host.major("nvidia-caps")
    if not major or not any(rule.allow and rule.major in (major, None) for rule in spec.rules):
        return []
    readable = Allowed(spec.rules, "r")
    found = procfs.capabilities(devices, host)
    paths = [path for path in found if (major, int(found[path]["DeviceFileMinor"])) in readable]
    if any(path.startswith("capabilities/mig/") for path in paths):  # slices will come and go
        paths[:0] = [f"capabilities/gpu{device.minor}" for device in devices if not device.slice]
    return paths

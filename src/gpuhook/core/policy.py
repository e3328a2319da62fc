"""Who gets which GPU: from what was asked to what is granted, with the reason for each."""

from ..host import Host
from ..model.decision import Decision
from ..model.errors import Note, Refusal
from ..model.rules import Allowed
from ..model.spec import Request, Spec
from ..oci import bundle
from ..vendors import MARKER_REMEDY, VENDORS
from . import requests
lazy from ..host import kubelet
lazy from ..vendors import dispatch

TRUSTED_BECAUSE = {
    "docker": "only someone who commands the Docker daemon can give that flag",
    "marker": "only a device plugin, or someone who may mount host paths, can add a marker",
    "engine": "the engine has granted these nodes already",
    "kubelet": "the device plugin has allocated them to this container",
    "env": "the container is privileged, or the settings trust it",
}


def is_env_trusted(spec: Spec, host: Host) -> bool:
    by_namespace = spec.pod_namespace in host.settings.trusted_namespaces
    return host.settings.trust_env == "always" or by_namespace or _is_privileged(spec, host)


def may_be_needed(spec: Spec, host: Host) -> bool:
    """Without a decision, and without asking the driver, which may be what hangs."""
    is_trusted = is_env_trusted(spec, host)
    for request in filter(requests.is_essential, requests.read(spec)):
        if request.is_void():
            continue
        if request.source != "kubelet" and (is_trusted or request.source != "env"):
            return True
        if request.source == "kubelet" and not _names_only_blankets(request.vendor, spec):
            return True
    return bool(spec.promised)


def may_be_needed_by_file(path: str, host: Host) -> bool:
    return requests.may_be_in_file(path, trusts_any_env=host.settings.trust_env == "always")


def decide(spec: Spec, host: Host) -> Decision:
    privileged = _is_privileged(spec, host)
    decision = Decision(trusts_env=is_env_trusted(spec, host), privileged=privileged)
    for request in requests.read(spec):
        if request.source == "docker":
            if _asks_docker_for_none(spec):
                continue
            request.vendor = dispatch.vendor_for_docker(host)
        if request.source == "engine" and not dispatch.owns_a_node(request, host):
            continue
        if request.source == "kubelet" and not _fill_in(request, decision, spec, host):
            continue
        decision.verdicts.append((request, why := _judge(request, decision, spec, host)))
        if why.code == "trusted":
            decision.granted.append(request)
    decision.granted = [request for request in decision.granted if not request.is_void()]
    needs = any(map(requests.is_essential, decision.granted))
    decision.is_optional = not (needs or decision.refusal)
    return decision


def _asks_docker_for_none(spec: Spec) -> bool:
    """For `--gpus 0`, older releases add the hook and no variable, so the image's would count."""
    asked = bundle.dockers_file(spec, "hostconfig.json").get("DeviceRequests")
    return bool(asked) and not any(one.get("Count") or one.get("DeviceIDs") for one in asked)


def _fill_in(request: Request, decision: Decision, spec: Spec, host: Host) -> bool:
    """Whether the kubelet's record names GPUs, and no earlier source has."""
    if any(earlier.vendor == request.vendor for earlier in decision.granted):
        return False
    try:
        decision.allocated_env = kubelet.variables(spec, host)
    except Refusal as error:
        # One that may have been allocated a GPU must not start without it.
        if not (decision.trusts_env or _names_only_blankets(request.vendor, spec)):
            decision.refusal = error
    if (vendor := VENDORS[request.vendor]).variable in decision.allocated_env:
        request.ids = requests.ids_in(decision.allocated_env, vendor)
    return bool(request.ids) and not request.is_void()


def _names_only_blankets(vendor: str, spec: Spec) -> bool:
    """As images do, and no device plugin."""
    ids = requests.ids_in(spec.env, VENDORS[vendor])
    return {name.lower() for name in ids} <= {"all", "none", "void"}


def _is_privileged(spec: Spec, host: Host) -> bool:
    is_admin = spec.is_sys_admin and "user" not in spec.namespaces
    if is_admin and host.settings.trust_env != "privileged":
        return True
    return spec.is_privileged() or (host.rootless and _is_privileged_without_rules(spec))


def _is_privileged_without_rules(spec: Spec) -> bool:
    """As a rootless engine says it, which has no device cgroup to open."""
    if not spec.is_sys_admin or spec.has_masked_paths is not False:
        return False
    if spec.rules and not Allowed(spec.rules).everything:
        return False
    # A pod can have all of the above in a user namespace of its own, but not the host's nodes.
    prefixes = tuple(vendor.node_prefix for vendor in VENDORS.values())
    return "user" not in spec.namespaces or any(m.source.startswith(prefixes) for m in spec.mounts)


def _judge(request: Request, decision: Decision, spec: Spec, host: Host) -> Note:
    for earlier in decision.granted:
        # CDI specs bring the marker `void` with their nodes, to keep the toolkit's runtime away.
        is_beside = earlier.is_void() and (request.source == "engine" or earlier.source == "docker")
        if earlier.vendor == request.vendor and not is_beside:
            return Note("outranked", f"{earlier} came first")
    if request.source == "env" and not decision.trusts_env:
        code, lack = "unprivileged", "is not privileged"
        if spec.is_sys_admin:
            code, lack = "only-sys-admin", "has CAP_SYS_ADMIN but is not privileged"
        elif request.is_blanket():
            code = "images-blanket"
        remedy = f'{MARKER_REMEDY}, or set trust_env = "always" on a single-tenant host'
        broken = f" (settings not in force: {host.settings.error})" if host.settings.error else ""
        return Note(code, f"env can be forged and this container {lack}; {remedy}{broken}")
    # Images carry `all` to nodes that have no GPU.
    is_images = request.source == "env" and request.is_blanket()
    is_absent = is_images and not VENDORS[request.vendor].has_driver(host)
    if is_absent and not (
        host.may_load_modules and dispatch.awaits_its_driver(request.vendor, host)
    ):
        return Note("no-driver", f"this node has no {request.vendor} driver loaded")
    return Note("trusted", TRUSTED_BECAUSE[request.source])

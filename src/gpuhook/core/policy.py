"""Who gets which GPU: from what was asked to what is granted, with the reason for each."""

from ..host import Host
from ..model.decision import Decision
from ..model.errors import Note
from ..model.rules import Allowed
from ..model.spec import Request, Spec
from ..vendors import MARKER_REMEDY, VENDORS
from .request import is_essential

TRUSTED_BECAUSE = {
    "marker": "only a device plugin, or someone who may mount host paths, can add a marker",
    "engine": "the engine has granted these nodes already",
    "env": "the container is privileged, or the settings trust it",
}


def is_env_trusted(spec: Spec, host: Host) -> bool:
    by_namespace = spec.pod_namespace in host.settings.trusted_namespaces
    return host.settings.trust_env == "always" or by_namespace or _is_privileged(spec, host)


def decide(spec: Spec, asked: list[Request], host: Host) -> Decision:
    privileged = _is_privileged(spec, host)
    decision = Decision(trusts_env=is_env_trusted(spec, host), privileged=privileged)
    for wish in asked:
        if wish.source == "engine":
            from ..vendors import dispatch

            if not dispatch.owns_a_node(wish, host):
                continue
        decision.verdicts.append((wish, why := _judge(wish, decision, spec, host)))
        if why.code == "trusted":
            decision.granted.append(wish)
    decision.granted = [wish for wish in decision.granted if not wish.is_void()]
    decision.is_optional = not any(map(is_essential, decision.granted))
    return decision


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


def _judge(wish: Request, decision: Decision, spec: Spec, host: Host) -> Note:
    for earlier in decision.granted:
        if earlier.vendor == wish.vendor:
            return Note("outranked", f"{earlier} came first")
    if wish.source == "env" and not decision.trusts_env:
        code, lack = "unprivileged", "is not privileged"
        if spec.is_sys_admin:
            code, lack = "only-sys-admin", "has CAP_SYS_ADMIN but is not privileged"
        elif wish.is_blanket():
            code = "images-blanket"
        remedy = f'{MARKER_REMEDY}, or set trust_env = "always" on a single-tenant host'
        broken = f" (settings not in force: {host.settings.error})" if host.settings.error else ""
        return Note(code, f"env can be forged and this container {lack}; {remedy}{broken}")
    # Images carry `all` to nodes that have no GPU.
    is_images = wish.source == "env" and wish.is_blanket()
    if is_images and not host.exists(VENDORS[wish.vendor].driver_sign):
        from ..vendors import dispatch

        if not (host.may_load_modules and dispatch.awaits_its_driver(wish.vendor, host)):
            return Note("no-driver", f"this node has no {wish.vendor} driver loaded")
    return Note("trusted", TRUSTED_BECAUSE[wish.source])

"""Who gets which GPU: from what was asked to what is granted, with the reason for the rest."""

from .bundle import Bundle
from .host import Host
from .request import Request, is_void

# Present only while the vendor's kernel driver is.
DRIVER_SIGNS = {
    "nvidia": "/proc/driver/nvidia/version",
    "amd": "/sys/class/kfd",
    "intel": "/sys/class/drm",
}
TRUSTED_BECAUSE = {
    "marker": "only a device plugin, or someone who may mount host paths, can add a marker",
    "engine": "the engine has granted these nodes already",
    "env": "the container is privileged, or trust_env allows it",
}
ENV_REMEDY = (
    "ask with a marker mount (NVIDIA device plugin: DEVICE_LIST_STRATEGY=volume-mounts or "
    'PASS_DEVICE_SPECS=true), or set trust_env = "always" on a single-tenant host'
)


class Grant:
    def __init__(self, trusts_env: bool, privileged: bool) -> None:
        self.trusts_env = trusts_env
        self.privileged = privileged  # may have devices that all tenants share
        self.requests: list[Request] = []
        self.ignored: list[tuple[Request, str]] = []

    def is_optional(self) -> bool:
        """DRM nodes from the engine work without us; we only add links and a usable mode."""
        return all(wish.source == "engine" and wish.vendor != "nvidia" for wish in self.requests)


def needs_us(asked: list[Request], grant: Grant | None) -> bool:
    """Whether a container must not start if we fail, perhaps before its grant is known."""
    if grant:
        return not grant.is_optional()
    return any(w.source == "marker" or (w.source, w.vendor) == ("engine", "nvidia") for w in asked)


def decide(bundle: Bundle, asked: list[Request], host: Host) -> Grant:
    trust = host.settings.trust_env
    admin = bundle.is_sys_admin() and not bundle.has_namespace("user")
    privileged = bundle.is_privileged() or (admin and trust != "privileged")
    privileged = privileged or (host.rootless and bundle.is_privileged_without_rules())
    grant = Grant(privileged or trust == "always", privileged)
    for wish in asked:
        if wish.source == "engine" and wish.vendor != "nvidia" and not _has_own_node(wish, host):
            continue
        reason = _reason_to_ignore(wish, grant, bundle, host)
        if reason:
            grant.ignored.append((wish, reason))
        else:
            grant.requests.append(wish)
    grant.requests = [wish for wish in grant.requests if not is_void(wish.ids)]
    return grant


def reconsider(grant: Grant, bundle: Bundle, host: Host) -> None:
    """An image's blanket `all` is no request after all, if the driver did not load."""
    again = decide(bundle, grant.requests, host)
    grant.requests = again.requests
    grant.ignored += again.ignored


def _has_own_node(wish: Request, host: Host) -> bool:
    """DRM nodes of all vendors look alike."""
    from .vendors import drm

    return bool(drm.granted(wish, drm.discover(wish.vendor, host)))


def _reason_to_ignore(wish: Request, grant: Grant, bundle: Bundle, host: Host) -> str:
    for earlier in grant.requests:
        if earlier.vendor == wish.vendor:
            return f"{earlier} came first"
    if wish.source != "env":
        return ""
    if not grant.trusts_env:
        lack = "is not privileged"
        if bundle.is_sys_admin():
            lack = "has CAP_SYS_ADMIN but is not privileged"
        broken = f" (settings not in force: {host.settings.error})" if host.settings.error else ""
        return f"env can be forged and this container {lack}; {ENV_REMEDY}{broken}"
    # Images carry `all` to nodes that have no GPU.
    blanket = any(name.lower() in ("all", "none") for name in wish.ids)
    if blanket and not host.exists(DRIVER_SIGNS[wish.vendor]) and not _will_load(wish, host):
        return f"this node has no {wish.vendor} driver loaded"
    return ""


def _will_load(wish: Request, host: Host) -> bool:
    if wish.vendor != "nvidia" or not host.may_load_modules or "nvidia" in host.tried_modules:
        return False
    from .vendors.nvidia import host_setup

    return host_setup.has_unbound_gpu(host)

"""From a grant to a plan. Reads the host and changes nothing."""

from .bundle import Bundle, clean
from .errors import Refusal
from .host import Host
from .plan import Plan
from .policy import Grant

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .inject.image import Image


def build(bundle: Bundle, grant: Grant, host: Host) -> Plan:
    """A plan without nodes means that nothing is granted."""
    plan = Plan()
    for request in grant.requests:
        if request.vendor == "nvidia":
            from .vendors import nvidia

            _need_settings(host)
            nvidia.add(plan, request, bundle, grant, host)
        else:
            from .vendors import drm

            drm.add(plan, request, host)
    if plan.nodes and not grant.is_optional():
        _need_settings(host)
    return plan


def check_engine_nodes(plan: Plan, bundle: Bundle, grant: Grant, host: Host) -> None:
    if plan.nodes and not grant.is_optional() and (granted := bundle.granted_nodes("r")):
        from .vendors import identity

        ids = [name for wish in grant.requests if wish.source == "marker" for name in wish.ids]
        by_lasting_ids = bool(ids) and all(len(name) > 11 for name in ids)  # no index, no `all`
        identity.check_engine_nodes(plan, granted, by_lasting_ids, host)


def _need_settings(host: Host) -> None:
    if host.settings.error:
        raise Refusal("no GPU is granted while the settings are broken", host.settings.error)


def fit_to_image(plan: Plan, image: "Image", bundle: Bundle, host: Host) -> None:
    """The part of planning that reads the image, kept apart to run with fewer privileges."""
    if "lib/libcuda.so.1" not in plan.libraries:
        return
    places = (str(mount.get("destination")) for mount in bundle.mounts)
    mounted = [clean(p) for p in places if f"lib/{p.rpartition('/')[2]}" in plan.libraries]
    if mounted or image.names("/usr/local/cuda/compat"):
        from .vendors.nvidia import compat

        compat.choose(plan, image, bundle.env, host.settings.cuda_compat)
        compat.follow_mounts(plan, image, mounted)

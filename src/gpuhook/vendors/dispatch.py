"""Hands each question to the vendor that it concerns, and loads no other."""

from ..host import Host
from ..model.decision import Decision
from ..model.spec import Request, Spec, clean
from . import AMD, NVIDIA, VENDORS
lazy from ..model.plan import Plan
lazy from ..model.shapes import ImageReader
lazy from . import drm
lazy from .nvidia import compat, host_setup, planning, platforms


def add(plan: Plan, request: Request, spec: Spec, decision: Decision, host: Host) -> None:
    if VENDORS[request.vendor].is_drm:
        drm.add(plan, request, host)
    elif NVIDIA.platform(host):
        platforms.add(plan, request, spec, host)
    else:
        planning.add(plan, request, spec, decision, host)


def owns_a_node(request: Request, host: Host) -> bool:
    if not VENDORS[request.vendor].is_drm:
        return True
    return bool(drm.granted(request, drm.discover(request.vendor, host)))


def vendor_for_docker(host: Host) -> str:
    """Docker asks under NVIDIA's name whenever it finds a hook of that name."""
    is_amds = not NVIDIA.has_driver(host) and drm.discover(AMD.name, host)
    return AMD.name if is_amds and not host_setup.cards_on_pci(host) else NVIDIA.name


def awaits_its_driver(vendor: str, host: Host) -> bool:
    """Whether a GPU is there that loading the vendor's module would bring up."""
    if VENDORS[vendor].is_drm or vendor in host.tried_modules:  # udev loads DRM drivers
        return False
    return host_setup.has_unbound_gpu(host)


def fit_to_image(plan: Plan, image: ImageReader, spec: Spec, host: Host) -> None:
    """The part of planning that reads the image, kept apart to run with fewer privileges."""
    if "lib/libcuda.so.1" not in plan.libraries or not plan.driver_version:
        return
    places = (mount.destination for mount in spec.mounts)
    mounted = [clean(p) for p in places if f"lib/{p.rpartition('/')[2]}" in plan.libraries]
    if mounted or image.names("/usr/local/cuda/compat"):
        compat.choose(plan, image, spec.env, host.settings.cuda_compat)
        compat.follow_mounts(plan, image, mounted)

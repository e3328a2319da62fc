"""`admit`, and what it asks of the host first."""

from ..core.admit import admit
from ..host import Host
from ..model.decision import Decision
from ..model.spec import Spec
lazy from ..apply import on_host
lazy from ..core.edits import marker
lazy from ..vendors import VENDORS, dispatch


def admit_on_ready_host(spec: Spec, host: Host, *, load_modules: bool = True) -> Decision:
    decision = admit(spec, host)
    while (plan := decision.plan) and (plan.host_nodes or plan.modules):
        if not (plan.modules and load_modules):
            on_host.make_nodes(plan)
            break
        host.tried_modules |= on_host.load_modules(plan.modules)
        decision = admit(spec, host)
    return decision


def prepare_host(host: Host, *, load_modules: bool) -> None:
    """Do for the host what a start that asks for every GPU would. Such a start names any fault."""
    for name, vendor in VENDORS.items():
        is_there = host.exists(vendor.driver_path) or dispatch.awaits_its_driver(name, host)
        if is_there and not vendor.is_drm:
            admit_on_ready_host(Spec([], [marker(name, "all")]), host, load_modules=load_modules)

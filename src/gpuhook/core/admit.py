"""The one way from a spec to a decision. It reads the host, and changes nothing but caches.

Where modules must be loaded or the host's nodes made, the plan says so; the caller does that and
asks again.
"""

import posix

from ..host import Host
from ..model.decision import Decision
from ..model.errors import Refusal
from ..model.spec import Spec
from . import policy
lazy from ..model.plan import Plan
lazy from ..vendors import dispatch, identity

OLDEST_KERNEL = (5, 14)


def admit(spec: Spec, host: Host) -> Decision:
    decision = policy.decide(spec, host)
    if (decision.granted or spec.pod_namespace) and not host.settings.is_checked:
        host.read_settings(checked=True)
        decision = policy.decide(spec, host)
    if decision.granted and not decision.refusal:
        try:
            _plan(decision, spec, host)
        except Refusal as error:
            decision.refusal = error
    # The engine's rules stay, so they must not outlast a reload of the driver or of the settings.
    plan = decision.plan
    planned = plan.numbers() if plan else []
    if not (plan and plan.modules) and not set(spec.promised or ()).issubset(planned):
        cause = "the devices that this container was created with are no longer its own"
        decision.refusal = decision.refusal or Refusal(cause, "create it again", "stale-numbers")
        decision.is_optional = False
    return decision


def _plan(decision: Decision, spec: Spec, host: Host) -> None:
    check_kernel()
    if host.settings.error and not decision.is_optional:
        cause = "no GPU is granted while the settings are broken"
        raise Refusal(cause, host.settings.error, "settings")
    plan = Plan()
    for request in decision.granted:
        dispatch.add(plan, request, spec, decision, host)
    in_use = {major for major, _ in plan.nodes.values()}
    plan.majors = {driver: major for driver, major in host.majors().items() if major in in_use}
    decision.plan = plan if plan.nodes or plan.modules or plan.exports else None
    # Last, so that the host's own stale nodes are renewed even if this start is refused.
    if plan.nodes and not decision.is_optional and spec.nodes:
        identity.check_engine_nodes(plan, spec, decision, host)


def check_kernel() -> None:
    release, machine = posix.uname().release, posix.uname().machine
    if machine not in ("x86_64", "aarch64"):
        cause = f"gpuhook does not support {machine}"
        raise Refusal(cause, "use an x86-64 or arm64 host", "kernel")
    major, minor = release.replace("-", ".").replace("+", ".").split(".")[:2]
    if (int(major), int(minor)) < OLDEST_KERNEL:
        cause = f"Linux {release} is too old to give GPUs to containers"
        raise Refusal(cause, "use Linux 5.14 (RHEL 9) or newer", "kernel")

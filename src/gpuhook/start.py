"""A start that asks for GPUs: the steps that the hook and the shim share."""

import posix

from . import deadline, journal, policy
from .bundle import Bundle
from .errors import Refusal, quoted, wrong_stage
from .fastjson import Json
from .host import Host
from .installation import STAGES
from .policy import Grant
from .request import Request

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .plan import Plan

OLDEST_KERNEL = (5, 14)


def _is_inside(stage: str, state: Json) -> bool:
    return stage == "createContainer" or (not stage and state.get("pid") in (0, 1, posix.getppid()))


def run_hook(stage: str, state: Json, bundle: Bundle, asked: list[Request]) -> int:
    """Returns the hook's exit status."""
    deadline.arm()
    grant = None
    try:
        host = Host.current()
        inside = _is_inside(stage, state)
        if inside and bundle.has_namespace("user"):
            host.rootless = False  # the user namespace that we are in is the container's
        grant = policy.decide(bundle, asked, host)
        if not grant.requests:
            log_ignored(state.get("id"), bundle, grant, host)
            return 0
        from . import failure, serve  # the first too, as no import works inside the container

        check_kernel()
        if stage and stage not in STAGES:
            raise Refusal(f"unknown hook stage {quoted(stage)}", f"use one of {', '.join(STAGES)}")
        serve.serve(inside, state, bundle, grant, host)
        return 0
    except (Exception, deadline.Timeout) as error:
        from . import failure

        needed = policy.needs_us(asked, grant)
        failure.report(error, state.get("id"), bundle, "refused" if needed else "skipped")
        if grant and not needed:
            log_ignored(state.get("id"), bundle, grant, Host.known())
        return int(needed)


def without_bundle(error: Exception, stage: str, state: Json, path: str) -> int:
    """The hook's exit status where config.json is of no use."""
    from . import failure, linux, unreadable

    deadline.arm()
    inside = _is_inside(stage, state)
    pid = linux.parent("self") if inside else state.get("pid")
    try:
        asks = unreadable.text_asks(path, Host.current())
        asks = asks or (type(pid) is int and unreadable.process_asks(pid, linux.parent(pid)))
    except deadline.Timeout:
        asks = False
    if asks and inside and isinstance(error.__cause__, PermissionError):
        error = wrong_stage("a user namespace")
    failure.report(error, state.get("id"), None, "refused" if asks else "skipped")
    return int(asks)


def make_plan(bundle: Bundle, grant: Grant, host: Host) -> "Plan":
    """Plan, and make the host ready for it."""
    from . import planner

    plan = planner.build(bundle, grant, host)
    while plan.modules:
        from . import prepare

        prepare.load_modules(plan, host)
        policy.reconsider(grant, bundle, host)
        plan = planner.build(bundle, grant, host)
    if plan.host_nodes:
        from . import prepare

        prepare.make_nodes(plan)
    planner.check_engine_nodes(plan, bundle, grant, host)
    return plan


def prepare_host(host: Host, load_modules: bool) -> None:
    """Do for the host what a start that asks for every GPU would. Such a start names any fault."""
    from . import planner, prepare

    bundle = Bundle("", {})
    grant = Grant(trusts_env=True, privileged=True)
    grant.requests.append(Request("nvidia", "marker", ["all"], []))
    try:
        if load_modules:
            make_plan(bundle, grant, host)
        else:
            prepare.make_nodes(planner.build(bundle, grant, host))
    except Refusal:
        pass


def check_kernel() -> None:
    release, machine = posix.uname().release, posix.uname().machine
    if machine not in ("x86_64", "aarch64"):
        raise Refusal(f"gpuhook does not support {machine}", "use an x86-64 or arm64 host")
    major, minor = release.replace("-", ".").replace("+", ".").split(".")[:2]
    if (int(major), int(minor)) < OLDEST_KERNEL:
        raise Refusal(
            f"Linux {release} is too old to give GPUs to containers",
            "use Linux 5.14 (RHEL 9) or newer",
        )


def log_ignored(container: object, bundle: Bundle, grant: Grant, host: Host) -> None:
    for wish, reason in grant.ignored:
        fields = {"container": container, **bundle.names(), "source": wish.source}
        journal.write(host, "ignored", "warning", fields | {"request": str(wish), "reason": reason})

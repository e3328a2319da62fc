"""A start that asks for GPUs: the steps that the hook and the shim share."""

import _signal
import posix

from . import journal, policy
from .bundle import Bundle
from .errors import Refusal, explain, quoted
from .fastjson import Json
from .host import Host
from .installation import DEADLINE_SECONDS, STAGES
from .policy import Grant
from .request import Request

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .plan import Plan

OLDEST_KERNEL = (5, 14)


def run_hook(stage: str, state: Json, bundle: Bundle, asked: list[Request]) -> None:
    set_deadline()
    host = Host.current()
    pid = state.get("pid")
    inside = stage == "createContainer" or (not stage and pid in (0, 1, posix.getppid()))
    if inside and bundle.has_namespace("user"):
        host.rootless = False  # the user namespace that we are in is the container's
    grant = policy.decide(bundle, asked, host)
    if not grant.requests:
        log_ignored(state.get("id"), bundle, grant, host)
        return
    try:
        check_kernel()
        if stage and stage not in STAGES:
            raise Refusal(f"unknown hook stage {quoted(stage)}", f"use one of {', '.join(STAGES)}")
        from . import serve

        serve.serve(inside, state, bundle, grant, host)
    except (Refusal, OSError) as error:
        if not grant.is_optional():
            raise
        fields = {"container": state.get("id"), **bundle.names(), "reason": explain(error)}
        journal.write(host, "skipped", "warning", fields)


def set_deadline() -> None:
    def expire(_number: int, _frame: object) -> None:
        raise Refusal(
            f"gave up after {DEADLINE_SECONDS} seconds",
            "look for a hung GPU driver or file system in `dmesg`",
        )

    _signal.signal(_signal.SIGALRM, expire)
    _signal.alarm(DEADLINE_SECONDS)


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

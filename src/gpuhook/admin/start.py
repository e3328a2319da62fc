"""The hook's work for a container that asks: admit it, apply the decision, and record that."""

import posix

from ..base import deadline, files
from ..core import request
from ..host import Host
from ..host.journal import Journal
from ..model.decision import Decision
from ..model.errors import Refusal, quoted, wrong_stage
from ..model.spec import Spec
from ..oci.bundle import State
from .prepare import admit_on_ready_host

DEV_NULL = (1, 3)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..apply.target import Target


def _is_inside(stage: str, state: State) -> bool:
    """At createContainer, where the container's first process is our parent."""
    return stage == "createContainer" or (not stage and state.pid in (0, 1, posix.getppid()))


def borrow_stderr(state: State) -> None:
    """crun gives a hook /dev/null, but engines show what crun itself has written.

    It comes first, since it needs capabilities that we give up.
    """
    if state.is_cruns and files.device(files.stat("/proc/self/fd/2")) == DEV_NULL:
        parent = files.text("/proc/self/status").partition("\nPPid:")[2].split()[0]
        flags = posix.O_WRONLY | posix.O_APPEND | posix.O_NONBLOCK | posix.O_NOCTTY
        try:
            with files.Descriptor(posix.open(f"/proc/{parent}/fd/2", flags)) as theirs:
                posix.dup2(theirs, 2)
        except OSError:
            pass


def serve(stage: str, state: State, spec: Spec) -> int:
    """Returns the hook's exit status."""
    deadline.arm()
    borrow_stderr(state)
    inside = _is_inside(stage, state)
    host = Host.current(in_containers_user_namespace=inside and "user" in spec.namespaces)
    with Journal(host, state.id, spec) as journal:
        decision = None
        try:
            decision = admit_on_ready_host(spec, host)
            if decision.plan or decision.refusal:
                _apply(decision, stage, state, spec, host, journal)
            else:
                journal.ignored(decision)
            return 0
        except (Exception, deadline.Timeout) as error:
            if decision and decision.is_optional:
                journal.ignored(decision)
            needed = not decision.is_optional if decision else _may_need_us(spec, host)
            journal.failed(error, refused=needed)
            return int(needed)


def _may_need_us(spec: Spec, host: Host) -> bool:
    """Without a decision, and without asking the driver, which may be what hangs."""
    from ..core.policy import is_env_trusted

    wishes = filter(request.is_essential, request.read(spec))
    return bool(spec.promised) or any(
        wish.source != "env" or is_env_trusted(spec, host) for wish in wishes
    )


def _apply(
    decision: Decision, stage: str, state: State, spec: Spec, host: Host, journal: Journal
) -> None:
    from .. import apply
    from ..apply.target import Target
    from ..base import linux
    from ..oci.entry import STAGES
    from ..vendors import dispatch

    if stage and stage not in STAGES:
        raise Refusal(f"unknown hook stage {quoted(stage)}", f"use one of {', '.join(STAGES)}")
    inside = _is_inside(stage, state)
    if inside and "user" in spec.namespaces:
        raise wrong_stage("a user namespace")
    pid = linux.parent("self") if inside else state.pid
    if pid is None or pid <= 1:
        cause = f"the container's state has no usable pid ({quoted(pid)})"
        raise Refusal(cause, "pass the hook the stage at which it is registered")
    journal.open()  # from inside the container, its path would be the container's
    with Target(pid, state.id or "", spec, inside=inside, rootless=host.rootless) as target:
        if apply.apply(decision, target, lambda p, i: dispatch.fit_to_image(p, i, spec, host)):
            _record(decision, target, host, journal)
        else:
            reason = "no mount namespace holds the rootfs, as under a VM runtime"
            journal.write("skipped", "info", reason=reason, code="vm")


def _record(decision: Decision, target: "Target", host: Host, journal: Journal) -> None:
    from ..base import linux
    from ..host import records

    plan, group = decision.plan, target.cgroup
    assert plan
    source = ",".join(dict.fromkeys(wish.source for wish in decision.granted))
    gpus = [gpu.name for gpu in plan.gpus]
    record: records.Record = {
        **journal.labels,
        "outdated": "",
        "source": source,
        "gpus": gpus,
        "ids": [[gpu.vendor, gpu.lasting_id] for gpu in plan.gpus],
        "nodes": {path: list(pair) for path, pair in plan.nodes.items()},
        "majors": plan.majors,
        "pid": target.pid,
        "started": linux.started(target.pid),
        "cgroup": {"path": group.path, "own": group.own, "unit": group.unit} if group else None,
        "cgroup_id": group.identity() if group else None,
    }
    if not records.add(host.store, record):
        plan.note("record", f"cannot write to {host.store.folder}, so `status` will miss it")
    for wish, why in decision.ignored():
        plan.note(why.code, f"ignored {wish}: {why.text}")
    notes = {"notes": [n.text for n in plan.notes], "codes": [n.code for n in plan.notes]}
    journal.write("granted", "info", source=source, gpus=gpus, devices=list(plan.nodes), **notes)
    if host.settings.debug:
        from ..oci.editing import rules_for

        tree, rules = plan.driver, rules_for(plan.numbers())
        details = {"mounts": tree.mounts | tree.shared, "links": tree.links, "rules": rules}
        journal.write("plan", "debug", source=source, gpus=gpus, **details)


def without_spec(error: Exception, stage: str, state: State | None) -> int:
    """The hook's exit status where config.json is of no use. Without a state, no runtime called."""
    from ..base import linux
    from ..core import signs

    deadline.arm()
    host, asks = Host.current(), True
    if state:
        borrow_stderr(state)
        inside = _is_inside(stage, state)
        pid = linux.parent("self") if inside else state.pid
        try:
            asks = signs.in_text(state.config_path, host)
            asks = asks or bool(pid and signs.in_process(pid, linux.parent(pid)))
        except deadline.Timeout:
            asks = False
        if asks and inside and isinstance(error.__cause__, PermissionError):
            error = wrong_stage("a user namespace")
    with Journal(host, state.id if state else None, None) as journal:
        journal.failed(error, refused=asks)
    return int(asks)

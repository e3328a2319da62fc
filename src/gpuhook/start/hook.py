"""The hook's work for a container that asks: admit it, apply the decision, and record that."""

import posix

from ..base import deadline
from ..core import policy, requests
from ..host import Host
from ..host.journal import Journal, requests_of
from ..model.decision import Decision
from ..model.errors import Refusal, quoted, wrong_stage
from ..model.spec import Spec
from ..oci import stderr
from ..oci.bundle import State
from .prepare import admit_on_ready_host
lazy from .. import apply
lazy from ..apply.cgroup.group import Cgroup
lazy from ..apply.target import Target
lazy from ..base import linux
lazy from ..host import records
lazy from ..model.shapes import Labels, Record
lazy from ..oci.editing import rules_for
lazy from ..oci.entry import STAGES
lazy from ..vendors import dispatch


def _is_inside(stage: str, state: State) -> bool:
    """At createContainer, where the container's first process is our parent."""
    return stage == "createContainer" or (not stage and state.pid in (0, 1, posix.getppid()))


def serve(stage: str, state: State, spec: Spec) -> int:
    """Returns the hook's exit status."""
    deadline.arm()
    stderr.borrow(state)
    inside = _is_inside(stage, state)
    host = Host.current(in_containers_user_namespace=inside and "user" in spec.namespaces)
    with Journal(host, state.id, spec) as journal:
        decision = None
        try:
            decision = admit_on_ready_host(spec, host)
            if not spec.wants_files and "user" in spec.namespaces:  # from there we change nothing
                if decision.refusal and decision.refusal.code == "requirement":
                    raise decision.refusal
            elif decision.plan or decision.refusal:
                _apply(decision, stage, state, spec, host, journal)
            else:
                journal.ignored(decision)
            return 0
        except (Exception, deadline.Timeout) as error:
            if decision and decision.is_optional:
                journal.ignored(decision)
            needed = not decision.is_optional if decision else policy.may_be_needed(spec, host)
            journal.failed(error, decision, refused=needed)
            return int(needed)


def _apply(
    decision: Decision, stage: str, state: State, spec: Spec, host: Host, journal: Journal
) -> None:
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
            _record(decision, state, target, host, journal)
        else:
            reason = "no mount namespace holds the rootfs, as under a VM runtime"
            journal.write("skipped", "info", reason=reason, code="vm")


def record_of(decision: Decision, pid: int, group: Cgroup | None, labels: Labels) -> Record:
    plan = decision.plan
    assert plan
    return {
        "container": labels["container"],
        "pod": labels["pod"],
        "name": labels["name"],
        "source": ",".join(dict.fromkeys(request.source for request in decision.granted)),
        "gpus": [gpu.name for gpu in plan.gpus],
        "ids": [[gpu.vendor, gpu.lasting_id] for gpu in plan.gpus],
        "nodes": {path: list(pair) for path, pair in plan.nodes.items()},
        "majors": plan.majors,
        "pid": pid,
        "started": linux.started(pid),
        "cgroup": {"path": group.path, "own": group.own, "unit": group.unit} if group else None,
        "cgroup_id": group.identity() if group else None,
    }


def _record(decision: Decision, state: State, target: Target, host: Host, journal: Journal) -> None:
    plan, record = decision.plan, record_of(decision, target.pid, target.cgroup, journal.labels)
    assert plan
    if uid := target.spec.pod_uid:
        record["pod_uid"] = uid
    record["by_crun"], record["is_daemon"] = state.is_cruns, _is_daemon(decision, target.spec, host)
    source, gpus = record["source"], record["gpus"]
    if not records.add(host.store, record):
        plan.note("record", f"cannot write to {host.store.folder}, so `status` will miss it")
    for request, why in decision.ignored():
        plan.note(why.code, f"ignored {request}: {why.text}")
    notes = {"notes": [n.text for n in plan.notes], "codes": [n.code for n in plan.notes]}
    told = {"devices": list(plan.nodes), "requests": requests_of(decision)}
    journal.write("granted", "info", source=source, gpus=gpus, **told, **notes)
    if host.settings.debug:
        tree, rules = plan.driver, rules_for(plan.numbers())
        details = {"mounts": tree.mounts | tree.shared, "links": tree.links, "rules": rules}
        journal.write("plan", "debug", source=source, gpus=gpus, **details)


def _is_daemon(decision: Decision, spec: Spec, host: Host) -> bool:
    """Such as a device plugin or a monitor: it sees every GPU, and was allocated none."""
    is_trusted = decision.privileged or spec.pod_namespace in host.settings.trusted_namespaces
    return is_trusted and all(r.source == "env" and r.is_blanket() for r in decision.granted)


def without_spec(error: Exception, stage: str, state: State | None) -> int:
    """The hook's exit status where config.json is of no use. Without a state, no runtime called."""
    deadline.arm()
    host, asks = Host.current(), True
    if state:
        stderr.borrow(state)
        inside = _is_inside(stage, state)
        pid = linux.parent("self") if inside else state.pid
        try:
            asks = policy.may_be_needed_by_file(state.config_path, host)
            asks = asks or bool(pid and requests.is_in_process(pid, linux.parent(pid)))
        except deadline.Timeout:
            asks = False
        if asks and inside and isinstance(error.__cause__, PermissionError):
            error = wrong_stage("a user namespace")
    with Journal(host, state.id if state else None, None) as journal:
        journal.failed(error, refused=asks)
    return int(asks)

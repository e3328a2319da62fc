"""Carry out a grant on the container that is being created."""

import os

from . import cgroup, inject, journal, planner, records, start
from .bundle import Allowed, Bundle
from .errors import Refusal, quoted, wrong_stage
from .fastjson import Json
from .host import Host
from .inject.container import Container
from .linux import parent
from .plan import Plan
from .policy import Grant


def serve(inside: bool, state: Json, bundle: Bundle, grant: Grant, host: Host) -> None:
    """`inside`: at createContainer, where the container's first process is our parent."""
    pid = parent("self") if inside else _pid_in(state)
    labels = {"container": state.get("id"), **bundle.names()}
    if inside and bundle.has_namespace("user"):
        raise wrong_stage("a user namespace")
    container = Container(pid, bundle.get(str, "linux", "mountLabel"))
    if container.shares_our_mounts() and not inside:
        if not bundle.has_namespace("mount"):
            raise Refusal("the container has no mount namespace", "add one to linux.namespaces")
        return _leave_to_a_vm(labels, host)
    fault = None
    try:
        plan = start.make_plan(bundle, grant, host)
    except Refusal as error:
        fault = error  # it does not matter under a VM runtime, and only the image can tell that
    group = None
    if not host.rootless:  # a rootless engine has no device cgroup
        group = cgroup.of_new_container(pid, inside, bundle, str(state.get("id")))
    journal.hold(host)

    container.confine()
    if not container.open_image(bundle):
        return _leave_to_a_vm(labels, host)
    if fault:
        raise fault
    if not plan.nodes:
        return start.log_ignored(state.get("id"), bundle, grant, host)
    if inside and os.fstatvfs(container.image.root).f_flag & os.ST_RDONLY:
        raise wrong_stage("a root that is read-only already")
    cgroup.make_lasting(group, plan.numbers(), bundle.rules())
    planner.fit_to_image(plan, container.image, bundle, host)
    inject.apply(plan, container, bundle, host.rootless, grant.privileged)
    if group:
        allowed = Allowed(bundle.rules())
        if group.must_outlive_reload or not all(pair in allowed for pair in plan.numbers()):
            cgroup.allow(group, plan.numbers())
    fields = labels | {
        "source": ",".join(dict.fromkeys(wish.source for wish in grant.requests)),
        "gpus": [gpu.name for gpu in plan.gpus],
    }
    in_use = {major for major, _ in plan.numbers()}
    majors = {driver: major for driver, major in host.majors.items() if major in in_use}
    granted = fields | {"nodes": plan.nodes, "majors": majors}
    granted["ids"] = [(gpu.vendor, gpu.lasting_id) for gpu in plan.gpus]
    if not records.add(host.store, pid, granted, group):
        plan.notes.append(f"cannot write to {host.store.folder}: `status` will miss this container")
    _log(fields, plan, grant, host)


def _leave_to_a_vm(labels: Json, host: Host) -> None:
    reason = "no mount namespace holds the rootfs, as under a VM runtime"
    journal.write(host, "skipped", "info", labels | {"reason": reason})


def _pid_in(state: Json) -> int:
    pid = state.get("pid")
    if not isinstance(pid, int) or pid <= 1:
        raise Refusal(
            f"the container's state has no usable pid ({quoted(pid)})",
            "pass the hook the stage at which it is registered",
        )
    return pid


def _log(fields: Json, plan: Plan, grant: Grant, host: Host) -> None:
    notes = plan.notes + [f"ignored {wish}: {reason}" for wish, reason in grant.ignored]
    journal.write(host, "granted", "info", fields | {"devices": list(plan.nodes), "notes": notes})
    if host.settings.debug:
        tree = plan.driver
        details = {"mounts": tree.mounts | tree.shared, "links": tree.links}
        journal.logger(host).debug("plan", **fields, **details, rules=plan.rules())

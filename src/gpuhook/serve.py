"""Carry out a grant on the container that is being created."""

import os

from . import cgroup, inject, journal, planner, records, start
from .bundle import Allowed, Bundle
from .errors import Refusal, quoted, wrong_stage
from .fastjson import Json
from .host import Host
from .inject.container import of_new
from .linux import parent, privileges
from .plan import Plan
from .policy import Grant


def serve(inside: bool, state: Json, bundle: Bundle, grant: Grant, host: Host) -> None:
    """`inside`: at createContainer, where the container's first process is our parent."""
    pid = parent("self") if inside else _pid_in(state)
    labels = {"container": state.get("id"), **bundle.names()}
    if inside and bundle.has_namespace("user"):
        raise wrong_stage("a user namespace")
    container = of_new(pid, inside, bundle)
    if container is None:
        reason = "no mount namespace holds the rootfs, as under a VM runtime"
        journal.write(host, "skipped", "info", labels | {"reason": reason})
        return
    plan = start.make_plan(bundle, grant, host)
    if not plan.nodes:
        start.log_ignored(state.get("id"), bundle, grant, host)
        return
    if inside and os.fstatvfs(container.image.root).f_flag & os.ST_RDONLY:
        raise wrong_stage("a root that is read-only already")

    group = None
    if not host.rootless:  # a rootless engine has no device cgroup
        group = cgroup.of_new_container(pid, inside, bundle, str(state.get("id")))
        cgroup.make_lasting(group, plan.numbers(), bundle.rules())
    privileges.confine(as_other_user=container.owner is not None)

    planner.fit_to_image(plan, container.image, bundle, host)
    inject.apply(plan, container, bundle, host.rootless, grant.privileged)
    if group:
        allowed = Allowed(bundle.rules())
        if group.must_outlive_reload or not all(pair in allowed for pair in plan.numbers()):
            cgroup.allow(group, plan.numbers(), container)
    fields = labels | {
        "source": ",".join(dict.fromkeys(wish.source for wish in grant.requests)),
        "gpus": [gpu.name for gpu in plan.gpus],
    }
    in_use = {major for major, _ in plan.numbers()}
    majors = {driver: major for driver, major in host.majors.items() if major in in_use}
    granted = fields | {"nodes": plan.nodes, "majors": majors}
    if not records.add(host.store, pid, granted, group, container):
        plan.notes.append(f"cannot write to {host.store.folder}: `status` will miss this container")
    _log(fields, plan, grant, host)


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

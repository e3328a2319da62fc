"""The applier: carries a decision out on a container. It knows nothing of vendors."""

import os
lazy from collections.abc import Callable

from ..base import linux
from ..model.decision import Decision
from ..model.errors import Refusal, wrong_stage
from ..model.plan import Plan
from ..model.rules import Allowed
from . import cgroup, committed, driver, nodes, trees
from .image import FOLDER, Image
from .target import Target

NO_LINKS = linux.RESOLVE_NO_SYMLINKS


def apply(decision: Decision, target: Target, fit: Callable[[Plan, Image], None]) -> bool:
    """False under a VM runtime, where there is nothing for us to do.

    `fit` is the part of planning that reads the image. This process can do little afterwards.
    """
    # The image is hostile, so our capabilities go before it is first touched.
    target.confine()
    # Only the image tells a sandbox from another container. Its GPUs are not ours to give.
    if not target.open_image():
        if decision.refusal and target.spec.driver_files:
            raise decision.refusal
        if not (decision.plan and target.spec.driver_files):
            return False
        # Our CDI spec brings the rest. So it is under gVisor, and when CRIU restores a container.
        _use_mounted_files(decision.plan, target)
        driver.add_without_mounts(decision.plan, target.hosts_image())
        return True
    if decision.refusal:
        raise decision.refusal
    plan, spec, group = decision.plan, target.spec, target.cgroup
    assert plan
    if target.inside and plan.exports and os.fstatvfs(target.image.root).f_flag & os.ST_RDONLY:
        raise wrong_stage("a root that is read-only already")
    # systemd can apply its own idea of the rules at any time, so it hears of ours before the
    # kernel does. It answers while we work on the image.
    numbers, rules = plan.numbers(), spec.rules + spec.our_rules
    lasting = cgroup.Lasting(group, numbers, rules)
    # From inside we are in that cgroup, which may deny all while systemd rewrites it. And a
    # container that starts even if we fail must not have half of its grant.
    if target.inside or decision.is_optional:
        lasting.wait()
    try:
        if plan.exports:
            committed.mend(target)
        fit(plan, target.image)
        _inject(plan, target, [], lenient=decision.privileged)
    except BaseException:
        lasting.abandon()
        raise
    lasting.wait()
    # The rules come last: a start that fails on the way has been allowed nothing.
    allowed = Allowed(rules)
    if group and (lasting.was_pinned or not all(pair in allowed for pair in numbers)):
        cgroup.allow(group, numbers)
    return True


def change(plan: Plan, gone: list[str], target: Target, fit: Callable[[Plan, Image], None]) -> None:
    """Bring a running container's nodes and files in line with `plan`. Its rules stay."""
    target.is_running = True
    target.confine()
    if not target.open_image():
        raise Refusal("it runs in a sandbox or a VM", "start it again with the GPUs that it needs")
    if not driver.present_at(target.image):
        fit(plan, target.image)
    _inject(plan, target, gone, lenient=False)


def _use_mounted_files(plan: Plan, target: Target) -> None:
    """A link takes the place of each mount that our CDI spec has made already."""
    for path, source in list(plan.driver.mounts.items()):
        if place := target.spec.driver_files.get(source):
            plan.driver.links[path] = place
            del plan.driver.mounts[path]


def _inject(plan: Plan, target: Target, gone: list[str], *, lenient: bool) -> None:
    _use_mounted_files(plan, target)
    # The host's files are taken while we still see the host's mounts.
    binds = nodes.host_nodes(plan, target) if target.rootless else {}
    sources = trees.open_sources(plan.driver, target)
    # Mounts over /proc stop a nested sandbox from mounting its own, so an unmasked one stays so.
    views = plan.procfs if target.spec.has_masked_paths else {}
    view_sources = {path: trees.open_sources(tree, target) for path, tree in views.items()}
    try:
        target.enter()
        if gone:
            nodes.remove(gone, target.image)
        nodes.add(plan, target, binds, lenient=lenient)
        if not (home := driver.present_at(target.image)) and plan.exports:
            driver.add(plan, target, sources)
        elif home and target.is_running:
            driver.renew_texts(plan, home, target)
        for path, tree in views.items() if target.is_running or not home else ():
            if folder := _folder_of_proc(path, target):
                trees.mount(tree, view_sources[path], folder, target)
    finally:
        target.leave()


def _folder_of_proc(path: str, target: Target) -> int | None:
    above, name = os.path.split(path[1:])
    try:
        folder = target.own(linux.openat2(target.image.root, above, FOLDER, NO_LINKS))
        if target.is_running:
            linux.umount(name, folder)  # the view that it has had so far
        return target.own(linux.openat2(folder, name, FOLDER, NO_LINKS))
    except OSError:  # no /proc, or this part of it is masked already
        return None

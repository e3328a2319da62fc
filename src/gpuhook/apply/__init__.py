"""The applier: carries a decision out on a container. It knows nothing of vendors."""

import os
lazy from collections.abc import Callable

from ..base import linux
from ..model.decision import Decision
from ..model.errors import wrong_stage
from ..model.plan import Plan
from ..model.rules import Allowed
from . import cgroup, driver, nodes, trees
from .image import FOLDER, Image
from .target import Target


def apply(decision: Decision, target: Target, fit: Callable[[Plan, Image], None]) -> bool:
    """False under a VM runtime, where there is nothing for us to do.

    `fit` is the part of planning that reads the image. This process can do little afterwards.
    """
    # The image is hostile, so our capabilities go before it is first touched.
    target.confine()
    # Only the image tells a VM's container from another, and no refusal concerns that.
    if not target.open_image():
        return False
    if decision.refusal:
        raise decision.refusal
    plan, spec, group = decision.plan, target.spec, target.cgroup
    assert plan
    if (
        target.inside
        and plan.driver.mounts
        and os.fstatvfs(target.image.root).f_flag & os.ST_RDONLY
    ):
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
        fit(plan, target.image)
        _inject(plan, target, lenient=decision.privileged)
    except BaseException:
        lasting.abandon()
        raise
    lasting.wait()
    # The rules come last: a start that fails on the way has been allowed nothing.
    allowed = Allowed(rules)
    if group and (lasting.was_pinned or not all(pair in allowed for pair in numbers)):
        cgroup.allow(group, numbers)
    return True


def _inject(plan: Plan, target: Target, *, lenient: bool) -> None:
    # The host's files are taken while we still see the host's mounts.
    binds = nodes.host_nodes(plan, target) if target.rootless else {}
    sources = trees.open_sources(plan.driver, target)
    # Mounts over /proc stop a nested sandbox from mounting its own, so an unmasked one stays so.
    views = plan.procfs if target.spec.has_masked_paths else {}
    view_sources = {path: trees.open_sources(tree, target) for path, tree in views.items()}
    try:
        target.enter()
        nodes.add(plan, target, binds, lenient=lenient)
        if not driver.present_at(target.image):  # else we are registered twice
            if plan.driver.mounts:
                driver.add(plan, target, sources)
            for path, tree in views.items():
                if tmpfs := _cover(path, target):
                    trees.fill(tmpfs, tree, view_sources[path])
    finally:
        target.leave()


def _cover(path: str, target: Target) -> int | None:
    try:
        folder = linux.openat2(target.image.root, path[1:], FOLDER, linux.RESOLVE_NO_SYMLINKS)
    except OSError:  # no /proc, or this part of it is masked already
        return None
    linux.move_mount(tmpfs := target.new_tmpfs(), target.own(folder))
    return tmpfs

"""Change the host as a plan asks: load kernel modules, and make the host's own nodes."""

import os
from stat import S_IFCHR

from ..base import files
from ..base.linux import child
from ..model.errors import Refusal
from ..model.plan import HostNode, Plan

MODPROBE_SECONDS = 15


def load_modules(modules: dict[str, list[str]]) -> dict[str, str]:
    """Returns why each failed, or nothing for it."""
    faults = dict.fromkeys(modules, "")
    for name, roots in modules.items():
        for root in roots:
            try:
                result = child.run(["modprobe", "-d", root or "/", name], MODPROBE_SECONDS)
            except Refusal as error:
                faults[name] = error.cause
                break
            faults[name] = "" if result.ok else f"modprobe failed ({result.failure})"
            if result.ok:
                break
    return faults


def make_nodes(plan: Plan) -> None:
    """No container of ours depends on them, so a failure is only noted."""
    mask = os.umask(0)
    faults = []
    for path, node in plan.host_nodes.items():
        try:
            _make(path, node)
        except OSError as error:
            faults.append(f"cannot make the host's {path}: {error.strerror}")
    os.umask(mask)
    if faults:
        plan.note("host-nodes", faults[0])


def _make(path: str, node: HostNode) -> None:
    os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
    try:
        os.mknod(path, S_IFCHR | node.mode, os.makedev(*node.numbers))
    except FileExistsError:
        if files.device(os.lstat(path)) == node.numbers:  # another start was quicker
            return
        files.remove(path)
        return _make(path, node)
    os.chown(path, *node.owner, follow_symlinks=False)

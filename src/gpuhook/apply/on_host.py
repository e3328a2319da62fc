"""Change the host as a plan asks: load kernel modules, and make the host's own nodes."""

import os
from stat import S_IFCHR

from ..base import files
from ..base.linux import child
from ..base.programs import which
from ..model.errors import Refusal
from ..model.plan import HostNode, Plan

MODPROBE_SECONDS = 15


def load_modules(modules: dict[str, list[str]]) -> dict[str, str]:
    """Returns why each failed, or nothing for it."""
    return {name: _load(name, roots) for name, roots in modules.items()}


def _load(name: str, roots: list[str]) -> str:
    """Each root's words count: the one that has the module is seldom the last."""
    failures = []
    for root in roots:
        try:
            result = child.run(["modprobe", "-d", root or "/", name], MODPROBE_SECONDS)
        except Refusal as error:
            return error.cause
        if result.ok:
            return ""
        failures.append(result.failure)
    return f"modprobe failed ({', then '.join(failures)})" if failures else ""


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
    # A new node has its folder's label. Only in /dev does the policy know a better one.
    in_dev = [path for path in plan.host_nodes if path.startswith("/dev/")]
    if in_dev and os.path.exists("/sys/fs/selinux/enforce") and which("restorecon"):
        result = child.run(["restorecon", "-i", *in_dev], MODPROBE_SECONDS)
        faults += [] if result.ok else [f"cannot label the host's nodes: {result.failure}"]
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

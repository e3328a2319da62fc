"""NRI fails open: while we are away, containers start without their GPUs. These are ended."""

import os
import signal

from ..admin.logs import Log
from ..apply.image import FOLDER, Image
from ..base import files, linux
from ..base.linux import privileges
from ..core import policy, request
from ..host import Host, records
from ..model.rules import Allowed
from ..model.spec import Request, Spec
from ..vendors import served

REASON = "it was allocated a GPU, and started without it while gpuhook was not connected"
REMEDY = "its pod's restartPolicy decides whether it starts again"


def end_if_allocated(spec: Spec, container: str, pid: int, host: Host, log: Log) -> None:
    """For a running container that names no hook of ours. The kubelet then restarts it."""
    spec.is_sys_admin = privileges.is_sys_admin(pid)
    granted = policy.decide(spec, request.read(spec), host).granted
    wishes = [wish for wish in granted if _is_allocation(wish, spec)]
    if not wishes or records.of(pid, host.store):  # the shim, or hooks.d, has served it
        return
    try:
        with files.Owner() as opened:
            # With this descriptor in hand, a later process of that number cannot be hit.
            process = opened.own(linux.pidfd_open(pid))
            if container not in files.text(f"/proc/{pid}/cgroup"):
                return
            root, fds = (
                opened.own(os.open(f"/proc/{p}", FOLDER)) for p in (f"{pid}/root", "self/fd")
            )
            image = Image(root, fds, opened)
            image.own_mounts["/dev"] = opened.own(image.open("/dev", cross_mounts=True))
            if not all(served.has_gpus(wish.vendor, image, host) for wish in wishes):
                linux.pidfd_send_signal(process, signal.SIGKILL)
                about = log.bind(container=container, pod=spec.pod, name=spec.name)
                about = about.bind(pod_uid=spec.pod_uid)
                about.warning("ended", reason=f"{REASON}; {REMEDY}", code="unserved")
    except ProcessLookupError, FileNotFoundError:
        pass


def _is_allocation(wish: Request, spec: Spec) -> bool:
    """An image's own `all` is none. Nor are the nodes of a container that has all the host's."""
    if wish.source == "engine":
        return request.is_essential(wish) and not Allowed(spec.rules).everything
    return wish.source == "marker" or not wish.is_blanket()

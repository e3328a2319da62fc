"""NRI fails open: while we are away, containers start without their GPUs. These are ended."""

import os
import signal

from ..apply.image import FOLDER, Image
from ..base import files, linux
from ..core import policy, requests
from ..host import Host, records
from ..host.logs import Log
from ..model.rules import Allowed
from ..model.spec import Request, Spec
from ..vendors import served

REASON = "it was allocated a GPU, and started without it while gpuhook was not connected"
REMEDY = "its pod's restartPolicy decides whether it starts again"


def end_if_allocated(spec: Spec, container: str, pid: int, host: Host, log: Log) -> None:
    """For a running container that names no hook of ours. The kubelet then restarts it."""
    spec.is_sys_admin = linux.is_sys_admin(pid)
    granted = policy.decide(spec, host).granted
    asked = [request for request in granted if _is_allocation(request, spec)]
    if not asked or records.of(pid, host.store):  # the shim, or hooks.d, has served it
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
            if not all(served.has_gpus(request.vendor, image, host) for request in asked):
                linux.pidfd_send_signal(process, signal.SIGKILL)
                about = log.bind(container=container, pod=spec.pod, name=spec.name)
                about = about.bind(pod_uid=spec.pod_uid)
                about.warning("ended", reason=f"{REASON}; {REMEDY}", code="unserved")
    except ProcessLookupError, FileNotFoundError:
        pass


def _is_allocation(request: Request, spec: Spec) -> bool:
    """An image's own `all` is none. Nor are the nodes of a container that has all the host's."""
    if request.source == "engine":
        return requests.is_essential(request) and not Allowed(spec.rules).everything
    return request.source == "marker" or not request.is_blanket()

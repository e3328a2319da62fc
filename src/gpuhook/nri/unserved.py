"""NRI fails open: while we are away, containers start without their GPUs. These are ended."""

import os
import signal

from ..admin.logs import Log
from ..base import files, linux
from ..base.linux import privileges
from ..core import policy, request
from ..host import Host, records
from ..model.spec import Spec
from ..vendors import VENDORS

REASON = "it was allocated a GPU, and started without it while gpuhook was not connected"
REMEDY = "its pod's restartPolicy decides whether it starts again"


def end_if_allocated(spec: Spec, container: str, pid: int, host: Host, log: Log) -> None:
    """For a running container that names no hook of ours. The kubelet then restarts it."""
    # A privileged container has every node of the host, and has not been allocated them.
    spec.is_sys_admin = privileges.is_sys_admin(pid)
    granted = policy.decide(spec, request.read(spec), host).granted
    # An image's own `all` is no allocation.
    named = [wish for wish in granted if wish.source != "env" or not wish.is_blanket()]
    wishes = list(filter(request.is_essential, named))
    about = log.bind(container=container, pod=spec.pod, name=spec.name)
    if not wishes or records.of(pid, host.store):  # the shim, or hooks.d, has served it
        return
    try:
        # With this descriptor in hand, a later process of that number cannot be hit.
        with files.Descriptor(linux.pidfd_open(pid)) as process:
            if container not in files.text(f"/proc/{pid}/cgroup"):
                return
            mounts = files.read(f"/proc/{pid}/mountinfo").decode(errors="replace")
            has_drm = os.path.lexists(f"/proc/{pid}/root/dev/dri")
            signs = (VENDORS[wish.vendor].is_served(mounts, has_drm=has_drm) for wish in wishes)
            if not all(signs):
                linux.pidfd_send_signal(process, signal.SIGKILL)
                about.warning("ended", reason=f"{REASON}; {REMEDY}", code="unserved")
    except (ProcessLookupError, FileNotFoundError):
        pass

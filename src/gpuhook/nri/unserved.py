"""A container that asks, and that no hook of ours has served. It is ended only on proof."""

import signal

from ..apply.cgroup import probe
from ..apply.cgroup.group import Cgroup, folder_of
from ..base import files, linux
from ..core.admit import admit
from ..host import Host, records
from ..host.logs import Log
from ..model.spec import Spec
from ..vendors import inventory

ENDED = (
    "it was allocated a GPU and started while gpuhook was away, and the kernel denies it {}:{}; "
    "its pod's restartPolicy decides whether it starts again"
)
UNSERVED = "it was allocated a GPU and started without gpuhook; restart it if that does not work"


def judge(spec: Spec, container: str, pid: int, host: Host, log: Log) -> None:
    spec.is_sys_admin = linux.is_sys_admin(pid) or None  # it may have dropped that since
    # With a driver, from whichever tool, it may have its GPU open even if new opens are denied.
    if records.of(pid, host.store) or inventory.driver_mounts(pid):
        return
    decision = admit(spec, host)
    if all(r.source == "env" and r.is_blanket() for r in decision.granted):
        return  # an image's own `all` is no allocation
    log = log.bind(container=container, pod=spec.pod, name=spec.name, pod_uid=spec.pod_uid)
    # Under NVIDIA's toolkit a pod can do without its GPU, by setting the variable to `void`.
    has_declined = {r.source for r in decision.granted} == {"kubelet"} and not any(
        request.source == "env" for request, _ in decision.verdicts
    )
    plan = None if decision.refusal or has_declined else decision.plan
    own = inventory.gpu_numbers(plan) if plan else []
    try:
        # With this descriptor in hand, a later process of that number cannot be hit.
        with files.Descriptor(linux.pidfd_open(pid)) as process:
            if container not in (folder := folder_of(pid) or ""):
                return
            if own and (denied := probe.denied([(Cgroup(folder, 0, ""), own)])[0]):
                linux.pidfd_send_signal(process, signal.SIGKILL)
                log.warning("ended", reason=ENDED.format(*denied[0]), code="unserved")
            elif not decision.is_optional and (own or decision.refusal or has_declined):
                log.warning("unserved", reason=UNSERVED, code="unserved")
    except ProcessLookupError:
        pass

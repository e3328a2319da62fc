"""Which running containers would lose their GPU without NVIDIA's toolkit. It changes nothing."""

import os

from ..apply import cgroup
from ..apply.cgroup.group import Cgroup, folder_of
from ..core.admit import admit
from ..host import Host, kubelet
from ..model.errors import Refusal
from ..model.plan import Plan
from ..model.spec import Spec
from ..oci import bundle, running
from ..setup import links
from ..vendors import MARKER_REMEDY, NVIDIA, inventory
from .reports import Audit, Loss

USUAL_HOOK = "/usr/bin/nvidia-ctk"
ENV_REMEDY = f"{MARKER_REMEDY}; for a monitor, list its namespace in trusted_namespaces"
HOOK_REMEDY = "list that path in the chart's cdiHookPaths, or install gpuhook-toolkit-names"


def report(host: Host) -> Audit:
    found = Audit(ok=True, served_by_others=0, under_its_runtime=0, losses=[])
    items = [item for item in inventory.take(host, patient=False) if item.numbers]
    for container in running.containers():
        if all("/gpuhook" in p for p in inventory.driver_mounts(container.pid)):
            continue  # it has no driver, or has it from us alone
        try:
            config = bundle.read_config(path := f"{container.bundle}/config.json")
            spec = bundle.to_spec(config, path)
        except Refusal:  # it has ended meanwhile
            continue
        if spec.pod and spec.name in (None, "POD"):
            continue  # a pod's sandbox
        by_wrapper = links.is_gpu_wrapper(container.runtime or "runc")
        found.served_by_others += 1
        found.under_its_runtime += by_wrapper
        hooks = [words[0] for words in bundle.hooks_at(config, "createContainer")]
        if why := _why(spec, hooks, _usable(container.pid, items), host, by_wrapper=by_wrapper):
            found.losses.append(Loss(container.id, spec.pod, spec.name, *why))
    found.ok = not found.losses
    return found


def _is_ours(program: str) -> bool:
    return os.path.basename(os.path.realpath(program)) == "gpuhook-cdi-hook"


def _usable(pid: int, items: list[inventory.Item]) -> list[inventory.Item]:
    """By the kernel's word."""
    numbers = sorted({pair for item in items for pair in item.numbers})
    denied = cgroup.denied([(Cgroup(folder_of(pid) or "", 0, ""), numbers)])[0]
    return [item for item in items if set(denied).isdisjoint(item.numbers)]


def _why(
    spec: Spec, hooks: list[str], today: list[inventory.Item], host: Host, *, by_wrapper: bool
) -> tuple[str, str] | None:
    """The reason and the remedy, judged by what the engine will hand us without the toolkit."""
    theirs = [path for path in hooks if os.path.basename(path) in ("nvidia-cdi-hook", "nvidia-ctk")]
    by_dra = any("/plugins/" in path for path in theirs)  # its driver brings a hook of its own
    try:
        answers = b"".join(kubelet.answers(spec, host))
    except Refusal as error:
        return error.cause, error.remedy
    by_plugin = b"nvidia.com/gpu=" in answers
    by_cdi = by_plugin or not (by_wrapper or by_dra)
    # Without the toolkit, the device plugin writes its spec anew, and names the usual path.
    needed = [USUAL_HOOK] * (by_plugin and not any(map(_is_ours, theirs))) or theirs
    if by_cdi and (gone := [path for path in needed if not _is_ours(path)]):
        return f"its CDI spec will need {gone[0]}, which is not gpuhook's", HOOK_REMEDY
    if by_wrapper and theirs and not (by_dra or by_cdi):
        # The wrapper has added nodes and the driver, and made the variable `void`.
        spec.mounts = [mount for mount in spec.mounts if "/libcuda.so" not in mount.destination]
        spec.nodes = [node for node in spec.nodes if node[0].encode() in answers]
        if spec.env.get(NVIDIA.variable) == "void":
            spec.env[NVIDIA.variable] = ",".join(item.marker for item in today) or "none"
    spec.pod_namespace = spec.pod_namespace or (spec.pod or "").rpartition("/")[0]
    decision = admit(spec, host)
    if decision.refusal:
        return f"gpuhook would refuse it: {decision.refusal.cause}", decision.refusal.remedy
    kept = set((decision.plan or Plan()).numbers())
    if not kept and (decision.ignored() or today) and not (theirs and spec.is_privileged()):
        return f"it has the driver only by {NVIDIA.variable}, and is not privileged", ENV_REMEDY
    lost = [item.gpu.name for item in today if not kept.issuperset(item.numbers)]
    if lost and not spec.is_privileged():
        return f"it has {', '.join(lost)} beyond what it was allocated", "ask for more GPUs"
    return None

"""Give GPUs to a running container, or take them back."""

import copy
from functools import partial

from .. import apply
from ..apply import cgroup
from ..apply.cgroup.group import Cgroup, of_container
from ..apply.target import Target
from ..base import deadline
from ..base.linux import forked
from ..core.edits import all_markers, marker
from ..host import Host, records
from ..host.journal import Journal
from ..model.decision import Decision
from ..model.errors import Refusal, quoted
from ..model.plan import Gpu, Plan
from ..model.rules import Numbers
from ..model.spec import Spec
from ..oci import bundle, running
from ..start.hook import record_of
from ..start.prepare import admit_on_ready_host
from ..vendors import NVIDIA, VENDORS, dispatch, inventory
from . import holders
from .repair import NO_DEVICE

type Ids = list[tuple[str, str]]  # each with its vendor


def change(word: str, names: tuple[str, ...], host: Host, *, detach: bool) -> list[str]:
    """Returns the GPUs that the container has afterwards. To detach no names is to detach all."""
    if not (found := running.named(word)):
        raise Refusal(f"no running container is named {quoted(word)}", "give its name or its id")
    container, spec = found[0], bundle.load(f"{found[0].bundle}/config.json")
    if spec.pod or spec.termination_logs():
        cause = "it is part of a Kubernetes pod, whose GPUs are the kubelet's to allocate"
        raise Refusal(cause, "change the pod's resources")
    deadline.arm()
    with (
        host.store.locked(records.LOCK, 2 * deadline.SECONDS),
        Journal(host, container.id, spec) as journal,
    ):
        before = records.of(container.pid, host.store)
        held = [(vendor, name) for vendor, name in before.get("ids", [])] if before else []
        decision = _decide(
            _wanted(held, _with_vendors(names, host), spec, host, detach=detach), spec, host
        )
        group = of_container(container.pid, container.id, spec, is_running=True)
        record = record_of(decision, container.pid, group, journal.labels)
        had, plan = before["nodes"] if before else {}, decision.plan or Plan()
        gone = {p: n for p, n in had.items() if n not in record["nodes"].values()}
        earlier = before.get("detached", {}) if before else {}
        record["source"] = "attach"
        record["detached"] = {p: n for p, n in earlier.items() if n not in record["nodes"].values()}
        record["detached"] |= gone
        barred = [(major, minor) for major, minor in record["detached"].values()]
        show = partial(_show, plan, list(gone), container, spec, host)
        if detach:
            # Any node but those of the GPUs that stay may lead to one that goes.
            doubtful = {(a, b) for a, b in had.values()} - set(inventory.gpu_numbers(plan))
            _take_back(group, plan.numbers(), barred, sorted(doubtful))
        else:
            show()
            _grant(group, plan.numbers(), barred)
        records.add(host.store, record)
        told = {"gpus": record["gpus"], "devices": list(plan.nodes), "notes": [], "codes": []}
        journal.write("detached" if detach else "granted", "info", source="attach", **told)
        if detach:
            show()
        return record["gpus"]


def _with_vendors(names: tuple[str, ...], host: Host) -> Ids:
    """A bare id is of the first vendor that has a GPU here."""
    present = [item.gpu.vendor for item in inventory.take(host, patient=False)] or [NVIDIA.name]
    split = (one.partition(":") for name in names for one in name.split(","))
    return [
        (top, rest) if top in VENDORS else (present[0], top + colon + rest)
        for top, colon, rest in split
    ]


def _wanted(held: Ids, named: Ids, spec: Spec, host: Host, *, detach: bool) -> Ids:
    def gpus(ids: Ids) -> list[Gpu]:
        return (_decide(ids, spec, host).plan or Plan()).gpus

    if not detach:
        return held + [(gpu.vendor, gpu.lasting_id) for gpu in gpus(named)]
    if not named or all(name == "all" for _, name in named):
        going = staying = []
    else:
        going, staying = gpus(named), gpus(held)
    if not held or {gpu.name for gpu in going} - {gpu.name for gpu in staying}:
        raise Refusal("the container has no such GPU from gpuhook", "see `gpuhook status`")
    wholes = {gpu.lasting_id for gpu in going}  # their MIG devices go with them
    left = (g for g in staying if g.name not in {x.name for x in going} and g.address not in wholes)
    return [(gpu.vendor, gpu.lasting_id) for gpu in left]


def _decide(ids: Ids, spec: Spec, host: Host) -> Decision:
    """As for a start of the same container with these markers, and with no other request."""
    theirs, asked = all_markers(spec), copy.copy(spec)
    if not ids and host.exists(NVIDIA.driver_path):
        ids = [(NVIDIA.name, "none")]  # for a view of /proc that shows no GPU
    asked.mounts = [m for m in spec.mounts if m not in theirs or "/imex/" in m.destination]
    asked.mounts += [marker(vendor, name) for vendor, name in ids]
    asked.env = spec.env | {vendor.variable: "void" for vendor in VENDORS.values()}
    asked.nodes, asked.dockers_hooks = [], []
    decision = admit_on_ready_host(asked, host)
    if decision.refusal:
        raise decision.refusal
    decision.plan = decision.plan or Plan()
    if not decision.plan.gpus:
        decision.plan.nodes = {}
    return decision


def _show(plan: Plan, gone: list[str], container: running.Running, spec: Spec, host: Host) -> None:
    """In a child, which gives up its capabilities."""

    def work() -> None:
        deadline.arm()
        with Target(container.pid, container.id, spec, inside=False, rootless=False) as target:
            apply.change(plan, gone, target, lambda p, i: dispatch.fit_to_image(p, i, spec, host))

    forked.call("change the container's nodes and files", work)


def _grant(group: Cgroup | None, numbers: Numbers, barred: Numbers) -> None:
    if not group or NO_DEVICE not in cgroup.denied([(group, [NO_DEVICE])])[0]:
        return  # it may open every device
    cgroup.regrant(group, numbers, barred)
    if set(cgroup.denied([(group, numbers + barred)])[0]) != set(barred):
        raise Refusal("the kernel has not taken the change", "restart the container")


def _take_back(group: Cgroup | None, numbers: Numbers, barred: Numbers, doubtful: Numbers) -> None:
    if not (group and group.own and cgroup.denied([(group, [NO_DEVICE])])[0]):
        raise Refusal("the container may open every device of the host", "stop it instead")
    with holders.frozen(group):
        if busy := holders.of(group, doubtful):
            raise Refusal(f"the GPU may still be in use by {', '.join(busy)}", "end that first")
        _grant(group, numbers, barred)

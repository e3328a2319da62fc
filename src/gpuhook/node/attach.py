"""Give GPUs to a running container, or take them back."""

import copy
from collections.abc import Callable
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
from ..model.rules import Numbers, Pair
from ..model.spec import Spec
from ..oci import bundle, running
from ..start.hook import record_of
from ..start.prepare import admit_on_ready_host
from ..vendors import NVIDIA, VENDORS, dispatch, identity, inventory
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
    with host.store.locked(records.LOCK, 2 * deadline.SECONDS):
        return _change(container, spec, names, host, detach=detach)


def _change(
    container: running.Running, spec: Spec, names: tuple[str, ...], host: Host, *, detach: bool
) -> list[str]:
    before = records.of(container.pid, host.store)
    held = [(vendor, name) for vendor, name in before.get("ids", [])] if before else []
    had = {path: (a, b) for path, (a, b) in before["nodes"].items()} if before else {}
    recorded = set(had.values())
    named = _with_vendors(names, host)
    coming = [] if detach else _ids(_plan(named, spec, host).gpus)
    host.settings.reserved_gpus = ()  # that bars no GPU that it has already
    if detach:
        is_everything = set(names) <= {"all"}
        named = [(vendor, "all") for vendor in VENDORS] if is_everything else named
        held, going = _without(held, named, spec, host)
        # The engine's own nodes are not ours to take, unless they lead to a GPU that goes.
        engines = dict(spec.granted_nodes("r"))
        had = {p: n for p, n in had.items() if p not in engines or is_everything}
        had |= {path: pair for path, pair in engines.items() if pair in going}
    decision = _decide(held + coming, spec, host)
    group = of_container(container.pid, container.id, spec, is_running=True)
    numbers = (plan := decision.plan or Plan()).numbers()
    gone = {path: pair for path, pair in had.items() if pair not in numbers}
    # The path is no key: a reload of a module gives it another number.
    barred = {f"{path} ({a}:{b})": [a, b] for path, (a, b) in gone.items()}
    barred |= before.get("detached", {}) if before else {}
    barred = {name: [a, b] for name, (a, b) in barred.items() if (a, b) not in numbers}
    grant = partial(_grant, group, numbers, [(a, b) for a, b in barred.values()])
    show = partial(_show, plan, list(gone), container, spec, host)
    if detach:  # any node but those of the GPUs that stay may lead to one that goes
        doubtful = {*gone.values(), *recorded} - set(inventory.gpu_numbers(plan))
        _take_back(group, grant, sorted(doubtful))
    else:
        show()
        grant()
    with Journal(host, container.id, spec) as journal:
        record = record_of(decision, container.pid, group, journal.labels)
        record["source"], record["detached"] = "attach", barred
        records.add(host.store, record)
        told = {"gpus": record["gpus"], "devices": list(plan.nodes), "notes": [], "codes": []}
        journal.write("detached" if detach else "granted", "info", source="attach", **told)
    if detach:  # last, since a container could make it fail
        show()
    return record["gpus"]


def _with_vendors(names: tuple[str, ...], host: Host) -> Ids:
    """A bare id is of the first vendor that has a GPU here."""
    usual = next((item.gpu.vendor for item in inventory.take(host, patient=False)), NVIDIA.name)
    split = ((one, *one.partition(":")) for name in names for one in name.split(","))
    return [(top, rest) if top in VENDORS else (usual, one) for one, top, _, rest in split]


def _without(held: Ids, named: Ids, spec: Spec, host: Host) -> tuple[Ids, set[Pair]]:
    """What stays, and every number that leads to a GPU that does not."""
    wholly = {vendor for vendor, name in named if name == "all"}
    going = _plan([one for one in named if one[0] not in wholly], spec, host).gpus
    others = _plan([one for one in held if one[0] not in wholly], spec, host).gpus
    if not held or {gpu.name for gpu in going} - {gpu.name for gpu in others}:
        raise Refusal("the container has no such GPU from gpuhook", "see `gpuhook status`")
    words = {word for gpu in going for word in (gpu.name, gpu.lasting_id)}
    # By its address, a whole GPU takes its MIG devices along.
    staying = [gpu for gpu in others if words.isdisjoint((gpu.name, gpu.address))]
    going += [item.gpu for item in inventory.take(host, patient=False) if item.gpu.vendor in wholly]
    numbers = (identity.numbers_of(vendor, name, host) for vendor, name in _ids(going))
    return _ids(staying), {pair for found in numbers for pair in found or ()}


def _ids(gpus: list[Gpu]) -> Ids:
    return [(gpu.vendor, gpu.lasting_id) for gpu in gpus]


def _plan(ids: Ids, spec: Spec, host: Host) -> Plan:
    return _decide(ids, spec, host).plan or Plan()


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


def _is_filtered(group: Cgroup) -> bool:
    return NO_DEVICE in cgroup.denied([(group, [NO_DEVICE])])[0]


def _grant(group: Cgroup | None, numbers: Numbers, barred: Numbers) -> None:
    if not (group and _is_filtered(group)):
        return  # it may open every device
    cgroup.regrant(group, numbers, barred)
    if set(cgroup.denied([(group, numbers + barred)])[0]) != set(barred):
        raise Refusal("the kernel has not taken the change", "restart the container")


def _take_back(group: Cgroup | None, grant: Callable[[], None], doubtful: Numbers) -> None:
    if not (group and group.own and _is_filtered(group)):
        raise Refusal("the container may open every device of the host", "stop it instead")
    with holders.frozen(group):
        if busy := holders.of(group, doubtful):
            raise Refusal(f"the GPU may still be in use by {', '.join(busy)}", "end that first")
        grant()

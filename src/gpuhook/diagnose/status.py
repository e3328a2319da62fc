"""What `status` reports: each running grant, and why several containers have the same GPU."""

from collections import defaultdict
from typing import Literal

from ..host import Host, kubelet
from ..node import repair
from ..oci import running
from ..vendors import inventory
from . import reports
from .reports import Container

Kind = Literal["time-sliced", "one pod", "double"]


def report(host: Host) -> reports.Status:
    if host.store.writable:
        repair.sweep(host)
    grants = [grant for grant in repair.survey(host) if grant.record["nodes"]]
    is_named = all(grant.record["name"] for grant in grants)
    names = {} if is_named else {one.id: one.name for one in running.containers()}
    containers = [_entry(grant, names) for grant in grants]
    shared = holders(containers)
    items = inventory.take(host, patient=False) if shared else []
    return reports.Status(
        not any(entry.lost for entry in containers),
        containers,
        {gpu: [entry.container for entry in theirs] for gpu, theirs in shared.items()},
        kinds(shared, {item.gpu.name: item.ids for item in items}, kubelet.replicas(host)),
    )


def _entry(grant: repair.Grant, names: dict[str, str]) -> reports.Container:
    r, lost = grant.record, [*grant.lost, *grant.moved, *grant.gone]
    who = (r["container"], r["pod"], r["name"] or names.get(str(r["container"])) or None, r["pid"])
    given = (r["source"], r["gpus"], list(r["nodes"]))
    is_daemon = r.get("is_daemon", False)
    return reports.Container(*who, *given, lost, grant.outdated() or None, is_daemon)


def holders(containers: list[Container]) -> dict[str, list[Container]]:
    """For each GPU that was allocated more than once."""
    found = defaultdict(list)
    for container in (container for container in containers if not container.daemon):
        for gpu in container.gpus:
            found[gpu].append(container)
    return {gpu: theirs for gpu, theirs in found.items() if len(theirs) > 1}


def kinds(
    shared: dict[str, list[Container]], ids: dict[str, list[str]], replicas: list[str]
) -> dict[str, Kind]:
    """`ids` has every id of each GPU."""
    found: dict[str, Kind] = {}
    for gpu, theirs in shared.items():
        pods = {container.pod or container.container for container in theirs}
        is_within = len(pods) <= sum(map(replicas.count, {gpu, *ids.get(gpu, [])}))
        found[gpu] = "one pod" if len(pods) == 1 else "time-sliced" if is_within else "double"
    return found

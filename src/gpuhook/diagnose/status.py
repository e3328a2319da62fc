"""What `status` reports: each running grant, and why several containers have the same GPU."""

from collections import defaultdict

from ..host import Host, kubelet
from ..model.shapes import Record
from ..node import repair
from ..oci import running
from ..vendors import inventory
from .reports import Container, Sharing, Status


def report(host: Host) -> Status:
    if host.store.writable:
        repair.sweep(host)
    grants = [grant for grant in repair.survey(host) if grant.record["nodes"]]
    is_named = all(grant.record["name"] for grant in grants)
    names = {} if is_named else {one.id: one.name for one in running.containers()}
    containers = [_entry(grant, names) for grant in grants]
    shared = holders([grant.record for grant in grants])
    ids = {gpu: [record["container"] for record in theirs] for gpu, theirs in shared.items()}
    return Status(not any(entry.lost for entry in containers), containers, ids, kinds(shared, host))


def _entry(grant: repair.Grant, names: dict[str, str]) -> Container:
    r, lost = grant.record, [*grant.lost, *grant.moved, *grant.gone]
    who = (r["container"], r["pod"], r["name"] or names.get(str(r["container"])) or None, r["pid"])
    given = (r["source"], r["gpus"], list(r["nodes"]))
    return Container(*who, *given, lost, grant.outdated() or None, r.get("is_daemon", False))


def holders(records: list[Record]) -> dict[str, list[Record]]:
    """For each GPU that was allocated more than once."""
    found = defaultdict(list)
    for record in (record for record in records if not record.get("is_daemon")):
        for gpu in record["gpus"]:
            found[gpu].append(record)
    return {gpu: theirs for gpu, theirs in found.items() if len(theirs) > 1}


def kinds(shared: dict[str, list[Record]], host: Host) -> dict[str, Sharing]:
    replicas = kubelet.replicas(host) if shared else []
    ids = (
        {item.gpu.name: item.ids for item in inventory.take(host, patient=False)}
        if replicas
        else {}
    )
    found: dict[str, Sharing] = {}
    for gpu, theirs in shared.items():
        pods = {record["pod"] or record["container"] for record in theirs}
        is_within = len(pods) <= sum(map(replicas.count, {gpu, *ids.get(gpu, [])}))
        found[gpu] = "one pod" if len(pods) == 1 else "time-sliced" if is_within else "double"
    return found

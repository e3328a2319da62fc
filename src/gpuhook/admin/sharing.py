"""Why several containers have the same GPU."""

import json
from collections import defaultdict
from typing import Literal

from ..base import files
from .reports import Container

CHECKPOINT = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
Kind = Literal["time-sliced", "one pod", "double"]


def holders(containers: list[Container]) -> dict[str, list[Container]]:
    """For each GPU that was allocated more than once."""
    found = defaultdict(list)
    for container in (container for container in containers if not container.daemon):
        for gpu in container.gpus:
            found[gpu].append(container)
    return {gpu: theirs for gpu, theirs in found.items() if len(theirs) > 1}


def kinds(shared: dict[str, list[Container]], ids: dict[str, list[str]]) -> dict[str, Kind]:
    """`ids` has every id of each GPU. The kubelet knows a GPU's replicas as ID::0, ID::1..."""
    try:
        offered = json.loads(files.read(CHECKPOINT))["Data"]["RegisteredDevices"].values()
        replicas = [name.partition("::")[0] for names in offered for name in names if "::" in name]
    except OSError, ValueError, LookupError, TypeError, AttributeError:
        replicas = []
    found: dict[str, Kind] = {}
    for gpu, theirs in shared.items():
        pods = {container.pod or container.container for container in theirs}
        is_within = len(pods) <= sum(map(replicas.count, {gpu, *ids.get(gpu, [])}))
        found[gpu] = "one pod" if len(pods) == 1 else "time-sliced" if is_within else "double"
    return found

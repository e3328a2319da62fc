"""The shim's edit of an update's device list.

containerd and podman send their own copy of that list, and crun would enforce just that.
"""

import os
import sys

from ..base import fastjson, files
from ..base.linux import child, memfd_create
from ..core.admit import admit
from ..host import Host, records
from ..model.errors import Refusal
from ..model.rules import Numbers
from ..oci import bundle, owner
from ..oci.arguments import Call
from ..oci.editing import rules_for
from ..vendors import identity

STATE_SECONDS = 10


def keep_rules(call: Call, runtime: str, environment: dict[str, str], host: Host) -> None:
    source = call.options["resources"]
    data = sys.stdin.buffer.read() if source == "-" else files.read(source)
    try:
        resources = fastjson.loads(data)
    except ValueError:
        resources = None  # the runtime will name that fault better than we can
    devices = resources.get("devices") if isinstance(resources, dict) else None
    if devices and isinstance(devices, list) and not host.rootless:
        ours, moved = _grant(call, runtime, environment, host)
        kept = [rule for rule in devices if not _allows_one_of(moved, rule)]
        data = fastjson.dumps(resources | {"devices": kept + rules_for(ours)})
    copy = memfd_create("resources", inheritable=True)
    os.write(copy, data)
    os.lseek(copy, 0, os.SEEK_SET)
    at = call.positions["resources"]
    call.words[at] = call.words[at].removesuffix(source) + f"/proc/self/fd/{copy}"


def _allows_one_of(numbers: Numbers, rule: object) -> bool:
    match rule:
        case {"allow": True, "type": "c", "major": major, "minor": minor}:
            return (major, minor) in numbers
    return False


def _grant(
    call: Call, runtime: str, environment: dict[str, str], host: Host
) -> tuple[Numbers, Numbers]:
    """The numbers that are the container's own, and those that were."""
    folders = owner.state_of(call, environment)
    if list(folders) == ["runc"]:  # its updates leave the devices alone
        return [], []
    try:
        if "crun" in folders:  # with its own copy of config.json, which no engine rewrites
            pid = fastjson.loads(files.read(f"{folders['crun']}/status"))["pid"]
            config = f"{folders['crun']}/config.json"
        else:
            query = [runtime, *call.words[: call.command_at], "state", call.container]
            state = fastjson.loads(child.run(query, STATE_SECONDS, environment).output)
            pid, config = state["pid"], f"{state['bundle']}/config.json"
        if record := records.of(int(pid), host.store):
            return identity.split_numbers(record, host)
        spec = bundle.load(config)
    except OSError, ValueError, LookupError, TypeError, Refusal:
        if any(record["container"] == call.container for record in records.running(host.store)):
            raise Refusal(
                f"the update would revoke the GPUs of {call.container}, whose state cannot be read",
                "try again",
            ) from None
        return [], []
    if spec.our_rules:
        return [(rule.major or 0, rule.minor or 0) for rule in spec.our_rules], []
    plan = admit(spec, host).plan
    return plan.numbers() if plan else [], []

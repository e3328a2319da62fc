"""The shim's edit of an update's device list.

containerd and podman send their own copy of that list, and crun would enforce just that.
"""

import os
import sys

from . import fastjson, files, grants, owner, planner, policy, records, request
from .bundle import OUR_RULE, load
from .errors import Refusal
from .fastjson import Json
from .host import Host
from .linux import child, memfd_create
from .plan import rule_for
from .runtime_args import Call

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
        ours = _rules(call, runtime, environment, host)
        data = fastjson.dumps(resources | {"devices": devices + ours})
    copy = memfd_create("resources", inheritable=True)
    os.write(copy, data)
    os.lseek(copy, 0, os.SEEK_SET)
    place = call.places["resources"]
    call.words[place] = call.words[place].removesuffix(source) + f"/proc/self/fd/{copy}"


def _rules(call: Call, runtime: str, environment: dict[str, str], host: Host) -> list[Json]:
    folders = owner.state_of(call, environment)
    if list(folders) == ["runc"]:  # its updates leave the devices alone
        return []
    try:
        if "crun" in folders:  # with its own copy of config.json, which no engine rewrites
            pid = fastjson.loads(files.read(f"{folders['crun']}/status"))["pid"]
            config = f"{folders['crun']}/config.json"
        else:
            query = [runtime, *call.words[: call.command_at], "state", call.container]
            state = fastjson.loads(child.run(query, STATE_SECONDS, environment).output)
            pid, config = state["pid"], f"{state['bundle']}/config.json"
        if record := records.of(pid, host.store):
            return [rule_for(pair) for pair in grants.valid_numbers(record, host)]
        bundle = load(config)
    except (OSError, ValueError, LookupError, TypeError, Refusal):
        if any(record["container"] == call.container for record in records.running(host.store)):
            raise Refusal(
                f"the update would revoke the GPUs of {call.container}, whose state cannot be read",
                "try again",
            ) from None
        return []
    if tagged := [rule for rule in bundle.rules() if rule.get(OUR_RULE)]:
        return tagged
    try:
        return planner.build(
            bundle, policy.decide(bundle, request.read(bundle), host), host
        ).rules()
    except Refusal:  # the request cannot be served any more, so there is nothing to keep
        return []

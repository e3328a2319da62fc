"""The shim's edit of an update's device list."""

import os
import sys

from . import fastjson, files
from .bundle import OUR_RULE, load
from .errors import Refusal
from .linux import child
from .runtime_args import Call


def keep_rules(call: Call, runtime: str, environment: dict[str, str]) -> None:
    """containerd sends its own copy of the device list, and crun would enforce just that."""
    source = call.options["resources"]
    data = sys.stdin.buffer.read() if source == "-" else files.read(source)
    try:
        resources = fastjson.loads(data)
        if resources["devices"]:
            query = [runtime, *call.words[: call.command_at], "state", call.container]
            state = fastjson.loads(child.run(query, 10, environment).output)
            rules = load(os.path.join(state["bundle"], "config.json")).rules()
            if ours := [rule for rule in rules if rule.get(OUR_RULE)]:
                resources["devices"] += ours
                data = fastjson.dumps(resources)
    except (ValueError, KeyError, TypeError, Refusal):
        pass  # no device list, or a fault that the runtime will name better than we can
    copy = os.memfd_create("resources", 0)
    os.write(copy, data)
    os.lseek(copy, 0, os.SEEK_SET)
    place = call.places["resources"]
    call.words[place] = call.words[place].removesuffix(source) + f"/proc/self/fd/{copy}"

"""The entry by which a runtime calls this installation's hook."""

import sys

from ..base import files
from ..base.programs import ENV, program, python_command

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..model.decision import HookEntry

STAGES = ("createRuntime", "prestart", "createContainer")
SECONDS = 30  # five more than our own deadline


def hook_entry(stage: str = STAGES[0]) -> HookEntry:
    # The packaged launchers isolate the interpreter themselves; those of a wheel cannot.
    if not (sys.flags.isolated and sys.flags.no_site and sys.argv[0] != "-c"):
        command = python_command("gpuhook.hook")
    elif files.text(launcher := program("gpuhook-hook")).startswith("#!/bin/sh"):
        command = [f"{launcher.rsplit('/', 2)[0]}/python/bin/python3", "-IS", launcher]  # no shell
    else:
        command = [launcher]
    env = [f"{name}={value}" for name, value in ENV.items()]
    return {"path": command[0], "args": [*command, stage], "env": env, "timeout": SECONDS}


def is_our_hook(entry: object) -> bool:
    words = [entry.get("path"), *(entry.get("args") or [])] if isinstance(entry, dict) else []
    return any(str(w).endswith("gpuhook-hook") or "from gpuhook.hook " in str(w) for w in words)

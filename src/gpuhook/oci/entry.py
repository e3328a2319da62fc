"""The entry by which a runtime calls this installation's hook."""

import sys

from ..base import files
from ..base.programs import ENV, program, python_command
lazy from ..model.shapes import HookEntry

STAGES = ("createRuntime", "prestart", "createContainer")
SECONDS = 30  # five more than our own deadline
IMPORT = "from gpuhook.hook "  # in the entries of an installation by pip


def is_packaged() -> bool:
    """The packages' launchers isolate the interpreter themselves; those of a wheel cannot."""
    return "gpuhook_packed" in sys.modules


def hook_entry(stage: str = STAGES[0]) -> HookEntry:
    if not is_packaged():
        command = python_command("gpuhook.hook")
    elif files.text(launcher := program("gpuhook-hook")).startswith("#!/bin/sh"):
        command = [f"{launcher.rsplit('/', 2)[0]}/python/bin/python3", "-IS", launcher]  # no shell
    else:
        command = [launcher]
    env = [f"{name}={value}" for name, value in ENV.items()]
    return {"path": command[0], "args": [*command, stage], "env": env, "timeout": SECONDS}


def is_our_hook(entry: object) -> bool:
    words = [entry.get("path"), *(entry.get("args") or [])] if isinstance(entry, dict) else []
    return any(str(w).endswith("gpuhook-hook") or IMPORT in str(w) for w in words)


def is_outdated(entry: object) -> bool:
    """One that starts an interpreter itself, and not as this installation does today."""
    return IMPORT in str(entry) and entry != hook_entry()

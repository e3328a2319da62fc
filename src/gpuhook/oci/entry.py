"""The entry by which a runtime calls this installation's hook."""

import sys

from ..base import files
from ..base.programs import ENV, program, python_command

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..model.decision import HookEntry

STAGES = ("createRuntime", "prestart", "createContainer")
SECONDS = 30  # five more than our own deadline
SHELL, KNOWN_SHELLS = "/bin/sh", ("dash", "bash", "busybox")
# $1 is a standby's folder, and the rest is the hook's command. Only one caller can make `turn`.
# Opened first for both ways, `answer` does not block, and reads as ended if no standby holds it.
# The standby reads the state from descriptor 5, since `read` borrows 0.
HAND_OVER = """set -C
if { cd "$1" && command exec 3>turn 3<>answer 4<answer 3<>ask 5<&0; } 2>/dev/null &&
    echo $$ >&3 && read -r status <&4; then
    read -r status <&4 && exit "$status"
    echo "gpuhook: the process that served this start was killed; start it again" >&2
    exit 1
fi
shift
cd "${OLDPWD:-.}" 2>/dev/null
exec "$@" 3<&- 4<&- 5<&-"""


def hook_entry(stage: str = STAGES[0]) -> "HookEntry":
    # The packaged launchers isolate the interpreter themselves; those of a wheel cannot.
    if not (sys.flags.isolated and sys.flags.no_site and sys.argv[0] != "-c"):
        command = python_command("gpuhook.hook")
    elif files.text(launcher := program("gpuhook-hook")).startswith("#!/bin/sh"):
        command = [f"{launcher.rsplit('/', 2)[0]}/python/bin/python3", "-IS", launcher]  # no shell
    else:
        command = [launcher]
    env = [f"{name}={value}" for name, value in ENV.items()]
    return {"path": command[0], "args": [*command, stage], "env": env, "timeout": SECONDS}


def has_shell() -> bool:
    """Some hosts have none, or a stand-in that runs no scripts."""
    import os

    return os.path.exists(SHELL) and os.path.basename(os.path.realpath(SHELL)) in KNOWN_SHELLS


def hand_over(entry: "HookEntry", folder: str) -> "HookEntry":
    """The entry for a start that a standby is to wait for."""
    words = ["sh", "-c", HAND_OVER, "gpuhook-hook", folder, *entry["args"]]
    return {**entry, "path": SHELL, "args": words}


def is_our_hook(entry: object) -> bool:
    words = [entry.get("path"), *(entry.get("args") or [])] if isinstance(entry, dict) else []
    return any(str(w).endswith("gpuhook-hook") or "from gpuhook.hook " in str(w) for w in words)

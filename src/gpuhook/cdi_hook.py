"""gpuhook-cdi-hook: the hook that other tools' CDI specs call as nvidia-cdi-hook or nvidia-ctk."""

import gc
import posix
import sys

from .model.errors import Refusal, explain, quoted
from .oci import bundle
from .toolkit import hook_calls
lazy from . import __version__
lazy from .base import programs
lazy from .core import requests
lazy from .oci import stderr
lazy from .start import cdi_steps, hook

USAGE = f"""usage: gpuhook-cdi-hook SUBCOMMAND [FLAGS] < STATE

Takes the subcommands and flags of nvidia-cdi-hook, as a createContainer hook:
{", ".join(hook_calls.FLAGS)}.
It runs no ldconfig, and writes nothing outside the container's own files.
"""


def main() -> None:
    gc.disable()  # this process ends within milliseconds
    words = sys.argv[1:]
    if sys.argv[0].endswith("/nvidia-ctk") and not hook_calls.names_the_hook(words):
        posix.execv(gpuhook := programs.program("gpuhook"), [gpuhook, "ctk", "--", *words])
    if {"-h", "--help", "-v", "--version"} & set(words):
        is_help = {"-h", "--help"} & set(words)
        sys.stdout.write(USAGE if is_help else f"gpuhook-cdi-hook {__version__}\n")
        return
    try:
        _run(words)
    except BaseException as error:
        posix.write(2, f"gpuhook: {explain(error)}\n".encode())
        posix._exit(1)
    posix._exit(0)  # tearing the interpreter down would take another millisecond


def _run(words: list[str]) -> None:
    try:
        call = hook_calls.parse(words)
    except Refusal as error:
        try:
            stderr.borrow(bundle.read_state())
        finally:
            raise error
    if call.command not in hook_calls.FLAGS:  # as NVIDIA's: a newer spec must not stop a start
        if call.command != "noop":
            posix.write(2, f"gpuhook: skipped the unknown hook {quoted(call.command)}\n".encode())
        return
    if (source := call.last("container-spec")) not in ("", "-"):
        posix.dup2(posix.open(source, posix.O_RDONLY), 0)
    state = bundle.read_state()
    config = bundle.read_config(state.config_path)
    hooks = bundle.hooks_at(config, "createContainer")
    if calls := hook_calls.share_of(call, hooks, sys.argv):
        spec = bundle.to_spec(config, state.config_path)
        spec.wants_files = False
        # Unless the engine's own hook has served it: check its requirements, and record its grant.
        is_new = requests.read(spec) and not cdi_steps.is_served()
        if is_new and hook.serve("createContainer", state, spec):
            posix._exit(1)
        cdi_steps.run(calls, state, spec, are_all=sys.argv in hooks and len(calls) == len(hooks))

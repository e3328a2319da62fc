"""gpuhook-hook: the OCI hook. Most containers want no GPU, and leave here within a millisecond."""

import posix
import sys

from . import fastjson, request
from .bundle import MAX_BYTES, Bundle, load_if_it_matters
from .errors import Refusal
from .fastjson import Json

USAGE = """usage: gpuhook-hook [createRuntime|prestart|createContainer] < STATE

The OCI hook that gives a container the GPUs it was allocated. A runtime calls it with the
container's state on standard input. To register it, see `gpuhook setup --help`.
"""
STATE_REMEDY = "a container runtime must call this hook, with the OCI state on standard input"


def main() -> None:
    stage = sys.argv[1] if len(sys.argv) > 1 else ""
    if stage in ("-h", "--help", "--version"):
        from . import __version__

        sys.stdout.write(f"gpuhook-hook {__version__}\n" if stage == "--version" else USAGE)
        return
    state: Json = {}
    bundle = None
    try:
        state = _read_state()
        bundle = _read_bundle(state, stage)
        if bundle and (asked := request.read(bundle)):
            from . import start

            start.run_hook(stage, state, bundle, asked)
    except Exception as error:
        from . import failure

        failure.report(error, state.get("id"), bundle)
        posix._exit(1)
    posix._exit(0)  # tearing the interpreter down would take another millisecond


def _read_state() -> Json:
    try:
        if posix.isatty(0):
            raise ValueError("standard input is a terminal")
        with open(0, "rb", closefd=False) as stdin:
            data = b""
            while block := stdin.read1(max(len(data), 1 << 16)):
                data += block
                if len(data) > MAX_BYTES:
                    raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        if not data.strip():
            raise ValueError("standard input is empty")
        state = fastjson.loads(data)
    except (OSError, ValueError, RecursionError) as error:
        raise Refusal(f"cannot read the container's state: {error}", STATE_REMEDY) from None
    if not isinstance(state, dict) or not isinstance(state.get("bundle"), str):
        raise Refusal("the container's state names no bundle", STATE_REMEDY)
    return state


def _read_bundle(state: Json, stage: str) -> Bundle | None:
    """None where there is nothing to do."""
    if state.get("status") == "stopped":
        return None
    path = f"{state['bundle'] or '.'}/config.json"
    try:
        return load_if_it_matters(path)
    except Refusal as error:
        if stage != "createContainer" or not isinstance(error.__cause__, PermissionError):
            raise
        from . import unreadable

        unreadable.refuse_if_gpus_are_mounted()
        return None

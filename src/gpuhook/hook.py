"""gpuhook-hook: the OCI hook. Most containers want no GPU, and leave here within a millisecond."""

import gc
import posix
import sys

from .core import requests
from .oci import bundle
lazy from . import __version__
lazy from .start import hook

USAGE = """usage: gpuhook-hook [createRuntime|prestart|createContainer] < STATE

The OCI hook that gives a container the GPUs it was allocated. A runtime calls it with the
container's state on standard input. To register it, see `gpuhook setup --help`.
"""


def main() -> None:
    gc.disable()  # this process ends within milliseconds
    stage = sys.argv[1] if len(sys.argv) > 1 else ""
    if stage in ("-h", "--help", "--version"):
        sys.stdout.write(f"gpuhook-hook {__version__}\n" if stage == "--version" else USAGE)
        return
    posix._exit(_run(stage))  # tearing the interpreter down would take another millisecond


def _run(stage: str) -> int:
    state = None
    try:
        state = bundle.read_state()
        if state.has_stopped:
            return 0
        spec = bundle.load(state.config_path)
        # Where the NRI plugin has added an entry, that one does the work.
        is_spare = spec.promised is not None and b"GPUHOOK_NRI" not in posix.environ
        if is_spare or not (spec.promised or requests.read(spec)):
            return 0
    except Exception as error:
        return hook.without_spec(error, stage, state)
    return hook.serve(stage, state, spec)

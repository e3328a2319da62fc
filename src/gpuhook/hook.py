"""gpuhook-hook: the OCI hook. Most containers want no GPU, and leave here within a millisecond."""

import posix
import sys

from . import fastjson, request
from .bundle import MAX_BYTES, load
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
    posix._exit(_run(stage))  # tearing the interpreter down would take another millisecond


def _run(stage: str) -> int:
    try:
        state = _read_state()
    except Refusal as error:
        from . import failure

        failure.report(error, None, None, "refused")
        return 1
    if state.get("status") == "stopped":
        return 0
    path = f"{_bundle_folder(state)}/config.json"
    try:
        bundle = load(path)
        asked = request.read(bundle)
    except Exception as error:
        from . import start

        return start.without_bundle(error, stage, state, path)
    if not asked:
        return 0
    from . import start

    return start.run_hook(stage, state, bundle, asked)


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
    if not isinstance(state, dict) or not ("bundle" in state or "pid" in state):
        raise Refusal("the container's state names no bundle", STATE_REMEDY)
    return state


def _bundle_folder(state: Json) -> str:
    folder = state.get("bundle")
    # crun loses its working folder when it makes devices for a user namespace, and reports "/".
    # Its container's process is still in the bundle. runc's is in the image by now, so this must
    # never apply to it; only crun's state has a "root".
    if folder == "/" and isinstance(root := state.get("root"), str):
        try:
            found = posix.readlink(f"/proc/{int(state['pid'])}/cwd")
            if not f"{found}/".startswith(root.rstrip("/") + "/"):
                return found
        except (OSError, ValueError, KeyError, TypeError):
            pass
    return folder if folder and isinstance(folder, str) else "."

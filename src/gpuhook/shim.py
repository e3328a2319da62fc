"""gpuhook-runc: stands in for runc or crun, edits what needs editing, and becomes the runtime."""

import _signal
import posix
import sys

from . import files, runtime_args
from .errors import Refusal
from .host import Host
from .installation import SYSTEM_PATH, which

TRIED = "GPUHOOK_RUNC_TRIED"


def main() -> None:
    call = runtime_args.parse(sys.argv[1:])
    try:
        host = Host.current()
        environment = _original_environment()
        runtime = find_runtime(host.settings.runtime, environment, sys.argv[0])
        if call.command in ("create", "run") and not call.wants_help:
            from . import edit

            edit.prepare(call, host)
        elif call.command == "update" and "resources" in call.options:
            from . import update

            update.keep_rules(call, runtime, environment)
        # The interpreter ignores these two, and an ignored signal would stay so across exec.
        _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
        _signal.signal(_signal.SIGXFSZ, _signal.SIG_DFL)
        posix.execve(runtime, [runtime, *call.words], environment)
    except Exception as error:
        from . import failure

        failure.report_for_shim(error, call)
        posix._exit(1)


def _original_environment() -> dict[str, str]:
    """Our own may have gained LC_CTYPE from the interpreter."""
    text = files.read("/proc/self/environ").decode(sys.getfilesystemencoding(), "surrogateescape")
    entries = (entry.partition("=") for entry in text.split("\0"))
    return {name: value for name, _, value in entries if name}


def find_runtime(configured: str, environment: dict[str, str], shim: str) -> str:
    """The first runtime that is not this shim under another name."""
    tried = environment.pop(TRIED, "").split(":")
    names = [configured] if configured else ["runc", "crun"]
    for folders in (environment.get("PATH", ""), SYSTEM_PATH):
        for path in (path for name in names for path in which(name, folders)):
            if path in tried or files.stamp(path) == files.stamp(shim):
                continue
            with open(path, "rb", buffering=0) as file:
                if file.read(2) == b"#!":  # a script may be our copy, or call us back
                    environment[TRIED] = ":".join([*tried, path])
            return path
    raise Refusal(
        f"found no {' or '.join(names)} to run, other than gpuhook-runc itself",
        "install one, or set `runtime` in /etc/gpuhook/config.toml",
    )

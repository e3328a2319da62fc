"""gpuhook-runc: stands in for runc or crun, edits what needs editing, and becomes the runtime."""

import posix
import sys

from . import cpython, deadline, files, owner, runtime_args
from .host import Host

SIGPIPE, SIGXFSZ = 13, 25


def main() -> None:
    call = runtime_args.parse(sys.argv[1:])
    try:
        deadline.arm()
        host = Host.current()
        environment = _original_environment()
        runtime = owner.choose(call, host.settings.runtime, environment, sys.argv[0])
        if call.command in ("create", "run") and not call.wants_help:
            from . import edit

            edit.prepare(call, host)
        elif call.command == "update" and "resources" in call.options:
            from . import update

            update.keep_rules(call, runtime, environment, host)
        deadline.disarm()  # it would outlive the exec
        # The interpreter ignores these two, and an ignored signal would stay so across exec.
        signal, _, default = cpython.signals()
        for number in (SIGPIPE, SIGXFSZ):
            signal(number, default)
        posix.execve(runtime, [runtime, *call.words], environment)
    except (Exception, deadline.Timeout) as error:
        from . import failure

        failure.report_for_shim(error, call)
        posix._exit(1)


def _original_environment() -> dict[str, str]:
    """Our own may have gained LC_CTYPE from the interpreter."""
    text = files.read("/proc/self/environ").decode(sys.getfilesystemencoding(), "surrogateescape")
    entries = (entry.partition("=") for entry in text.split("\0"))
    return {name: value for name, _, value in entries if name}

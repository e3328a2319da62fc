"""gpuhook-runc: stands in for runc or crun, edits what needs editing, and becomes the runtime."""

import posix
import sys

from .base import cpython, deadline, files
from .host import Host
from .oci import arguments, owner

SIGPIPE, SIGXFSZ = 13, 25


def main() -> None:
    call = arguments.parse(sys.argv[1:])
    deadline.arm()
    host = Host.current()
    try:
        environment = _original_environment()
        runtime = owner.choose(call, host.settings.runtime, environment, sys.argv[0])
        if call.command in ("create", "run") and not call.wants_help:
            from .admin import create

            create.edit_bundle(call, host)
        elif call.command == "update" and "resources" in call.options:
            from .admin import update

            update.keep_rules(call, runtime, environment, host)
        deadline.disarm()  # it would outlive the exec
        # The interpreter ignores these two, and an ignored signal would stay so across exec.
        signal, _, default = cpython.signals()
        for number in (SIGPIPE, SIGXFSZ):
            signal(number, default)
        posix.execve(runtime, [runtime, *call.words], environment)
    except (Exception, deadline.Timeout) as error:
        from .admin import failure

        failure.report(error, call, host)
        posix._exit(1)


def _original_environment() -> dict[str, str]:
    """Our own may have gained LC_CTYPE from the interpreter."""
    text = files.read("/proc/self/environ").decode(sys.getfilesystemencoding(), "surrogateescape")
    entries = (entry.partition("=") for entry in text.split("\0"))
    return {name: value for name, _, value in entries if name}

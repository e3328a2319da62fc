"""gpuhook-runc: stands in for runc or crun, edits what needs editing, and becomes the runtime."""

import gc
import posix
import sys

from .base import deadline, files
from .host import Host
from .oci import arguments, owner
lazy from .start import create, failure, update

SIGPIPE, SIGXFSZ = 13, 25


def main() -> None:
    gc.disable()  # this process ends within milliseconds
    call = arguments.parse(sys.argv[1:])
    deadline.arm()
    host = Host.current()
    try:
        environment = _original_environment()
        runtime = owner.choose(call, host.settings.runtime, environment, sys.argv[0])
        if call.command in ("create", "run") and not call.wants_help:
            create.edit_bundle(call, host)
        elif call.command == "update" and "resources" in call.options:
            update.keep_rules(call, runtime, environment, host)
        deadline.disarm()  # it would outlive the exec
        # The interpreter ignores these two, and an ignored signal would stay so across exec.
        for number in (SIGPIPE, SIGXFSZ):
            deadline.set_handler(number, deadline.DEFAULT)
        posix.execve(runtime, [runtime, *call.words], environment)
    except (Exception, deadline.Timeout) as error:
        failure.report(error, call, host)
        posix._exit(1)


def _original_environment() -> dict[str, str]:
    """Our own may have gained LC_CTYPE from the interpreter."""
    text = files.read("/proc/self/environ").decode(sys.getfilesystemencoding(), "surrogateescape")
    entries = (entry.partition("=") for entry in text.split("\0"))
    return {name: value for name, _, value in entries if name}

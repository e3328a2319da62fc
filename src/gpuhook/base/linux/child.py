"""Run a host program with a deadline. `subprocess` takes longer to import than these to run."""

import os
import select

from ...model.errors import Refusal
from ..files import Owner
from ..programs import ENV, which
from . import memfd_create, pidfd_open

SIGKILL = 9
MAX_OUTPUT = 1 << 20


class Result:
    def __init__(self, status: int | None, output: bytes, errors: bytes) -> None:
        self.ok = status == 0
        self.output = output
        lines = errors.decode(errors="replace").strip().splitlines()
        self.failure = "no answer in time" if status is None else f"exit status {status}"
        if lines and status is not None:
            self.failure = lines[-1][:300]


class Child(Owner):
    """It may outlive us: its output goes to files in memory, not to the runtime's pipes."""

    def __init__(self, command: list[str], env: dict[str, str] | None = None) -> None:
        super().__init__()
        found = which(command[0])
        if not found:
            raise Refusal(f"{command[0]} is not installed", "install it on the host")
        self._output, self._errors = (self.own(memfd_create(n)) for n in ("stdout", "stderr"))
        streams = [
            (os.POSIX_SPAWN_OPEN, 0, "/dev/null", os.O_RDONLY, 0),
            (os.POSIX_SPAWN_DUP2, self._output, 1),
            (os.POSIX_SPAWN_DUP2, self._errors, 2),
        ]
        self.pid = os.posix_spawn(found[0], command, env or ENV, file_actions=streams, setpgroup=0)
        self._process = self.own(pidfd_open(self.pid))

    def wait(self, seconds: float) -> Result | None:
        if not select.select([self._process], [], [], seconds)[0]:
            return None
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return Result(status, *(os.pread(fd, MAX_OUTPUT, 0) for fd in (self._output, self._errors)))

    def finish(self, seconds: float) -> Result:
        """Wait for it, or else kill it."""
        result = None
        with self:
            try:
                result = self.wait(seconds)
            finally:
                if result is None:
                    os.killpg(self.pid, SIGKILL)
                    self.wait(0.01)  # a process stuck in the driver never ends
        return result or Result(None, b"", b"")


def run(command: list[str], seconds: float, env: dict[str, str] | None = None) -> Result:
    return Child(command, env).finish(seconds)

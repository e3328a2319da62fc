"""Run a host program with a deadline. `subprocess` takes longer to import than these to run."""

import os
import select
import time

from ..errors import Refusal
from ..installation import ENV, which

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


def run(command: list[str], seconds: float, env: dict[str, str] | None = None) -> Result:
    found = which(command[0])
    if not found:
        raise Refusal(f"{command[0]} is not installed", "install it on the host")
    output, errors = os.memfd_create("stdout"), os.memfd_create("stderr")
    streams = [
        (os.POSIX_SPAWN_OPEN, 0, "/dev/null", os.O_RDONLY, 0),
        (os.POSIX_SPAWN_DUP2, output, 1),
        (os.POSIX_SPAWN_DUP2, errors, 2),
    ]
    try:
        pid = os.posix_spawn(found[0], command, env or ENV, file_actions=streams, setpgroup=0)
        status = _wait(pid, seconds)
        return Result(status, os.pread(output, MAX_OUTPUT, 0), os.pread(errors, MAX_OUTPUT, 0))
    finally:
        os.close(output)
        os.close(errors)


def _wait(pid: int, seconds: float) -> int | None:
    process = os.pidfd_open(pid)
    ended = False
    try:
        ended = bool(select.select([process], [], [], seconds)[0])
    finally:
        os.close(process)
        if not ended:
            os.killpg(pid, SIGKILL)
            time.sleep(0.01)
            os.waitpid(pid, os.WNOHANG)  # a process stuck in the driver never ends
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if ended else None

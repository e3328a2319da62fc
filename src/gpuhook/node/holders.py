"""Which of a container's processes can still use a device. The cgroup judges only new opens."""

import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..apply.cgroup.group import Cgroup
from ..base import files, linux
from ..model.rules import Numbers

# Descriptors that lie in a socket's queue or in an io_uring, where nobody can see what they are.
HIDDEN = re.compile(r"(?m)^(scm_fds|UserFiles):\s*[1-9]")


@contextmanager
def frozen(group: Cgroup) -> Iterator[None]:
    """Else a process could move a descriptor to where we have looked already."""
    if group.unified:
        switch, state = (Path(group.path, f"cgroup.{name}") for name in ("freeze", "events"))
        on, off, done = "1", "0", "frozen 1"
    else:
        switch = state = Path(group.path.replace("/devices/", "/freezer/", 1), "freezer.state")
        on, off, done = "FROZEN", "THAWED", "FROZEN"
    before = off if switch.read_text().strip() == off else on  # a paused one stays so
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGALRM})
    try:
        switch.write_text(on)
        while done not in state.read_text():
            time.sleep(0.001)
        yield
    finally:
        switch.write_text(before)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def of(group: Cgroup, numbers: Numbers) -> list[str]:
    lists = (files.text(f"{folder}/cgroup.procs") for folder, _, _ in os.walk(group.path))
    pids = sorted({int(pid) for text in lists for pid in text.split()})
    found = (pid for pid in pids if any(_holds(task, numbers) for task in _tasks(pid)))
    return [f"{files.text(f'/proc/{pid}/comm').strip()} (pid {pid})" for pid in found]


def _tasks(pid: int) -> list[str]:
    """One for each table of descriptors. The first thread may have ended, and have none."""
    threads = map(int, files.names(f"/proc/{pid}/task"))
    return [
        f"/proc/{one}" for one in threads if one == pid or not linux.share_descriptors(pid, one)
    ]


def _holds(task: str, numbers: Numbers) -> bool:
    descriptors = files.names(f"{task}/fd")
    paths = [f"{task}/fd/{name}" for name in descriptors]
    paths += [f"{task}/map_files/{name}" for name in files.names(f"{task}/map_files")]
    if any(files.device(files.stat(path)) in numbers for path in paths):
        return True
    return any(HIDDEN.search(files.text(f"{task}/fdinfo/{name}")) for name in descriptors)

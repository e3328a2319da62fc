"""Ask the kernel what a v2 cgroup may open, without opening it or entering the cgroup.

A child attaches the cgroup's filters to a scratch cgroup of its own and calls access(), which
the filters judge as they do open(). Inside a paused container it would freeze.
"""

import os
from stat import S_IFCHR

from .. import files, linux
from ..linux import bpf, forked
from . import MOUNT, Cgroup, Numbers

PREFIX = "gpuhook-probe-"


def denied(questions: list[tuple[Cgroup, Numbers]]) -> list[Numbers]:
    if not questions:
        return []
    for name in files.names(MOUNT):
        if name.startswith(PREFIX) and not os.path.exists(f"/proc/{name.removeprefix(PREFIX)}"):
            _remove(f"{MOUNT}/{name}")  # its prober was killed
    scratch = f"{MOUNT}/{PREFIX}{os.readlink('/proc/self')}"
    os.makedirs(scratch, exist_ok=True)
    try:
        reply = forked.call("ask the kernel about device access", lambda: _ask(scratch, questions))
    finally:
        _remove(scratch)
    return [[(major, minor) for major, minor in lost] for lost in reply]


def _remove(folder: str) -> None:
    try:
        os.rmdir(folder)
    except OSError:
        pass


def _ask(scratch: str, questions: list[tuple[Cgroup, Numbers]]) -> list[Numbers]:
    with open(f"{scratch}/cgroup.procs", "w") as procs:
        procs.write("0")
    here = os.open(scratch, os.O_RDONLY)
    nodes = linux.fsmount("tmpfs", {})
    for pair in {pair for _, numbers in questions for pair in numbers}:
        os.mknod(str(pair), S_IFCHR | 0o600, os.makedev(*pair), dir_fd=nodes)
    answers = []
    for group, numbers in questions:
        programs = _filters(group)
        for program in programs:
            bpf.prog_attach(here, program)
        both = os.R_OK | os.W_OK
        answers.append([pair for pair in numbers if not os.access(str(pair), both, dir_fd=nodes)])
        for program in programs:
            bpf.prog_detach(here, program)
            os.close(program)
    return answers


def _filters(group: Cgroup) -> list[int]:
    """Empty where the container has ended meanwhile."""
    while True:
        try:
            folder = os.open(group.path, os.O_RDONLY)
        except FileNotFoundError:
            return []
        try:
            return [bpf.prog_get_fd_by_id(n) for n in set(bpf.prog_query(folder, effective=True))]
        except FileNotFoundError:  # replaced between the two calls
            continue
        finally:
            os.close(folder)

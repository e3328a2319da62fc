"""Ask the kernel what a cgroup may open, by access(), which it judges as it does open().

On v1 a child joins the container's devices cgroup alone. On v2 it would freeze in a paused
container, so it attaches the container's filters to a scratch cgroup of its own.
"""

import os
from contextlib import suppress
from stat import S_IFCHR

from ...base import files, linux
from ...base.linux import bpf, forked
from ...model.rules import Numbers
from .group import MOUNT, Cgroup, join

PREFIX = "gpuhook-probe-"


def denied(questions: list[tuple[Cgroup, Numbers]]) -> list[Numbers]:
    scratch = _make_scratch() if questions[0][0].unified else ""
    try:
        reply = forked.call("ask the kernel about device access", lambda: _ask(scratch, questions))
    finally:
        _remove(scratch)
    return [[(major, minor) for major, minor in lost] for lost in reply]


def _make_scratch() -> str:
    for name in files.names(MOUNT):
        if name.startswith(PREFIX) and not os.path.exists(f"/proc/{name.removeprefix(PREFIX)}"):
            _remove(f"{MOUNT}/{name}")  # its prober was killed
    scratch = f"{MOUNT}/{PREFIX}{os.readlink('/proc/self')}"
    os.makedirs(scratch, exist_ok=True)
    return scratch


def _remove(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)


def _ask(scratch: str, questions: list[tuple[Cgroup, Numbers]]) -> list[Numbers]:
    nodes = linux.fsmount("tmpfs", {})
    for pair in {pair for _, numbers in questions for pair in numbers}:
        os.mknod(str(pair), S_IFCHR | 0o600, os.makedev(*pair), dir_fd=nodes)

    def try_each(numbers: Numbers) -> Numbers:
        return [n for n in numbers if not os.access(str(n), os.R_OK | os.W_OK, dir_fd=nodes)]

    answers: list[Numbers] = []
    if not scratch:
        for group, numbers in questions:
            try:
                join(group.path)
                answers.append(try_each(numbers))
            except FileNotFoundError:  # the container has ended meanwhile
                answers.append([])
        return answers
    join(scratch)
    here = os.open(scratch, os.O_RDONLY)  # this and `nodes` end with the child
    for group, numbers in questions:
        programs = _filters(group)
        for program in programs:
            bpf.prog_attach(here, program)
        answers.append(try_each(numbers))
        for program in programs:
            bpf.prog_detach(here, program)
            os.close(program)
    return answers


def _filters(group: Cgroup) -> list[int]:
    """Empty where the container has ended meanwhile."""
    while os.path.exists(group.path):
        try:
            with files.Descriptor(os.open(group.path, os.O_RDONLY)) as folder:
                numbers = set(bpf.prog_query(folder, effective=True))
            return [bpf.prog_get_fd_by_id(number) for number in numbers]
        except FileNotFoundError:  # replaced between the two calls
            continue
    return []

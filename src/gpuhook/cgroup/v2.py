"""cgroup v2: every BPF filter on the path must allow an access, so each of ours is wrapped.

A wrapper allows the plan's devices and hands any other question to the original by a tail
call. So it agrees with the original by construction, and needs no instructions read back,
which hardened kernels refuse. The jump table lives only while it is pinned; the pin is on a
bpffs in the container's own mount namespace, and so goes when the container does.
"""

import os
from _struct import pack

from .. import linux
from ..errors import Refusal
from ..inject.container import Container
from ..linux import bpf
from . import Cgroup, Numbers

SYSTEMDS = "sd_devices"  # systemd replaces it at will, from the unit's DeviceAllow
CHARACTER = 2
TAIL_CALL = 12
# What every container has, and keeps even if it uses CAP_SYS_ADMIN to unmount the pin.
OCI_DEVICES = [(1, 3), (1, 5), (1, 7), (1, 8), (1, 9), (5, 0), (5, 2), (136, None)]

LOAD_WORD, LOAD_MAP, AND, MOVE, JUMP_UNLESS, CALL, EXIT = 0x61, 0x18, 0x57, 0xB7, 0x55, 0x85, 0x95


def allow(group: Cgroup, numbers: Numbers, container: Container) -> bool:
    """Returns whether the devices are now certain to be allowed."""
    name = f"gpuhook{hash(tuple(numbers)) & 0xFFFFFFFF:08x}"
    for _ in range(5):
        try:
            filters = own_filters(group)
            originals = [(folder, fd) for folder, fd, own in filters if own not in (name, SYSTEMDS)]
            if originals:
                _wrap(originals, numbers, name, container)
            leaf = os.open(group.path, os.O_RDONLY)
            return len(bpf.prog_query(leaf, effective=True)) == len(filters)
        except FileNotFoundError:  # an update replaced a filter under our hands
            continue
    raise Refusal(f"the device filters of {group.path} keep changing", "start the container again")


def own_filters(group: Cgroup) -> list[tuple[int, int, str]]:
    """The cgroup, descriptor and name of each filter that binds this container alone."""
    found = []
    for path in group.own_folders():
        folder = os.open(path, os.O_RDONLY)
        for program in map(bpf.prog_get_fd_by_id, bpf.prog_query(folder)):
            found.append((folder, program, bpf.prog_name(program)))
    return found


def _wrap(
    originals: list[tuple[int, int]], numbers: Numbers, name: str, container: Container
) -> None:
    table = bpf.prog_array([program for _, program in originals])
    bpffs = linux.fsmount("bpf", {"mode": "500"})
    bpf.obj_pin(table, f"/proc/self/fd/{bpffs}/filter")
    cover = container.new_tmpfs()  # some kernels list the host's programs in every bpffs
    with container:
        for mount in (bpffs, cover):
            container.hold(mount)
            linux.mount_setattr(mount, linux.MOUNT_ATTR_RDONLY)
    for slot, (cgroup, original) in enumerate(originals):
        wrapper = bpf.prog_load(_instructions(numbers, table, slot), name)
        bpf.prog_attach(cgroup, wrapper, replace=original)


def _instructions(numbers: Numbers, table: int, slot: int) -> bytes:
    def op(code: int, target: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
        return pack("<BBhi", code, source << 4 | target, offset, value)

    def allow_each(devices: "list[tuple[int, int]] | list[tuple[int, int | None]]") -> bytes:
        code = b""
        for major, minor in devices:
            verdict = op(MOVE, 0, value=1) + op(EXIT)
            if minor is not None:
                verdict = op(JUMP_UNLESS, 8, offset=2, value=minor) + verdict
            code += op(JUMP_UNLESS, 7, offset=len(verdict) // 8, value=major) + verdict
        return op(JUMP_UNLESS, 6, offset=len(code) // 8, value=CHARACTER) + code

    # r1 points at the question: access and type, major, minor. r6 to r8 outlast a call.
    question = [op(LOAD_WORD, 6, 1, 0), op(AND, 6, value=0xFFFF)]
    question += [op(LOAD_WORD, 7, 1, 4), op(LOAD_WORD, 8, 1, 8)]
    jump = [op(LOAD_MAP, 2, 1, value=table), op(0), op(MOVE, 3, value=slot)]
    jump += [op(CALL, value=TAIL_CALL)]
    without_original = [allow_each(OCI_DEVICES), op(MOVE, 0, value=0), op(EXIT)]
    return b"".join([*question, allow_each(numbers), *jump, *without_original])

"""cgroup v2: every BPF filter on the path must allow an access, so each of ours is replaced.

The new filter allows the plan's devices, and goes on with the instructions of the original. So
it agrees with the original by construction, and depends on nothing that a container can change.

Hardened kernels do not tell a filter's instructions. There the new one jumps to the original,
through a table that lives only while it is pinned on the host.
"""

import os

from ...base import files, linux
from ...base.linux import bpf, pack, unpack_from
from ...model.errors import Refusal
from ...model.rules import Numbers
from .group import Cgroup

SYSTEMDS = "sd_devices"  # systemd replaces it at will, from the unit's DeviceAllow
DENIER = "gpuhook_deny"
BPFFS = "/sys/fs/bpf"
PIN = "gpuhook-"  # and the id of the filter that needs it
CHARACTER = 2
TAIL_CALL = 12
ANY = -1
QUESTION = 5  # instructions
# What every container has, and keeps even if someone removes the pin.
OCI_DEVICES = [(1, 3), (1, 5), (1, 7), (1, 8), (1, 9), (5, 0), (5, 2), (136, ANY)]

LOAD_WORD, LOAD_MAP, AND, MOVE, JUMP_UNLESS, CALL, EXIT = 0x61, 0x18, 0x57, 0xB7, 0x55, 0x85, 0x95


def allow(group: Cgroup, numbers: Numbers, instead_of: Numbers | None = None) -> bool:
    """Returns whether the devices are now certain to be allowed.

    With `instead_of`, those are denied, and this grant replaces our last one.
    """
    name = f"gpuhook{hash((*numbers, *(instead_of or ()), len(numbers))) & 0xFFFFFFFF:08x}"
    anew = instead_of is not None
    answers = _verdicts(dict.fromkeys(numbers, 1) | dict.fromkeys(instead_of or (), 0))
    for _ in range(5):
        try:
            own = 0
            for path in group.own_folders():
                with files.Descriptor(os.open(path, os.O_RDONLY)) as cgroup:
                    for number in bpf.prog_query(cgroup):
                        own += 1
                        with files.Descriptor(bpf.prog_get_fd_by_id(number)) as original:
                            if bpf.prog_name(original) not in (name, SYSTEMDS):
                                _replace(cgroup, original, answers, name, anew=anew)
            with files.Descriptor(os.open(group.path, os.O_RDONLY)) as leaf:
                return len(bpf.prog_query(leaf, effective=True)) == own
        except FileNotFoundError:  # an update replaced a filter under our hands
            continue
    raise Refusal(f"the device filters of {group.path} keep changing", "start the container again")


def deny(group: Cgroup, numbers: Numbers) -> None:
    """One more filter is enough for that."""
    code = _verdicts(dict.fromkeys(numbers, 0)) + _return(1)
    with files.Owner() as opened:
        cgroup = opened.own(os.open(group.own_folders()[0], os.O_RDONLY))
        bpf.prog_attach(cgroup, opened.own(bpf.prog_load(code, DENIER)))


def sweep() -> None:
    """Unpin the tables of filters that have gone with their containers."""
    for name in files.names(BPFFS):
        if name.startswith(PIN) and name[len(PIN) :].isdigit():
            try:
                os.close(bpf.prog_get_fd_by_id(int(name[len(PIN) :])))
            except FileNotFoundError:
                files.remove(f"{BPFFS}/{name}")


def _replace(cgroup: int, present: int, answers: bytes, name: str, *, anew: bool) -> None:
    with files.Owner() as opened:
        original, code, its_name = present, bpf.prog_instructions(present), bpf.prog_name(present)
        if anew and its_name.startswith("gpuhook") and its_name != DENIER:
            if os.path.exists(pin := f"{BPFFS}/{PIN}{bpf.prog_id(present)}"):
                original, code = opened.own(bpf.first_in_array(opened.own(bpf.obj_get(pin)))), b""
            elif code:  # the jump that ends the question leads past all of our answers
                code = code[(QUESTION + unpack_from("<h", code, QUESTION * 8 - 6)[0]) * 8 :]
        new = _extended(answers, code, name) or _jumping(original, answers, name)
        bpf.prog_attach(cgroup, opened.own(new), replace=present)


def _extended(answers: bytes, code: bytes, name: str) -> int | None:
    # Calls and maps come back as the kernel's addresses, which mean nothing in a new program.
    if not code or CALL in code[::8] or LOAD_MAP in code[::8]:
        return None
    try:
        return bpf.prog_load(answers + code, name)
    except OSError:  # with its constants blinded, the verifier rejects it
        return None


def _jumping(original: int, answers: bytes, name: str) -> int:
    if not os.path.ismount(BPFFS):  # systemd mounts it; other init systems may not
        with files.Descriptor(linux.fsmount("bpf", {"mode": "700"})) as bpffs:
            linux.move_mount(bpffs, linux.AT_FDCWD, BPFFS)
    sweep()
    with files.Descriptor(bpf.prog_array([original])) as table:
        jump = _op(LOAD_MAP, 2, 1, value=table) + _op(0) + _op(MOVE, 3) + _op(CALL, value=TAIL_CALL)
        # The call spoils r1, which points at the question; r6 outlasts it.
        jump = _op(MOVE | 0x08, 6, 1) + jump + _op(MOVE | 0x08, 1, 6)
        code = answers + jump + _verdicts(dict.fromkeys(OCI_DEVICES, 1)) + _return(0)
        program = bpf.prog_load(code, name)
        try:
            bpf.obj_pin(table, f"{BPFFS}/{PIN}{bpf.prog_id(program)}")
        except OSError:
            os.close(program)
            raise
        return program


def _op(code: int, target: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return pack("<BBhi", code, source << 4 | target, offset, value)


def _return(verdict: int) -> bytes:
    return _op(MOVE, 0, value=verdict) + _op(EXIT)


def _verdicts(devices: dict[tuple[int, int], int]) -> bytes:
    """Answer for these character devices, and go on for any other."""
    code = b""
    for (major, minor), verdict in devices.items():
        answer = _return(verdict)
        if minor != ANY:
            answer = _op(JUMP_UNLESS, 4, offset=2, value=minor) + answer
        code += _op(JUMP_UNLESS, 3, offset=len(answer) // 8, value=major) + answer
    # r1 points at the question: access and type, major, minor.
    question = _op(LOAD_WORD, 2, 1, 0) + _op(AND, 2, value=0xFFFF)
    question += _op(LOAD_WORD, 3, 1, 4) + _op(LOAD_WORD, 4, 1, 8)
    return question + _op(JUMP_UNLESS, 2, offset=len(code) // 8, value=CHARACTER) + code

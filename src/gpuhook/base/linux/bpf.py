"""The bpf() commands that a cgroup's device filters need."""

import os

from . import address, pack, syscall, unpack_from

NUMBERS = {"x86_64": 321, "aarch64": 280}
PROG_TYPE_CGROUP_DEVICE = 15
CGROUP_DEVICE = 6
MAP_TYPE_PROG_ARRAY = 3
F_ALLOW_MULTI = 2
F_REPLACE = 4
MAX_PROGRAMS = 1024

_number = NUMBERS[os.uname().machine]


def _bpf(name: str, command: int, attributes: bytes | bytearray) -> int:
    buffer = attributes if isinstance(attributes, bytearray) else bytearray(attributes)
    return syscall(f"bpf({name})", _number, command, address(buffer), len(buffer))


def prog_query(cgroup: int, *, effective: bool = False) -> list[int]:
    """The ids of the filters on `cgroup`; with `effective`, its ancestors' too."""
    ids = bytearray(4 * MAX_PROGRAMS)
    query = pack("IIIIQI", cgroup, CGROUP_DEVICE, effective, 0, address(ids), MAX_PROGRAMS)
    attributes = bytearray(query.ljust(64, b"\0"))  # newer kernels write a revision at the end
    _bpf("PROG_QUERY", 16, attributes)
    return list(unpack_from(f"{unpack_from('I', attributes, 24)[0]}I", ids))


def prog_get_fd_by_id(program_id: int) -> int:
    return _bpf("PROG_GET_FD_BY_ID", 13, pack("I", program_id))


def _info(program: int, instructions: bytearray | None = None) -> bytearray:
    info = bytearray(80)
    if instructions:
        info[20:40] = pack("<I8xQ", len(instructions), address(instructions))
    _bpf("OBJ_GET_INFO_BY_FD", 15, pack("IIQ", program, len(info), address(info)))
    return info


def prog_name(program: int) -> str:
    return _info(program)[64:].rstrip(b"\0").decode()


def prog_id(program: int) -> int:
    return int(unpack_from("4xI", _info(program))[0])


def prog_instructions(program: int) -> bytes:
    """Empty where the kernel keeps them to itself."""
    code = bytearray(unpack_from("20xI", _info(program))[0])
    _info(program, code)
    return bytes(code) if any(code) else b""


def prog_load(instructions: bytes, name: str) -> int:
    code, licence = bytearray(instructions), bytearray(b"Dual MIT/GPL\0")
    head = pack("IIQQ", PROG_TYPE_CGROUP_DEVICE, len(code) // 8, address(code), address(licence))
    return _bpf("PROG_LOAD", 5, head.ljust(48, b"\0") + pack("16s", name.encode()))


def prog_attach(cgroup: int, program: int, replace: int | None = None) -> None:
    flags = F_ALLOW_MULTI | (0 if replace is None else F_REPLACE)
    _bpf("PROG_ATTACH", 8, pack("5I", cgroup, program, CGROUP_DEVICE, flags, replace or 0))


def prog_detach(cgroup: int, program: int) -> None:
    _bpf("PROG_DETACH", 9, pack("3I", cgroup, program, CGROUP_DEVICE))


def prog_array(programs: list[int]) -> int:
    """A frozen table of programs to jump to. It empties when its last descriptor or pin goes."""
    layout = pack("7I16s", MAP_TYPE_PROG_ARRAY, 4, 4, len(programs), 0, 0, 0, b"gpuhook")
    table = _bpf("MAP_CREATE", 0, layout)
    for slot, program in enumerate(programs):
        key, value = bytearray(pack("I", slot)), bytearray(pack("I", program))
        _bpf("MAP_UPDATE_ELEM", 2, pack("IQQQ", table, address(key), address(value), 0))
    _bpf("MAP_FREEZE", 22, pack("I", table))
    return table


def obj_pin(fd: int, path: str) -> None:
    name = bytearray(os.fsencode(path) + b"\0")
    _bpf("OBJ_PIN", 6, pack("QI", address(name), fd))


def obj_get(path: str) -> int:
    name = bytearray(os.fsencode(path) + b"\0")
    return _bpf("OBJ_GET", 7, pack("Q", address(name)))


def first_in_array(table: int) -> int:
    key, value = bytearray(4), bytearray(4)
    _bpf("MAP_LOOKUP_ELEM", 1, pack("IQQ", table, address(key), address(value)))
    return prog_get_fd_by_id(unpack_from("I", value)[0])

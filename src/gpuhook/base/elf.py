"""The little that gpuhook needs to know of a shared library. The file may be hostile."""

import os

from .linux import StructError, unpack_from

PT_LOAD, PT_DYNAMIC, PT_NOTE = 1, 2, 4
DT_NEEDED, DT_STRTAB, DT_SONAME = 1, 5, 14
MAX_SEGMENT = 1 << 16
MAX_SEGMENTS = 64

# (ELF machine, 64-bit): the flags under which glibc's loader looks such a library up.
CACHE_FLAGS = {
    (62, True): 0x0303,  # x86-64
    (3, False): 0x0003,  # i386
    (183, True): 0x0A03,  # arm64
}
RUNS_HERE = (0x0303, 0x0003) if os.uname().machine == "x86_64" else (0x0A03,)


class Library:
    def __init__(self, flags: int, *, wide: bool) -> None:
        self.flags = flags
        self.wide = wide  # 64-bit
        self.soname = ""
        self.needed: list[str] = []
        self.notes: dict[bytes, bytes] = {}  # by owner


def read(fd: int, *, only_soname: bool = False) -> Library | None:
    """None unless `fd` is a little-endian ELF file for a machine that we know."""
    try:
        return _read(fd, (DT_SONAME,) if only_soname else (DT_SONAME, DT_NEEDED))
    except StructError, OverflowError, OSError:
        return None


def _read(fd: int, tags: tuple[int, ...]) -> Library | None:
    header = os.pread(fd, 64, 0)
    wide = header[4:5] == b"\2"
    flags = CACHE_FLAGS.get((unpack_from("<H", header, 18)[0], wide))
    if header[:4] != b"\x7fELF" or header[5:6] != b"\1" or flags is None:
        return None
    table_at, size, count = unpack_from("<32xQ14xHH" if wide else "<28xI10xHH", header)
    count = min(count, MAX_SEGMENTS)
    table = os.pread(fd, size * count, table_at)
    layout = "<I4xQQ8xQ" if wide else "<III4xI"  # type, offset, address, size in the file
    segments = [unpack_from(layout, table, size * index) for index in range(count)]
    library = Library(flags, wide=wide)
    for kind, offset, _, length in segments:
        if kind == PT_DYNAMIC:
            _read_names(fd, library, os.pread(fd, min(length, MAX_SEGMENT), offset), segments, tags)
        elif kind == PT_NOTE and DT_NEEDED in tags:
            _read_notes(library, os.pread(fd, min(length, MAX_SEGMENT), offset))
    return library


def _read_names(
    fd: int, library: Library, data: bytes, segments: list[tuple[int, ...]], wanted: tuple[int, ...]
) -> None:
    word, size = ("Q", 16) if library.wide else ("I", 8)
    words = unpack_from(f"<{len(data) // size * 2}{word}", data)
    tags = list(zip(words[::2], words[1::2], strict=True))
    strings = dict(tags).get(DT_STRTAB, 0)
    for kind, offset, start, length in segments:
        if kind == PT_LOAD and start <= strings < start + length:
            for tag, value in tags:
                if tag in wanted:
                    raw = os.pread(fd, 256, strings - start + offset + value)
                    name = raw.partition(b"\0")[0].decode(errors="replace")
                    if tag == DT_SONAME:
                        library.soname = name
                    else:
                        library.needed.append(name)
            return


def _read_notes(library: Library, data: bytes) -> None:
    at = 0
    while at + 12 <= len(data):
        owner_size, size = unpack_from("<II", data, at)
        body = at + 12 + (owner_size + 3) // 4 * 4
        owner = data[at + 12 : at + 12 + owner_size].rstrip(b"\0")
        library.notes[owner] = data[body : body + size].rstrip(b"\0")
        at = body + (size + 3) // 4 * 4

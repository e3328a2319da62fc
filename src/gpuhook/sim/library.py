"""Real, loadable, empty shared libraries, made without a compiler."""

import os
from struct import pack

MACHINES = {"x86_64": 62, "aarch64": 183}
I386 = 3


def shared_object(
    soname: str, needed: tuple[str, ...] = (), machine: int = 0, note: bytes = b""
) -> bytes:
    """`note` becomes the text of an NVIDIA note, as in CUDA's compatibility libraries."""
    machine = machine or MACHINES[os.uname().machine]
    wide = machine != I386
    word = "Q" if wide else "I"
    symbol_size = 24 if wide else 16
    hash_at, symbols_at, dynamic_at = 0x180, 0x1A0, 0x1C0

    names = [name.encode() + b"\0" for name in (soname, *needed)]
    offsets = [1 + sum(map(len, names[:index])) for index in range(len(names))]
    strings = b"\0" + b"".join(names)
    strings += bytes(-len(strings) % 8)
    strings_at = dynamic_at + (len(names) + 6) * 16
    tags = [(14, offsets[0]), *((1, offset) for offset in offsets[1:])]  # SONAME, NEEDED
    tags += [(4, hash_at), (5, strings_at), (6, symbols_at), (10, len(strings)), (11, symbol_size)]
    dynamic = b"".join(pack(f"<2{word}", *tag) for tag in (*tags, (0, 0)))
    notes = note and pack("<III20s", 19, len(note), 1, b"NVIDIA Corporation") + note
    notes += bytes(-len(notes) % 4)
    notes_at = strings_at + len(strings)

    def segment(kind: int, at: int, size: int, align: int) -> bytes:
        if wide:
            return pack("<II6Q", kind, 6, at, at, at, size, size, align)
        return pack("<8I", kind, at, at, at, size, size, 6, align)

    segments = [
        segment(1, 0, notes_at + len(notes), 0x10000),
        segment(2, dynamic_at, len(dynamic), 8),
        segment(0x6474E551, 0, 0, 16),  # no executable stack
        *([segment(4, notes_at, len(notes), 4)] if notes else []),
    ]
    size = 64 if wide else 52
    image = pack("<4s3B9x", b"\x7fELF", 2 if wide else 1, 1, 1)
    image += pack(f"<HHI3{word}I", 3, machine, 1, 0, size, 0, 0)
    image += pack("<6H", size, len(segments[0]), len(segments), 0, 0, 0) + b"".join(segments)
    image = image.ljust(hash_at, b"\0") + pack("<4I", 1, 1, 0, 0)
    image = (image.ljust(dynamic_at, b"\0") + dynamic).ljust(strings_at, b"\0")
    return image + strings + notes

"""glibc's /etc/ld.so.cache: look names up in it, and merge entries into it.

The file is a header, a sorted table of 24-byte entries, strings, and an optional extension.
A merge keeps the image's bytes and only moves them, so its cost hardly depends on their number.
"""

import os

from .linux import pack, pack_into, unpack_from

MAGIC = b"glibc-ld.so.cache1.1"
OLD_MAGIC = b"ld.so-1.7.0"
EXTENSION_MAGIC = 0xEAA42174
HWCAPS_SECTION = 1
HEADER = 48
ENTRY = 24
LITTLE_ENDIAN = 2
EMPTY = MAGIC + bytes(HEADER - len(MAGIC))
MAX_ALIKE = 64  # entries of one name: a few architectures times a few hwcaps

# glibc compares C chars, which are signed on x86 alone.
_SIGN = 256 if os.uname().machine == "x86_64" else 0
_SPECIAL = bytes.maketrans(b"123456789" + bytes(range(128, 256)), b"0" * 137)


def sort_key(name: bytes) -> list[int]:
    """Orders names as glibc does: runs of digits by value, and above any other character."""
    plain = max(0, name.translate(_SPECIAL).find(b"0"))  # most of a name needs no loop
    key = list(name[:plain])
    in_number = False
    for byte in name[plain:]:
        if not 48 <= byte <= 57:
            key.append(byte if byte < 128 else byte - _SIGN)
        elif in_number:
            key[-1] = (key[-1] - 256) * 10 + byte - 48 + 256
        else:
            key.append(byte - 48 + 256)
        in_number = 48 <= byte <= 57
    key.append(0)
    return key


class Cache:
    """A file that the loader would reject counts as empty, as it does for the loader."""

    def __init__(self, data: bytes) -> None:
        self.skipped = 0
        if data.startswith(OLD_MAGIC) and len(data) >= 16:
            # Before glibc 2.32 an older table comes first, which no loader since 2.2 reads.
            count = unpack_from("<I", data, 12)[0]
            self.skipped = (16 + 12 * count + 7) // 8 * 8
            newer = data[self.skipped :]
            data = newer if newer.startswith(MAGIC) else _from_old_table(data, count)
        count = unpack_from("<I", data, 20)[0] if len(data) >= HEADER else 0
        if not data.startswith(MAGIC) or HEADER + ENTRY * count > len(data):
            data, count = EMPTY, 0
        self.data = data
        self.count: int = count
        self._keys: dict[int, list[int]] = {}

    def _string(self, offset: int, limit: int) -> bytes:
        return self.data[offset : offset + limit].partition(b"\0")[0]

    def _entry(self, index: int) -> tuple[int, ...]:
        return unpack_from("<III", self.data, HEADER + ENTRY * index)  # flags, name, path

    def _path(self, index: int) -> str:
        return os.fsdecode(self._string(self._entry(index)[2], 4096))

    def _key(self, index: int) -> list[int]:
        if index not in self._keys:
            self._keys[index] = sort_key(self._string(self._entry(index)[1], 256))
        return self._keys[index]

    def _span(self, key: list[int], low: int = 0) -> range:
        """Where the entries with `key` are, or would go. The table is in descending order."""
        high = self.count
        if low < high and self._key(low) <= key:  # our names come in runs that share a gap
            high = low
        while low < high:
            middle = (low + high) // 2
            if self._key(middle) > key:
                low = middle + 1
            else:
                high = middle
        while high < min(self.count, low + MAX_ALIKE) and self._key(high) == key:
            high += 1
        return range(low, high)

    def lookup(self, name: str) -> list[str]:
        return [self._path(index) for index in self._span(sort_key(os.fsencode(name)))]

    def has_folder(self, folder: str) -> bool:
        """Whether it lists a library there. A cache says /lib where others say /usr/lib."""
        spellings = (folder, folder.removeprefix("/usr"))
        return any(b"\0%b/lib" % os.fsencode(path) in self.data for path in spellings)

    def merged(
        self, entries: list[tuple[str, int, str]], outdated: list[str]
    ) -> tuple[bytes, dict[str, str]]:
        """The file with `entries` (name, flags, path) in place of any of that name and flags,
        and without the `outdated` paths; and for each of our paths, the one that it displaced."""
        wanted: dict[str, dict[int, str]] = {path.rpartition("/")[2]: {} for path in outdated}
        for name, flags, path in entries:
            wanted.setdefault(name, {}).setdefault(flags, path)
        # A cache says /lib where we said /usr/lib.
        gone = {path.removeprefix("/usr") for path in outdated}
        displaced: dict[str, str] = {}
        strings_at = HEADER + ENTRY * self.count
        strings = bytearray(self.data[strings_at:])
        table = bytearray()  # its offsets are right for the old layout until they are shifted
        taken = 0
        for key, name in sorted(((sort_key(os.fsencode(n)), n) for n in wanted), reverse=True):
            span = self._span(key, taken)
            table += self.data[HEADER + ENTRY * taken : HEADER + ENTRY * span.start]
            for flags, path in sorted(wanted[name].items(), reverse=True):
                path_at = strings_at + len(strings) + 1
                strings += b"\0%b\0" % os.fsencode(path)
                name_at = strings_at + len(strings)
                strings += os.fsencode(name) + b"\0"
                table += pack("<III12x", flags, name_at, path_at)
            for index in span:
                flags, theirs = self._entry(index)[0], self._path(index)
                if flags in wanted[name]:
                    displaced.setdefault(wanted[name][flags], theirs)
                elif theirs.removeprefix("/usr") not in gone:
                    table += self.data[HEADER + ENTRY * index : HEADER + ENTRY * (index + 1)]
            taken = span.stop
        table += self.data[HEADER + ENTRY * taken : strings_at]

        count = len(table) // ENTRY
        table_end = max(HEADER + len(table), strings_at)  # strings only ever move up
        shift = table_end - strings_at
        # One addition of two long integers shifts both offsets of every entry.
        total = int.from_bytes(table, "little")
        total += int.from_bytes(pack("<4xII12x", shift, shift) * count, "little")
        shifted = total.to_bytes(len(table) + 1, "little")[:-1]
        header = MAGIC + pack("<IIB19x", count, len(strings), LITTLE_ENDIAN)
        result = bytearray((header + shifted).ljust(table_end, b"\0")) + strings
        self._move_extension(result, strings_at, shift)
        return bytes(result), displaced

    def _move_extension(self, result: bytearray, strings_at: int, shift: int) -> None:
        """The extension names the glibc-hwcaps folders. Its offsets count from the file's start."""
        old = unpack_from("<I", self.data, 32)[0] - self.skipped
        if not strings_at <= old <= len(self.data) - 8:
            return
        magic, sections = unpack_from("<II", self.data, old)
        if magic != EXTENSION_MAGIC or sections > 16 or old + 8 + 16 * sections > len(self.data):
            return
        for section in range(old + 8, old + 8 + 16 * sections, 16):
            tag, _, start, size = unpack_from("<4I", self.data, section)
            start -= self.skipped
            if not strings_at <= start <= len(self.data) - size:
                return
            pack_into("<I", result, section + 8 + shift, start + shift)
            if tag == HWCAPS_SECTION:
                for at in range(start, start + min(size, 4096) - 3, 4):
                    name = unpack_from("<I", self.data, at)[0]
                    pack_into("<I", result, at + shift, (name + shift) & 0xFFFFFFFF)
        pack_into("<I", result, 32, old + shift)


def _from_old_table(data: bytes, count: int) -> bytes:
    """What `ldconfig -c old` writes, in today's format."""
    if 16 + 12 * count > len(data):
        return EMPTY
    base = HEADER + ENTRY * count
    rows = (unpack_from("<III", data, 16 + 12 * index) for index in range(count))
    table = b"".join(
        pack("<III12x", flags, (base + name) & 0xFFFFFFFF, (base + path) & 0xFFFFFFFF)
        for flags, name, path in rows
    )
    return MAGIC + pack("<I24x", count) + table + data[16 + 12 * count :]

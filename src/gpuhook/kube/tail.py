"""Follow the log. Hooks are processes of their own, so that is where their verdicts are."""

import os
from collections.abc import Iterator

from ..base import files
from ..host import history


class Tail:
    def __init__(self, path: str) -> None:
        info = files.stat(path)
        self._read_to = (info.st_ino, info.st_size) if info else (0, 0)

    def entries(self, path: str) -> Iterator[history.Entry]:
        """Those since the last time, also where the log has rotated since."""
        inode, offset = self._read_to
        for name in filter(os.path.isfile, (f"{path}.1", path)):
            with open(name, "rb") as file:
                info = os.fstat(file.fileno())
                if info.st_ino != inode and name != path:
                    continue
                end = file.seek(offset if info.st_ino == inode and offset <= info.st_size else 0)
                self._read_to = (info.st_ino, end)
                for line in (line for line in file if line.endswith(b"\n")):
                    self._read_to = (info.st_ino, end := end + len(line))
                    yield from history.parse([line])

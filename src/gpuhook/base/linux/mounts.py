"""mount(2), for the commands that build a world of their own."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import MS_PRIVATE, libc

MS_BIND, MS_REC, MNT_DETACH = 1 << 12, 1 << 14, 2


def mount(
    source: str | Path, target: str | Path, kind: str = "", flags: int = 0, data: str = ""
) -> None:
    words = (os.fsencode(source), os.fsencode(target), kind.encode())
    libc("mount", *words, flags, data.encode() or None)


@contextmanager
def mounted(
    source: str | Path, target: str | Path, kind: str = "", data: str = ""
) -> Iterator[None]:
    """A file system of `kind`, or else a bind."""
    mount(source, target, kind, 0 if kind else MS_BIND | MS_REC, data)
    try:
        yield
    finally:
        libc("umount2", os.fsencode(target), MNT_DETACH)


@contextmanager
def scratch(prefix: str) -> Iterator[Path]:
    """A tmpfs that only this process and its children see."""
    with tempfile.TemporaryDirectory(prefix=prefix) as folder:
        os.unshare(os.CLONE_NEWNS)
        mount("none", "/", flags=MS_REC | MS_PRIVATE)
        with mounted("tmpfs", folder, "tmpfs", "mode=755"):
            yield Path(folder).resolve()

"""Small file operations on the host."""

import posix
lazy from typing import Self


class Descriptor(int):
    """A file descriptor that `with` closes."""

    def __enter__(self) -> int:
        return int(self)

    def __exit__(self, *_: object) -> None:
        posix.close(self)


class Owner:
    """Closes, when it ends, each descriptor that it was given."""

    def __init__(self) -> None:
        self._owned: list[int] = []

    def __enter__(self) -> Self:
        return self

    def close(self, *_: object) -> None:
        while self._owned:
            posix.close(self._owned.pop())

    __exit__ = close

    def own(self, fd: int) -> int:
        self._owned.append(fd)
        return fd


def read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def text(path: str) -> str:
    """The file's text, or "" where it is missing or unreadable, as procfs files can be."""
    try:
        return read(path).decode(errors="replace")
    except OSError:
        return ""


def names(folder: str) -> list[str]:
    try:
        return sorted(posix.listdir(folder))
    except OSError:
        return []


def stat(path: str, *, follow_links: bool = True) -> posix.stat_result | None:
    try:
        return posix.stat(path, follow_symlinks=follow_links)
    except OSError:
        return None


def device(info: posix.stat_result | None) -> tuple[int, int] | None:
    """A character device's numbers."""
    if info and info.st_mode & 0o170000 == 0o020000:
        return posix.major(info.st_rdev), posix.minor(info.st_rdev)
    return None


def stamp(path: str) -> list[int] | None:
    """A value that changes when the file, or the folder's list of names, does."""
    info = stat(path)
    return [info.st_dev, info.st_ino, info.st_size, info.st_ctime_ns] if info else None


def remove(path: str, dir_fd: int | None = None) -> None:
    try:
        posix.unlink(path, dir_fd=dir_fd)
    except FileNotFoundError:
        pass


def make(path: str, mode: int, dir_fd: int) -> None:
    """An empty folder or file, by the type in `mode`, unless something is there."""
    try:
        (posix.mkdir if mode & 0o040000 else posix.mknod)(path, mode & 0o7777, dir_fd=dir_fd)
    except FileExistsError:
        pass


def create(path: str, data: bytes, mode: int, dir_fd: int | None = None) -> None:
    """Write a new file, never through a link."""
    fd = posix.open(path, posix.O_WRONLY | posix.O_CREAT | posix.O_EXCL, mode, dir_fd=dir_fd)
    with Descriptor(fd):
        while data:
            data = data[posix.write(fd, data) :]


def replace(
    path: str,
    data: bytes,
    mode: int = 0o644,
    dir_fd: int | None = None,
    like: posix.stat_result | None = None,
) -> None:
    """Put `data` at `path` in one step, with the owner and mode of `like` if given."""
    draft = f"{path}.{posix.urandom(4).hex()}.tmp"
    try:
        create(draft, data, mode, dir_fd)
        if like:
            posix.chown(draft, like.st_uid, like.st_gid, dir_fd=dir_fd)
            posix.chmod(draft, like.st_mode & 0o7777, dir_fd=dir_fd)
        posix.rename(draft, path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    except BaseException:
        remove(draft, dir_fd)
        raise

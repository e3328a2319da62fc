"""System calls that `os` lacks, under the kernel's names, raising as `os` does.

The numbers from 424 up are the same on every architecture.
"""

import os

from .. import cpython, files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from struct import error as StructError
    from struct import pack, pack_into, unpack_from

    __all__ = ["StructError", "pack", "pack_into", "unpack_from"]
else:
    pack, pack_into, unpack_from, StructError = cpython.module(
        "_struct", "struct", "pack", "pack_into", "unpack_from", "error"
    )

CLONE_NEWCGROUP = 0x02000000  # `os` lacks it in a Python that was built for an old glibc
RESOLVE_NO_XDEV = 0x01
RESOLVE_NO_MAGICLINKS = 0x02
RESOLVE_NO_SYMLINKS = 0x04
RESOLVE_IN_ROOT = 0x10
MOUNT_ATTR_RDONLY = 0x1
MOUNT_ATTR_NOSUID = 0x2
MOUNT_ATTR_NODEV = 0x4
MOUNT_ATTR_NOEXEC = 0x8
MS_PRIVATE = 1 << 18
AT_FDCWD = -100
AT_EMPTY_PATH = 0x1000
AT_RECURSIVE = 0x8000


_libc = cpython.Libc()
_syscall = _libc.function("syscall")
address = _libc.address  # of a bytearray: valid for as long as the caller keeps that


def _error(what: str) -> OSError:
    number = _libc.errno()
    return OSError(number, os.strerror(number), what)


def _words(arguments: tuple[int | bytes | None, ...]) -> list[object]:
    return [_libc.long(word) if type(word) is int else word for word in arguments]


def syscall(what: str, number: int, *arguments: int | bytes | None) -> int:
    result = _syscall(*_words((number, *arguments)))
    if result < 0:
        raise _error(what)
    return result


def libc(name: str, *arguments: int | bytes | None) -> None:
    """Call a function that returns an int, -1 for failure."""
    if _libc.function(name)(*_words(arguments)) & 0xFFFFFFFF == 0xFFFFFFFF:
        raise _error(name)


def flock(fd: int) -> None:
    """Wait for an exclusive lock. `import fcntl` would cost more than all our uses of it."""
    try:
        libc("flock", fd, 2)
    except OSError:  # some network file systems have no locks on folders
        pass


def memfd_create(name: str, *, inheritable: bool = False) -> int:
    """`os` lacks this and the next in a Python that was built for an old glibc."""
    number = 319 if os.uname().machine == "x86_64" else 279
    return syscall("memfd_create", number, name.encode(), int(not inheritable))


def pidfd_open(pid: int) -> int:
    return syscall("pidfd_open", 434, pid, 0)


def pidfd_send_signal(process: int, number: int) -> None:
    syscall("pidfd_send_signal", 424, process, int(number), None, 0)


def openat2(folder: int, path: str, flags: int, resolve: int) -> int:
    how = pack("QQQ", flags | os.O_CLOEXEC, 0, resolve | RESOLVE_NO_MAGICLINKS)
    for _ in range(100):  # EAGAIN: a mount or rename anywhere on the host raced with a ".."
        try:
            return syscall(path, 437, folder, os.fsencode(path), how, len(how))
        except BlockingIOError:
            pass
    raise _error(path)


def open_tree(path: str, folder: int = AT_FDCWD, *, recursive: bool = False) -> int:
    """A bind mount of `path` that is not yet attached anywhere."""
    clone, no_follow = 0x1, 0x100
    flags = clone | no_follow | AT_EMPTY_PATH | os.O_CLOEXEC | (AT_RECURSIVE if recursive else 0)
    return syscall(path, 428, folder, os.fsencode(path), flags)


def move_mount(mount: int, folder: int, name: str = "") -> None:
    """Attach `mount` at `name` in `folder`, or at `folder` itself."""
    from_empty, to_empty = 0x04, 0x40
    flags = from_empty | (0 if name else to_empty)
    syscall(f"mount {name}".strip(), 429, mount, b"", folder, os.fsencode(name), flags)


def mount_setattr(mount: int, attributes: int, clear: int = 0) -> None:
    """Set `attributes` on a mount and those below it, and end their propagation."""
    request = pack("QQQQ", attributes, clear, MS_PRIVATE, 0)
    syscall("mount_setattr", 442, mount, b"", AT_EMPTY_PATH | AT_RECURSIVE, request, len(request))


def exchange(one: str, other: str, folder: int) -> None:
    libc("renameat2", folder, os.fsencode(one), folder, os.fsencode(other), 0x2)


def umount(name: str, folder: int) -> bool:
    """Whether something was mounted there. It changes the working folder, for want of umountat."""
    detach, no_follow = 0x2, 0x8
    os.fchdir(folder)
    return not _libc.function("umount2")(os.fsencode(name), detach | no_follow) & 0xFFFFFFFF


def share_descriptors(one: int, other: int) -> bool:
    """Whether two threads have one table of them."""
    kcmp, of_files = 312 if os.uname().machine == "x86_64" else 272, 2
    return not _syscall(*_words((kcmp, one, other, of_files, 0, 0)))


def fsmount(kind: str, options: dict[str, str]) -> int:
    """A new file system that is not yet attached anywhere."""
    cloexec, set_string, create = 1, 1, 6
    with files.Descriptor(syscall(f"mount {kind}", 430, kind.encode(), cloexec)) as context:
        for key, value in {"source": "gpuhook", **options}.items():
            what = f"mount {kind} -o {key}={value}"
            syscall(what, 431, context, set_string, key.encode(), value.encode(), 0)
        syscall(f"mount {kind}", 431, context, create, None, None, 0)
        return syscall(f"mount {kind}", 432, context, cloexec, MOUNT_ATTR_NOSUID)


def _stat_field(pid: int | str, number: int) -> int:
    """A field of /proc/PID/stat, numbered as in proc(5); 0 where the process has ended."""
    fields = files.text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return int(fields[number - 3]) if fields and fields[0] != "Z" else 0


def parent(pid: int | str) -> int:
    """The parent's pid in /proc, which is the host's even for a createContainer hook."""
    return _stat_field(pid, 4)


def started(pid: int) -> int:
    """With the pid, this names one process for as long as the machine runs."""
    return _stat_field(pid, 22)


def is_sys_admin(pid: int) -> bool:
    """Whether CAP_SYS_ADMIN is in that process's bounding set."""
    words = files.text(f"/proc/{pid}/status").partition("CapBnd:")[2].split()
    return bool(words and int(words[0], 16) >> 21 & 1)


def mount_points(pid: int) -> set[str]:
    rows = map(str.split, files.text(f"/proc/{pid}/mountinfo").splitlines())
    return {row[4].replace("\\040", " ") for row in rows}

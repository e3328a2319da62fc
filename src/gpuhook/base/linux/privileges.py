"""Give up what the hook does not need, before it touches the image."""

from .. import files
from . import libc, pack

DAC_OVERRIDE, SETGID, SETUID, NET_ADMIN, SYS_CHROOT, SYS_ADMIN, MKNOD = 1, 6, 7, 12, 18, 21, 27
NEEDED = (
    SYS_ADMIN,  # mounts, setns and bpf
    SYS_CHROOT,  # setns into a mount namespace
    NET_ADMIN,  # bpf asks for it to list a cgroup's filters
    MKNOD,
    DAC_OVERRIDE,  # an image's folders may belong to anyone
)
SET_PDEATHSIG, SET_DUMPABLE, SET_SECUREBITS, SET_NO_NEW_PRIVS = 1, 4, 28, 38
NO_SETUID_FIXUP = 1 << 2
SIGKILL = 9
CAPABILITY_VERSION_3 = 0x20080522


def confine(*, as_other_user: bool) -> None:
    keep = sum(1 << bit for bit in NEEDED + ((SETUID, SETGID) if as_other_user else ()))
    _prctl(SET_NO_NEW_PRIVS, 1)  # so no exec can bring the rest back
    if as_other_user:
        _prctl(SET_SECUREBITS, NO_SETUID_FIXUP)  # else a change of fsuid drops two of NEEDED
    with open("/proc/self/status", "rb") as status:
        keep &= int(status.read().partition(b"CapPrm:")[2].split()[0], 16)
    libc("capset", pack("II", CAPABILITY_VERSION_3, 0), pack("6I", keep, keep, 0, 0, 0, 0))
    _shield()


def is_sys_admin(pid: int) -> bool:
    """Whether CAP_SYS_ADMIN is in its bounding set."""
    words = files.text(f"/proc/{pid}/status").partition("CapBnd:")[2].split()
    return bool(words and int(words[0], 16) >> SYS_ADMIN & 1)


def set_file_owner(uid: int, gid: int) -> None:
    """Whose the files that we create from now on will be."""
    libc("setfsgid", gid)
    libc("setfsuid", uid)
    _shield()  # any change of credentials resets it


def _shield() -> None:
    _prctl(SET_DUMPABLE, 0)
    end_with_parent()


def end_with_parent() -> None:
    _prctl(SET_PDEATHSIG, SIGKILL)


def _prctl(option: int, value: int) -> None:
    libc("prctl", option, value, 0, 0, 0)

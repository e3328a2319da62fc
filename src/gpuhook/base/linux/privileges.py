"""Give up what the hook does not need, before it touches the image."""

import prctl

from . import libc

NEEDED = {
    prctl.CAP_SYS_ADMIN,  # mounts, setns and bpf
    prctl.CAP_SYS_CHROOT,  # setns into a mount namespace
    prctl.CAP_NET_ADMIN,  # bpf asks for it to list a cgroup's filters
    prctl.CAP_MKNOD,
    prctl.CAP_DAC_OVERRIDE,  # an image's folders may belong to anyone
}
SIGKILL = 9


def confine(*, as_other_user: bool) -> None:
    keep = NEEDED | ({prctl.CAP_SETUID, prctl.CAP_SETGID} if as_other_user else set())
    prctl.set_no_new_privs(1)  # so no exec can bring the rest back
    if as_other_user:
        prctl.securebits.no_setuid_fixup = True  # else a change of fsuid drops two of NEEDED
    prctl.set_caps(
        (list(set(prctl.ALL_CAPS) - keep), prctl.ALL_FLAGS, False),
        (list(keep), prctl.CAP_INHERITABLE, False),
    )
    _shield()


def set_file_owner(uid: int, gid: int) -> None:
    """Whose the files that we create from now on will be."""
    libc("setfsgid", gid)
    libc("setfsuid", uid)
    _shield()  # any change of credentials resets it


def _shield() -> None:
    prctl.set_dumpable(False)
    end_with_parent()


def end_with_parent() -> None:
    prctl.set_pdeathsig(SIGKILL)

"""Give up what the hook does not need, before it touches the image."""

import _signal

import prctl

from . import libc

NEEDED = (
    prctl.CAP_SYS_ADMIN,  # mounts, setns and bpf
    prctl.CAP_SYS_CHROOT,  # setns into a mount namespace
    prctl.CAP_NET_ADMIN,  # bpf asks for it to list a cgroup's filters
    prctl.CAP_MKNOD,
    prctl.CAP_DAC_OVERRIDE,  # an image's folders may belong to anyone
)
TO_ACT_AS_ANOTHER_USER = (prctl.CAP_SETUID, prctl.CAP_SETGID)


def confine(as_other_user: bool) -> None:
    keep = NEEDED + (TO_ACT_AS_ANOTHER_USER if as_other_user else ())
    prctl.set_no_new_privs(1)
    if as_other_user:
        prctl.securebits.no_setuid_fixup = True  # else a change of fsuid drops two of NEEDED
    # One call for all three sets. With no_new_privs, no exec can bring the rest back.
    unwanted = [number for number in prctl.ALL_CAPS if number not in keep]
    prctl.set_caps((unwanted, list(prctl.ALL_FLAGS), False))
    _shield()


def set_file_owner(uid: int, gid: int) -> None:
    """Whose the files that we create from now on will be."""
    libc("setfsgid", gid)
    libc("setfsuid", uid)
    _shield()  # any change of credentials resets it


def _shield() -> None:
    prctl.set_dumpable(0)
    prctl.set_pdeathsig(_signal.SIGKILL)

"""Where a hook's message must go, for the container's owner to see it."""

import posix

from ..base import files
from .bundle import State

DEV_NULL = (1, 3)


def borrow(state: State) -> None:
    """crun gives a hook /dev/null, but engines show what crun itself has written.

    It comes first, since it needs capabilities that we give up.
    """
    if state.is_cruns and files.device(files.stat("/proc/self/fd/2")) == DEV_NULL:
        parent = files.text("/proc/self/status").partition("\nPPid:")[2].split()[0]
        flags = posix.O_WRONLY | posix.O_APPEND | posix.O_NONBLOCK | posix.O_NOCTTY
        try:
            with files.Descriptor(posix.open(f"/proc/{parent}/fd/2", flags)) as theirs:
                posix.dup2(theirs, 2)
        except OSError:
            pass

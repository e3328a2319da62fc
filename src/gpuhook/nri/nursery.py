"""A small process beside the plugin that forks its standbys: one for each line of input.

It moves to the engine's cgroups, where hooks run too. A container's mounts are charged to whoever
made them for as long as it runs, and must not count against the plugin's memory limit.
"""

import contextlib
import gc
import os
import sys

from ..admin import standby
from ..apply.cgroup import group
from ..base import linux
from ..oci.entry import has_shell
from ..vendors import identity  # noqa: F401
from ..vendors.nvidia import compat, features  # noqa: F401


def main() -> None:
    """It ends at once where a standby could not do as the hook does."""
    engine, plugin = int(sys.argv[1]), linux.pidfd_open(os.getppid())
    if not (standby.is_like(engine) and has_shell()):
        return
    group.join_those_of(engine)
    standby.load()
    gc.freeze()  # else a collection in a child would copy all our pages
    for line in sys.stdin:
        standby.fork(line.strip(), plugin)
        _reap(os.WNOHANG)
    _reap(0)  # one that is at work would end with us


def _reap(options: int) -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, options)[0]:
            pass

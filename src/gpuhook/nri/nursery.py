"""A small process beside the plugin. For each line of its input it opens a door to a standby.

It forks one only when a shell has come, so containers that are never started cost no memory. And
it moves to the engine's cgroups, where hooks run too: a container's mounts are charged to whoever
made them for as long as it runs, and must not count against the plugin's memory limit.
"""

import contextlib
import gc
import os
import select
import signal
import sys
import time

from ..admin import standby
from ..admin.standby import Door
from ..apply.cgroup import group
from ..oci.entry import has_shell
from ..vendors import identity  # noqa: F401 - these three are for the standbys
from ..vendors.nvidia import compat, features  # noqa: F401

MAX_DOORS = 256
ORDERS = 0


def main() -> None:
    """It ends at once, with the reason, where a standby could not do as the hook does."""
    try:
        if not has_shell():
            sys.exit("/bin/sh is not dash, bash or busybox")
        if not standby.is_like(engine := int(sys.argv[1])):
            sys.exit("the engine has other namespaces, capabilities or another SELinux type")
        group.join_those_of(engine)
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}")
    standby.load()
    gc.freeze()  # else a collection in a child would copy all our pages
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    _keep_doors()
    with contextlib.suppress(ChildProcessError):
        os.wait()  # for all: one that is at work would end with us


def _keep_doors() -> None:
    doors: dict[int, Door] = {}  # the oldest first
    unread, is_open = b"", True
    while is_open or doors:
        oldest = next(iter(doors.values()), None)
        left = oldest.until - time.monotonic() if oldest else None
        if oldest and (not is_open or len(doors) > MAX_DOORS or (left or 0) <= 0):
            with doors.pop(oldest.ask) as door:
                door.take_down()
            continue
        for fd in select.select([*doors, ORDERS], [], [], left)[0]:
            if fd != ORDERS:
                with doors.pop(fd) as door:
                    _fork(door, list(doors.values()))
                continue
            is_open = bool(data := os.read(ORDERS, 4096))
            *folders, unread = (unread + data).split(b"\n")
            for folder in folders:
                with contextlib.suppress(OSError):  # the hook does without
                    door = Door(folder.decode())
                    doors[door.ask] = door


def _fork(door: Door, others: list[Door]) -> None:
    try:
        if os.fork():
            return
    except OSError:
        return door.take_down()
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for other in others:
            other.close()  # else its shell would not learn of its own standby's end
        door.take_down()
        standby.serve(door)
    finally:
        os._exit(0)

"""A process that has loaded the hook's code already, and does one start's work in its place.

Starting an interpreter and importing take longer than that work. The shim and the NRI plugin know
of a start before its hook runs, so they have a standby ready. Their hook entry is a few lines of
shell (`entry.HAND_OVER`) that hand over to it, and run the hook itself where there is none.
"""

import os
import select
import sys
import time

from ..base import deadline, fastjson, files, linux
from ..host import Host
from ..host.store import Store
from ..oci import bundle
from ..oci.entry import STAGES, has_shell

PREFIX = "standby-"
WAIT_SECONDS = 30


def place(store: Store, name: str) -> str:
    return f"{store.folder}/{PREFIX}{name}"


class Door(files.Owner):
    """A folder with two FIFOs: the shell writes its pid to `ask`, and reads `answer`."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.until = time.monotonic() + WAIT_SECONDS
        self._folder, self._aside = folder, f"{folder}.{os.getpid()}"
        try:
            os.mkdir(self._aside, 0o700)
            self.ask, self.answer = self._fifo("ask"), self._fifo("answer")
            os.rename(self._aside, folder)  # which fails where another waits for the same bundle
        except OSError:
            self.close()
            _remove(self._aside)
            raise

    def _fifo(self, name: str) -> int:
        os.mkfifo(f"{self._aside}/{name}", 0o600)
        return self.own(os.open(f"{self._aside}/{name}", os.O_RDWR))

    def take_down(self) -> None:
        """A shell that has come through already is still heard."""
        try:
            os.rename(self._folder, self._aside)
        except OSError:  # someone has cleared /run/gpuhook
            pass
        _remove(self._aside)


def _remove(folder: str) -> None:
    try:
        for name in ("ask", "answer", "turn"):  # the turn last, so that no second shell takes it
            files.remove(f"{folder}/{name}")
        os.rmdir(folder)
    except OSError:
        pass


def sweep(above: str) -> None:
    """The doors of processes that were killed."""
    for folder in (f"{above}/{name}" for name in files.names(above) if name.startswith(PREFIX)):
        if (info := files.stat(folder)) and info.st_mtime < time.time() - 2 * WAIT_SECONDS:
            _remove(folder)


def load() -> None:
    """What a usual start imports."""
    from ..apply.cgroup import systemd, v1, v2  # noqa: F401
    from ..host import records  # noqa: F401
    from ..vendors import dispatch  # noqa: F401
    from ..vendors.nvidia import planning  # noqa: F401
    from . import start  # noqa: F401

    fastjson.loads(b"0")  # which loads the parser


def serve(door: Door) -> None:
    """Once a shell has asked. This process is of no use afterwards."""
    from . import start

    deadline.arm()
    if not is_like(shell := int(os.read(door.ask, 32))):
        return
    _take(f"/proc/{shell}/fd/5", os.O_RDONLY, 0)
    _take(f"/proc/{shell}/fd/2", os.O_WRONLY | os.O_APPEND | os.O_NOCTTY, 2)
    os.write(door.answer, b"taken\n")  # until here, our end only makes the shell run the hook
    state = None
    try:
        state = bundle.read_state()
        state.hook = shell
        spec = bundle.load(state.config_path)
    except Exception as error:
        status = start.without_spec(error, STAGES[0], state)
    else:
        status = start.serve(STAGES[0], state, spec)
    os.close(2)  # the runtime reads it to its end
    os.write(door.answer, b"%d\n" % status)


def _take(path: str, flags: int, fd: int) -> None:
    with files.Descriptor(os.open(path, flags)) as opened:
        os.dup2(opened, fd)


def is_like(pid: int) -> bool:
    """Whether that process sees what we see, and may do what we may."""
    return _standing(pid) == _standing("self")


def _standing(pid: int | str) -> list[object]:
    links = [os.readlink(f"/proc/{pid}/ns/{kind}") for kind in ("mnt", "pid", "user", "cgroup")]
    status = files.text(f"/proc/{pid}/status").splitlines()
    limits = [line for line in status if line.startswith(("Uid:", "CapEff:", "Seccomp:"))]
    selinux_type = files.text(f"/proc/{pid}/attr/current").split(":")[2:3]
    return [links, limits, selinux_type]


def place_for_bundle(config_path: str, host: Host) -> str:
    """The same at each start. Empty where a fork of this shim could not do as the hook does."""
    has_streams = all(_is_inherited(fd) for fd in (0, 1, 2))  # else they may be files of ours
    if host.rootless or sys.getfilesystemencoding() != "utf-8" or not (has_streams and has_shell()):
        return ""
    stamp = files.stamp(os.path.dirname(config_path) or ".")
    return place(host.store, "{}-{}".format(*stamp)) if stamp and host.store.prepare() else ""


def leave_behind(folder: str) -> None:
    """For the shim, which becomes the runtime. The standby waits for as long as that runs.

    It is no child of the runtime's: crun would miss its hook's end, if both ended at once.
    """
    try:
        with files.Descriptor(linux.pidfd_open(os.getpid())) as runtime:
            if not (between := os.fork()):
                try:
                    if not os.fork():
                        _wait_and_serve(folder, runtime)
                finally:
                    os._exit(0)
            os.waitpid(between, 0)
    except OSError:  # the hook does without
        pass


def _wait_and_serve(folder: str, runtime: int) -> None:
    _let_go()
    sweep(os.path.dirname(folder))
    door = Door(folder)
    try:
        load()
        is_asked = door.ask in select.select([door.ask, runtime], [], [], WAIT_SECONDS)[0]
    finally:
        door.take_down()
    if is_asked:
        serve(door)


def _let_go() -> None:
    """Of all that the engine gave the runtime: it waits until its pipes are closed."""
    null = os.open("/dev/null", os.O_RDWR)
    for fd in filter(_is_inherited, map(int, os.listdir("/proc/self/fd"))):
        os.dup2(null, fd)


def _is_inherited(fd: int) -> bool:
    return bool(files.stat(f"/proc/self/fd/{fd}")) and os.get_inheritable(fd)

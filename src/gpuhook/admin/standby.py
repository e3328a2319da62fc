"""A process that has loaded the hook's code already, and does one start's work in its place.

Starting an interpreter and importing take longer than that work. The shim and the NRI plugin know
of a start before its hook runs, so they fork a standby. Their hook entry is a few lines of shell
that hand over to it, and run the hook itself where there is none.
"""

import os
import select
import time

from ..base import deadline, files, linux
from ..host.store import Store
from ..oci import bundle
from ..oci.entry import STAGES

PREFIX = "standby-"
WAIT_SECONDS = 20


def place(store: Store, name: str) -> str:
    return f"{store.folder}/{PREFIX}{name}"


def load() -> None:
    """What a usual start imports."""
    from ..apply.cgroup import systemd, v1, v2  # noqa: F401
    from ..host import records  # noqa: F401
    from ..vendors import dispatch  # noqa: F401
    from ..vendors.nvidia import planning  # noqa: F401
    from . import start  # noqa: F401


def leave_behind(folder: str) -> None:
    """For the shim, which becomes the runtime.

    The standby is no child of that: crun would miss its hook's end, if both ended at once.
    """
    with files.Descriptor(linux.pidfd_open(os.getpid())) as runtime:
        try:
            if not (between := os.fork()):
                try:
                    fork(folder, runtime)
                finally:
                    os._exit(0)
            os.waitpid(between, 0)
        except OSError:  # the hook does without
            pass


def fork(folder: str, owner: int) -> None:
    """It waits at `folder` for as long as the process of the descriptor `owner` runs."""
    if not os.fork():
        try:
            _let_go(owner)
            _wait_and_serve(folder, owner)
        finally:
            os._exit(0)


def _let_go(kept: int) -> None:
    """Engines wait until the pipes that they gave a runtime are closed."""
    deadline.disarm()
    null = os.open("/dev/null", os.O_RDWR)
    for name in os.listdir("/proc/self/fd"):
        # The packages keep their modules' file open.
        if int(name) not in (kept, null) and (int(name) < 3 or _is_inherited(int(name))):
            os.dup2(null, int(name))


def _is_inherited(fd: int) -> bool:
    try:
        return os.get_inheritable(fd)
    except OSError:
        return False


def _wait_and_serve(folder: str, owner: int) -> None:
    draft = f"{folder}.{os.getpid()}"
    os.mkdir(draft, 0o700)
    try:
        ask, answer = (_fifo(f"{draft}/{name}") for name in ("ask", "answer"))
        os.rename(draft, folder)  # which fails where another waits for the same bundle
        try:
            load()
            _sweep(os.path.dirname(folder))
            is_asked = ask in select.select([ask, owner], [], [], WAIT_SECONDS)[0]
        finally:
            os.rename(folder, draft)
    finally:
        _remove(draft)
    if is_asked and is_like(hook := int(os.read(ask, 32))):
        deadline.arm()
        _take(f"/proc/{hook}/fd/5", os.O_RDONLY, 0)
        _take(f"/proc/{hook}/fd/2", os.O_WRONLY | os.O_APPEND | os.O_NOCTTY, 2)
        os.write(answer, b"taken\n")  # until here, our end only makes the shell run the hook
        status = _serve(hook)
        os.close(2)  # the runtime reads it to its end
        os.write(answer, b"%d\n" % status)


def _take(path: str, flags: int, fd: int) -> None:
    with files.Descriptor(os.open(path, flags)) as opened:
        os.dup2(opened, fd)


def _serve(hook: int) -> int:
    from . import start

    state = None
    try:
        state = bundle.read_state()
        state.hook = hook
        spec = bundle.load(state.config_path)
    except Exception as error:
        return start.without_spec(error, STAGES[0], state)
    return start.serve(STAGES[0], state, spec)


def is_like(pid: int) -> bool:
    """Whether that process sees what we see, and may do what we may."""
    return _standing(pid) == _standing("self")


def _standing(pid: int | str) -> list[object]:
    links = [os.readlink(f"/proc/{pid}/ns/{kind}") for kind in ("mnt", "pid", "user", "cgroup")]
    status = files.text(f"/proc/{pid}/status").splitlines()
    limits = [line for line in status if line.startswith(("Uid:", "CapEff:", "Seccomp:"))]
    selinux_type = files.text(f"/proc/{pid}/attr/current").split(":")[2:3]
    return [links, limits, selinux_type]


def _fifo(path: str) -> int:
    os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR)


def _remove(folder: str) -> None:
    for name in ("ask", "answer", "turn"):  # the turn last, so that no second hook takes it
        files.remove(f"{folder}/{name}")
    try:
        os.rmdir(folder)
    except OSError:
        pass


def _sweep(above: str) -> None:
    """The folders of standbys that were killed."""
    for folder in (f"{above}/{name}" for name in files.names(above) if name.startswith(PREFIX)):
        if (info := files.stat(folder)) and info.st_mtime < time.time() - 3 * WAIT_SECONDS:
            _remove(folder)

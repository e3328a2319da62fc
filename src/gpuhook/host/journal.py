"""The decision log: one JSON object a line, in a file that rotates itself.

A log that cannot be written never stops a container.
"""

import posix
import time
lazy import fcntl

from ..base import deadline, fastjson, faults, files
from ..model.errors import explain
from . import LAST_SECONDS, Host
lazy from ..model.decision import Decision
lazy from ..model.shapes import Labels
lazy from ..model.spec import Spec

MAX_BYTES = 8 << 20  # and as much again in the previous file
TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"


def path(host: Host) -> str:
    return f"{host.store.folder}.log" if host.is_users() else host.prefix + host.settings.log_file


def requests_of(decision: Decision | None) -> list[object]:
    """A line stays short whatever a pod asks for."""
    verdicts = decision.summary() if decision else []
    return [{**one, "ids": [name[:80] for name in one["ids"][:64]]} for one in verdicts]


class Journal(files.Owner):
    """One container's lines, without the 40 ms that importing structlog takes."""

    def __init__(self, host: Host, container: str | None, spec: Spec | None) -> None:
        super().__init__()
        pod, name = (spec.pod, spec.name) if spec else (None, None)
        self.labels: Labels = {"container": container, "pod": pod, "name": name}
        if spec and spec.pod_uid:
            self.labels["pod_uid"] = spec.pod_uid
        self._path = path(host)
        self._fd: int | None = None

    def open(self) -> None:
        flags = posix.O_WRONLY | posix.O_APPEND | posix.O_CREAT | posix.O_NONBLOCK
        try:
            if self._fd is None:
                self._fd = self.own(posix.open(self._path, flags | posix.O_NOFOLLOW, 0o640))
        except OSError:
            pass

    def write(self, event: str, level: str, **fields: object) -> None:
        now = time.strftime(TIME_FORMAT, time.gmtime())
        stamp = {"event": event, "level": level, "timestamp": now}
        self.append(fastjson.dumps({**self.labels, **fields, **stamp}))

    def ignored(self, decision: Decision) -> None:
        for request, why in decision.ignored():
            fields = {"source": request.source, "request": str(request), "reason": why.text}
            self.write("ignored", "warning", **fields, code=why.code, blanket=request.is_blanket())

    def fault(self, error: BaseException, decision: Decision | None, *, refused: bool) -> None:
        event, level = ("refused", "error") if refused else ("skipped", "warning")
        self.write(event, level, **faults.fields(error), requests=requests_of(decision))

    def failed(
        self, error: BaseException, decision: Decision | None = None, *, refused: bool
    ) -> None:
        """A process's last words. A refusal goes to stderr too, for the container's owner."""
        deadline.arm(LAST_SECONDS)  # whatever broke the start may hang these too
        try:
            self.fault(error, decision, refused=refused)
        except deadline.Timeout:
            pass
        deadline.disarm()
        try:
            if refused:
                posix.write(2, f"gpuhook: {explain(error)}\n".encode())
        except OSError:
            pass

    def append(self, line: bytes) -> None:
        self.open()
        try:
            if self._fd is not None:
                posix.write(self._fd, line + b"\n")
                if posix.fstat(self._fd).st_size > MAX_BYTES:
                    self._rotate(self._fd)
        except OSError, ImportError:
            pass

    def _rotate(self, fd: int) -> None:
        # Else a second writer would move the fresh file over the one just put aside.
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if posix.fstat(fd).st_ino == posix.stat(self._path).st_ino:
            posix.rename(self._path, f"{self._path}.1")

"""What each running container was granted, for `status` and `repair`."""

import os
import time
lazy from typing import NotRequired, TypedDict

from ..base import files
from ..base.linux import started
from .store import Store

TYPE_CHECKING = False
if TYPE_CHECKING:

    class StoredCgroup(TypedDict):
        path: str
        own: int
        unit: str

    class Labels(TypedDict):
        container: str | None
        pod: str | None
        name: str | None
        pod_uid: NotRequired[str]  # with it, `pod` is the engine's own word

    class Record(Labels):
        """As it is stored. Release 0.1 wrote none of the keys that are not required."""

        source: str
        gpus: list[str]
        ids: NotRequired[list[list[str]]]  # each GPU's vendor and lasting id
        nodes: dict[str, list[int]]
        majors: dict[str, int]  # by driver
        pid: int
        started: int
        cgroup: StoredCgroup | None
        cgroup_id: int | None
        is_daemon: NotRequired[bool]  # it sees every GPU, and was allocated none
        outdated: NotRequired[str]  # what has been logged of that


PREFIX = "container-"


def add(store: Store, record: Record) -> bool:
    sweep(store, hasty=True)
    return store.put(f"{PREFIX}{record['pid']}", record)


def labels(record: Record) -> dict[str, object]:
    return {k: v for k, v in record.items() if k in ("container", "pod", "name", "pod_uid")}


def running(store: Store) -> list[Record]:
    pids = filter(None, map(_pid_of, files.names(store.folder)))
    return [record for pid in pids if (record := of(int(pid), store))]


def of(pid: int, store: Store) -> Record | None:
    record: Record = store.get(f"{PREFIX}{pid}")
    return record if isinstance(record, dict) and "pid" in record and is_running(record) else None


def is_running(record: Record) -> bool:
    return started(record["pid"]) == record["started"]


def sweep(store: Store, *, hasty: bool = False) -> None:
    """Drop what ended containers and killed hooks left. No poststop hook is needed, or trusted.

    A start is `hasty`: it reads no file for each running container, and so overlooks zombies.
    """
    for name in files.names(store.folder):
        path = f"{store.folder}/{name}"
        try:
            pid = _pid_of(name)
            ended = pid and not (os.access(f"/proc/{pid}", os.F_OK) if hasty else started(int(pid)))
            if ended or (name.endswith(".tmp") and os.stat(path).st_mtime < time.time() - 60):
                os.unlink(path)
        except OSError:
            pass


def _pid_of(name: str) -> str:
    pid = name.removeprefix(PREFIX)
    return pid if pid != name and pid.isdigit() else ""

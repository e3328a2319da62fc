"""What each running container was granted, for `status` and `repair`."""

import os
import time

from . import files
from .cgroup import Cgroup
from .fastjson import Json
from .linux import started
from .store import Store

PREFIX = "container-"


def add(store: Store, pid: int, fields: Json, group: Cgroup | None) -> bool:
    sweep(store)
    record = fields | {
        "pid": pid,
        "started": started(pid),
        "cgroup": group and {"path": group.path, "own": group.own, "unit": group.unit},
        "cgroup_id": group and group.identity(),
    }
    return store.put(f"{PREFIX}{pid}", record)


def running(store: Store) -> list[Json]:
    records = [store.get(name) for name in files.names(store.folder) if _pid_of(name)]
    return [
        record
        for record in records
        if isinstance(record, dict) and "pid" in record and is_running(record)
    ]


def of(pid: int, store: Store) -> Json:
    record = store.get(f"{PREFIX}{int(pid)}")
    return record if isinstance(record, dict) and "pid" in record and is_running(record) else None


def is_running(record: Json) -> bool:
    return bool(started(record["pid"]) == record["started"])


def sweep(store: Store) -> None:
    """Drop what ended containers and killed hooks left. No poststop hook is needed, or trusted."""
    for name in files.names(store.folder):
        path = f"{store.folder}/{name}"
        try:
            ended = (pid := _pid_of(name)) and not started(int(pid))
            if ended or (name.endswith(".tmp") and os.stat(path).st_mtime < time.time() - 60):
                os.unlink(path)
        except OSError:
            pass


def _pid_of(name: str) -> str:
    pid = name.removeprefix(PREFIX)
    return pid if pid != name and pid.isdigit() else ""

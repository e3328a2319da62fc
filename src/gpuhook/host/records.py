"""What each running container was granted, for `status` and `repair`."""

import os
import time

from ..base import files
from ..base.linux import started
from .store import Store
lazy from ..model.shapes import Record

PREFIX = "container-"
LOCK = "grants"  # held by whoever changes a running container's
PLUGIN = "nri.json"  # the pid and the start of the NRI plugin that is connected, if one is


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


def has_plugin(store: Store) -> bool:
    return bool((plugin := store.get(PLUGIN)) and is_running(plugin))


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

"""The containers that run on this host, whichever engine has started them."""

import os
from itertools import pairwise
from typing import NamedTuple

from ..base import files, linux


class Running(NamedTuple):
    id: str
    pid: int
    bundle: str
    runtime: str  # the program, where the engine tells it


def containers() -> list[Running]:
    """They are found through their monitors: conmon, or containerd's shim."""
    found, folders = {}, set()
    for pid in filter(str.isdigit, files.names("/proc")):
        name = files.text(f"/proc/{pid}/comm").strip()
        # Any container can start a process of such a name, but not in the host's root.
        if name not in ("conmon", "containerd-shim") or not _is_hosts(pid):
            continue
        if name == "conmon":
            options = dict(pairwise(files.text(f"/proc/{pid}/cmdline").split("\0")))
            if "--exec" not in options and {"-c", "-p", "-b", "-r"} <= options.keys():
                found[options["-b"]] = (options["-c"], options["-p"], options["-r"])
        else:  # one shim serves a pod, from the first of its bundles
            folders.add(os.path.dirname(os.path.realpath(f"/proc/{pid}/cwd")))
    for path in (f"{folder}/{name}" for folder in folders for name in files.names(folder)):
        found[path] = (os.path.basename(path), f"{path}/init.pid", files.text(f"{path}/runtime"))
    return [
        Running(name, int(pid), path, runtime)
        for path, (name, pid_file, runtime) in sorted(found.items())
        if (pid := files.text(pid_file).strip()).isdigit() and linux.started(int(pid))
    ]


def _is_hosts(pid: str) -> bool:
    theirs, ours = (files.stamp(f"/proc/{whose}/root") for whose in (pid, "self"))
    return bool(theirs and ours) and theirs == ours

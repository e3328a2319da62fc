"""The containers that run on this host, whichever engine has started them."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from ..base import files, linux
from ..model.errors import Refusal, quoted
from . import bundle
from .owner import STATE_FILES


class Running(NamedTuple):
    id: str
    pid: int
    bundle: str
    runtime: str = ""  # the program, where the engine tells it
    name: str = ""  # podman's or Docker's


def containers() -> list[Running]:
    """This user's own. Any user could start a process that passes for a monitor."""
    found = {one.bundle: one for one in (*_by_state_files(), *_by_monitors())}
    return [one for _, one in sorted(found.items()) if linux.started(one.pid)]


def named(word: str) -> list[Running]:
    """By an engine's name, an id, a bundle's folder, or else the start of an id."""
    every, path = containers(), os.path.realpath(word)
    exact = [
        one for one in every if word in (one.id, one.name) or path == os.path.realpath(one.bundle)
    ]
    found = exact or [one for one in every if word[3:] and one.id.startswith(word)]
    if found[1:]:
        ids = ", ".join(one.id[:20] for one in found[:9])
        raise Refusal(f"{quoted(word)} is ambiguous", f"name one of {ids}")
    return found if word else []


def _by_state_files() -> Iterator[Running]:
    """Those of a runtime that is called by hand."""
    for top, file in ((f"/run/{name}", file) for name, file in STATE_FILES.items()):
        for name in files.names(top):
            with suppress(ValueError, LookupError):  # it is being made, or removed
                state = json.loads(files.text(f"{top}/{name}/{file}"))
                labels = dict(
                    x.partition("=")[::2] for x in state.get("config", {}).get("labels", ())
                )
                pid = state.get("pid") or state["init_process_pid"]
                if linux.started(pid) == state.get(
                    "process-start-time", state.get("init_process_start")
                ):
                    yield Running(name, pid, (labels or state)["bundle"])


def _by_monitors() -> Iterator[Running]:
    """conmon, and containerd's shim."""
    folders = set()
    for pid in filter(str.isdigit, files.names("/proc")):
        name = files.text(f"/proc/{pid}/comm").strip()
        if name == "containerd-shim" and _is_ours(pid):  # one serves a pod, from its first bundle
            folders.add(os.path.dirname(os.path.realpath(f"/proc/{pid}/cwd")))
        elif name == "conmon" and _is_ours(pid):
            o = dict(pairwise(files.text(f"/proc/{pid}/cmdline").split("\0")))
            if "--exec-process-spec" not in o and {"-c", "-p", "-b", "-r"} <= o.keys():
                yield Running(o["-c"], _pid(o["-p"]), o["-b"], o["-r"], o.get("-n", ""))
    for path in (f"{folder}/{name}" for folder in folders for name in files.names(folder)):
        facts = (path, files.text(f"{path}/runtime"), _dockers_name(f"{path}/config.json"))
        yield Running(os.path.basename(path), _pid(f"{path}/init.pid"), *facts)


def _pid(path: str) -> int:
    return int(text) if (text := files.text(path).strip()).isdigit() else 0


def _dockers_name(path: str) -> str:
    with suppress(Refusal, ValueError, LookupError):
        if bundle.is_dockers(path):
            return str(bundle.dockers_file(bundle.load(path), "config.v2.json")["Name"]).lstrip("/")
    return ""


def _is_ours(pid: str) -> bool:
    """A container can start a process of such a name too, but not in the host's root."""
    process, root = files.stat(f"/proc/{pid}"), files.stamp(f"/proc/{pid}/root")
    return bool(process and process.st_uid == os.geteuid()) and root == files.stamp("/")

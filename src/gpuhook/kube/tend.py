"""Make the node as the chart's values say, and keep it so.

Of two pods on a node the newer takes over, but only once its settings have proved usable. So a
mistake in them changes nothing, and its pod stays unready, which stops the rollout.
"""

import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from ..base import deadline, faults, files
from ..base.linux import forked
from ..base.programs import program
from ..core.admit import admit
from ..core.edits import marker
from ..host import Host
from ..host.logs import Log
from ..model.errors import Refusal, explain
from ..model.spec import Spec
from ..setup import links
from ..vendors import NVIDIA, inventory
from . import copies
from .engine import Engine

OURS = Path(sys.prefix).parent  # the copy that runs
STATE = OURS / "state.json"
SUPPLIED = Path(links.FOLDER, "supplied.json")  # the cdiHookPaths that we have made
SECONDS = 5
BY_CDI = "Or set the chart's engineHook=false, and allocate by CDI: see docs/fleet.md"


@dataclass
class Values:
    mode: str  # "hook" with engineHook, "audit" with auditOnly, or else "plugin"
    cdi_hooks: list[Path]
    monitor: int  # the engine's process above our container


@dataclass
class State:
    fault: str = "the node has not been looked at yet"
    is_active: bool = False
    needs_nri: bool = True


def state() -> State:
    return State(**json.loads(files.text(str(STATE)) or "{}"))


def forever(values: Values, log: Log) -> None:
    engine, now = Engine.above(values.monitor), State()
    while True:
        os.utime(OURS)
        try:
            _tend(values, engine, now, log)
            now.fault = ""
        except Exception as error:
            if explain(error) != now.fault:
                log.error("not served", **faults.fields(error))
            now.fault = explain(error)
        files.replace(str(STATE), json.dumps(vars(now)).encode())
        time.sleep(SECONDS)


def _tend(values: Values, engine: Engine, now: State, log: Log) -> None:
    if values.mode != "audit":
        forked.call("serve GPUs with these settings", _try_settings)
    before = copies.active(OURS.parent)
    # At first; and later where the pod that took over from us has gone, as in a rollback.
    if not now.is_active or not (before and copies.has_pod(before)):
        if before and before.exists():
            os.utime(before)
        links.point(OURS.parent / copies.ACTIVE, str(OURS))
        if values.mode == "hook":
            links.renew()
        now.is_active = True
    if copies.active(OURS.parent) != OURS:
        return
    names = [] if values.mode == "audit" else values.cdi_hooks
    _supply(names)
    has_gpu = inventory.has_gpu(Host.real())
    now.needs_nri = has_gpu and values.mode == "plugin" and not names
    if values.mode != "hook":
        engine.unregister(log)
    elif has_gpu:
        try:
            engine.register(log)
        except (Refusal, OSError) as error:
            raise Refusal(
                f"{engine.name} cannot be made to call gpuhook",
                f"{explain(error)}. {BY_CDI}",
                "engine",
            ) from None
    copies.remove_others(OURS)


def _try_settings() -> None:
    """A driver that is not loaded yet, or is broken whatever we set, is no fault of theirs."""
    deadline.arm()
    host = Host.real()
    if error := host.settings.error:
        raise Refusal("they are broken", error)
    if host.settings.driver_root or host.settings.library_dirs:
        refusal = admit(Spec([], [marker(NVIDIA.name, "none")]), host).refusal
        if refusal and refusal.code == "driver-files":
            raise refusal


def _supply(names: list[Path]) -> None:
    """Lead each free name to our CDI hook, and take back the names that are no longer wanted."""
    target, made = program("gpuhook-cdi-hook"), json.loads(files.text(str(SUPPLIED)) or "[]")
    for name in dict.fromkeys([*names, *map(Path, made)]):
        is_ours = name.is_symlink() and any(map(copies.NAMES.fullmatch, name.readlink().parts))
        try:
            if name not in names and is_ours:
                name.unlink()
            elif name in names and (is_ours or not name.exists()):
                links.point(name, target)
        except OSError as error:
            cause = f"cannot make the host's {name}: {error.strerror}"
            raise Refusal(cause, "name another path in the chart's cdiHookPaths") from None
    if made != list(map(str, names)):
        SUPPLIED.parent.mkdir(parents=True, exist_ok=True)
        files.replace(str(SUPPLIED), json.dumps(list(map(str, names))).encode())


def leave() -> None:
    """At the end of a pod that only audits. If it is the node's last, no copy stays."""
    until = time.monotonic() + 1.5 * copies.GRACE_SECONDS
    while copies.active(OURS.parent) == OURS and copies.others(OURS) and time.monotonic() < until:
        copies.remove_others(OURS)
        time.sleep(0.5)
    if copies.active(OURS.parent) == OURS:
        if not state().is_active or state().fault:  # the engine may still name this copy
            return
        (OURS.parent / copies.ACTIVE).unlink()
    copies.remove(OURS)

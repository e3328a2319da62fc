"""Checks of CDI specs, ours and other tools'."""

import os
from collections.abc import Iterable
from pathlib import Path

from ...base import files
from ...base.fastjson import Json
from ...host import Host
from ...model.finding import Finding, Findings
from ...model.rules import Pair
from ...vendors import health, inventory
from .. import cdi
from ..engines.documents import dig

HOOK_REMEDY = "install gpuhook-toolkit-names, or list that path in the chart's cdiHookPaths"


def check(folders: Iterable[Path], host: Host) -> Findings:
    for path, spec in cdi.every(folders).items():
        is_ours = cdi.is_ours(path)
        if not (is_ours or health.hands_out_gpus(str(spec.get("kind")), str(spec))):
            continue
        again = (
            "run: gpuhook cdi generate" if is_ours else "have the tool that wrote it do so again"
        )
        again += f" --output {path}" * (is_ours and not path.name.startswith("gpuhook-"))
        devices = {str(dig(d, ["name"])): d for d in _listed(spec, ["devices"])}
        entries = [hook for part in (spec, *devices.values()) for hook in _edits(part, "hooks")]
        hooks = {str(dig(hook, ["path"])) for hook in entries}
        if missing := sorted(hook for hook in hooks if not os.access(hook, os.X_OK)):
            message = f"{path} calls {missing[0]}, which is missing, so its containers cannot start"
            yield Finding("cdi", "fail", message, again if is_ours else HOOK_REMEDY)
        if any(dig(h, ["hookName"]) == "createContainer" and not dig(h, ["env"]) for h in entries):
            message = f"{path} has a hook with no env, so runc can hand it an image's LD_PRELOAD"
            yield Finding("cdi", "fail", message, "remove it, then run: gpuhook cdi generate")
        if stale := _stale(spec, devices, host):
            yield Finding("cdi", "fail", f"{path} is stale: {stale}", again)
        if not is_ours:
            message = f"{path} hands out GPUs by CDI ({spec.get('kind')}), past gpuhook's policy"
            remedy = "if no plugin or DRA driver keeps it, remove it, then: gpuhook cdi generate"
            yield Finding("nvidia-toolkit", "warn", message, remedy)


def _stale(spec: Json, devices: dict[str, Json], host: Host) -> str:
    items = host.once("items", lambda: inventory.take(host, patient=False))
    for name, part in {"": spec, **devices}.items():
        if path := health.stale_node(name, _nodes(part), items, host):
            return f"{path} has another number now"
        for source in (str(dig(mount, ["hostPath"])) for mount in _edits(part, "mounts")):
            if not os.path.exists(source):
                return f"{source} is gone"
    return ""


def _nodes(part: Json) -> dict[str, Pair]:
    """Where a spec gives no numbers, engines take those of the host's node."""
    found = {}
    for node in _edits(part, "deviceNodes"):
        path, major = str(dig(node, ["path"])), dig(node, ["major"])
        on_host = None if major else files.stat(str(dig(node, ["hostPath"]) or path))
        if pair := (major, node.get("minor", 0)) if major else files.device(on_host):
            found[path] = pair
    return found


def _edits(part: Json, kind: str) -> list[Json]:
    return _listed(part, ["containerEdits", kind])


def _listed(data: Json, keys: list[str]) -> list[Json]:
    return value if isinstance(value := dig(data, keys), list) else []

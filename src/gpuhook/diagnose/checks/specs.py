"""Checks of CDI specs, ours and other tools'."""

import os
from collections.abc import Iterable
from pathlib import Path

from ...base import files
from ...host import Host
from ...model.cdi import ContainerEdits
from ...model.finding import Finding, Findings
from ...model.rules import Pair
from ...node import cdi
from ...vendors import health, inventory

HOOK_REMEDY = "install gpuhook-toolkit-names, or list that path in the chart's cdiHookPaths"


def check(folders: Iterable[Path], host: Host) -> Findings:
    for path, spec in cdi.every(folders).items():
        is_ours = cdi.is_ours(path)
        if not (is_ours or health.hands_out_gpus(spec.kind, str(spec))):
            continue
        again = (
            "run: gpuhook cdi generate" if is_ours else "have the tool that wrote it do so again"
        )
        again += f" --output {path}" * (is_ours and not path.name.startswith("gpuhook-"))
        parts = {"": spec.containerEdits} | {d.name: d.containerEdits for d in spec.devices}
        entries = [hook for part in parts.values() for hook in part.hooks or ()]
        hooks = {hook.path for hook in entries}
        if missing := sorted(hook for hook in hooks if not os.access(hook, os.X_OK)):
            message = f"{path} calls {missing[0]}, which is missing, so its containers cannot start"
            yield Finding("cdi", "fail", message, again if is_ours else HOOK_REMEDY)
        if any(hook.hookName == "createContainer" and not hook.env for hook in entries):
            message = f"{path} has a hook with no env, so runc can hand it an image's LD_PRELOAD"
            yield Finding("cdi", "fail", message, "remove it, then run: gpuhook cdi generate")
        if stale := _stale(parts, host):
            yield Finding("cdi", "fail", f"{path} is stale: {stale}", again)
        if not is_ours:
            message = f"{path} hands out GPUs by CDI ({spec.kind}), past gpuhook's policy"
            remedy = "if no plugin or DRA driver keeps it, remove it, then: gpuhook cdi generate"
            yield Finding("nvidia-toolkit", "warn", message, remedy)


def _stale(parts: dict[str, ContainerEdits], host: Host) -> str:
    items = host.once("items", lambda: inventory.take(host, patient=False))
    for name, part in parts.items():
        if path := health.stale_node(name, _nodes(part), items, host):
            return f"{path} has another number now"
        for source in (mount.hostPath for mount in part.mounts or ()):
            if source.startswith("/") and not os.path.exists(source):
                return f"{source} is gone"
    return ""


def _nodes(part: ContainerEdits) -> dict[str, Pair]:
    """Where a spec gives no numbers, engines take those of the host's node."""
    found = {}
    for node in part.deviceNodes or ():
        on_host = None if node.major else files.stat(node.hostPath or node.path)
        if pair := (node.major, node.minor) if node.major else files.device(on_host):
            found[node.path] = pair
    return found

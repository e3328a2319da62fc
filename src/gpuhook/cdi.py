"""CDI specs made from plans: the device rules, a marker for each device, and the hook."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from . import files, inventory, policy, request, start
from .bundle import Bundle
from .errors import Refusal
from .fastjson import Json
from .host import Host
from .installation import STAGES, hook_entry, is_our_hook
from .plan import Plan

FOLDERS = (Path("/etc/cdi"), Path("/var/run/cdi"))
# As with NVIDIA's own spec, a CDI device brings the whole driver.
NVIDIA_ENV = ["NVIDIA_VISIBLE_DEVICES=void", "NVIDIA_DRIVER_CAPABILITIES=all"]


def default_path(vendor: str) -> Path:
    """Below /run, because device numbers do not outlast a boot."""
    return FOLDERS[1] / f"gpuhook-{vendor}.json"


def specs(host: Host, patient: bool) -> dict[str, Json]:
    """A spec for each vendor that has a GPU here."""
    items = [item for item in inventory.take(host, patient) if item.usable]
    return {
        vendor: _spec(vendor, theirs, host)
        for vendor in request.VARIABLES
        if (theirs := [item for item in items if item.gpu.vendor == vendor])
    }


def _spec(vendor: str, items: list[inventory.Item], host: Host) -> Json:
    env = NVIDIA_ENV if vendor == "nvidia" else []

    def edits(ids: list[str]) -> Json:
        mounts = [request.marker(name, vendor) for name in ids]
        bundle = Bundle("", {"mounts": mounts, "process": {"env": env}})
        grant = policy.decide(bundle, request.read(bundle), host)
        plan = start.make_plan(bundle, grant, host)
        marker = {"hostPath": "/dev/null", "options": ["ro", "nosuid", "bind"]}
        return {
            "deviceNodes": [
                node
                for node in (_node(path, plan) for path in plan.nodes)
                if "hostPath" in node or node["path"] not in plan.optional_nodes
            ],
            "mounts": [marker | {"containerPath": mount["destination"]} for mount in mounts],
        }

    # Markers hold lasting ids, so the hook notices when the spec's numbers are outdated.
    members: dict[str, list[str]] = {}
    for item in items:
        for name in item.ids:
            if re.fullmatch(r"[\w.:-]+", name):
                members.setdefault(name, []).append(item.marker)
    members["all"] = ["all"]
    devices = [{"name": name, "containerEdits": edits(ids)} for name, ids in members.items()]
    common = {"env": env, "hooks": [{"hookName": STAGES[0], **hook_entry()}]}
    return {
        "cdiVersion": "0.5.0",
        "kind": f"{vendor}.com/gpu",
        "devices": devices,
        "containerEdits": {key: value for key, value in common.items() if value},
    }


def _node(path: str, plan: Plan) -> Json:
    major, minor = plan.nodes[path]
    node = {"path": path, "type": "c", "major": major, "minor": minor, "permissions": "rwm"}
    on_host = [root + path for root in plan.device_roots if Path(root + path).exists()]
    return node | {"fileMode": 0o666} | ({"hostPath": on_host[0]} if on_host else {})


def _read(path: Path) -> Json:
    """Empty for a file that engines would not take either."""
    import yaml

    try:
        text = path.read_bytes()
        spec = json.loads(text) if path.suffix == ".json" else yaml.load(text, yaml.CSafeLoader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return {}
    return spec if isinstance(spec, dict) else {}


def is_ours(path: Path) -> bool:
    try:
        return any(map(is_our_hook, json.loads(path.read_bytes())["containerEdits"]["hooks"]))
    except (OSError, ValueError, LookupError, TypeError):
        return False


def others(folders: Iterable[Path]) -> dict[Path, Json]:
    """Other tools' specs."""
    paths = (path for folder in folders for path in sorted(folder.glob("*")))
    return {p: _read(p) for p in paths if p.suffix in (".json", ".yaml") and not is_ours(p)}


def write(spec: Json, path: Path) -> bool:
    """Returns whether the file changed."""
    if path.suffix not in (".json", ".yaml"):  # JSON is YAML too
        raise Refusal(f"engines would ignore {path}", "end its name with .json")
    if path.exists() and not is_ours(path):
        raise Refusal(f"{path} was not written by gpuhook", "remove it, or choose another --output")
    if rivals := [
        p for p, other in others([path.parent]).items() if other.get("kind") == spec["kind"]
    ]:
        raise Refusal(
            f"{rivals[0]} defines {spec['kind']} too, and engines would then reject both",
            "remove it, and stop the tool that writes it (nvidia-cdi-refresh)",
        )
    text = json.dumps(spec, indent=2) + "\n"
    if files.text(str(path)) == text:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    files.replace(str(path), text.encode())
    return True

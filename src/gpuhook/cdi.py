"""CDI specs made from plans: the device rules, a marker for each device, and the hook."""

import json
import re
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

    # Markers hold lasting ids: with an outdated spec, the hook must not add a second GPU to the
    # one that the rules allow.
    members: dict[str, list[str]] = {}
    for item in items:
        for name in item.ids:
            if re.fullmatch(r"[\w.:-]+", name):
                members.setdefault(name, []).append(item.ids[-1])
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


def is_ours(path: Path) -> bool:
    try:
        return any(map(is_our_hook, json.loads(path.read_bytes())["containerEdits"]["hooks"]))
    except (OSError, ValueError, LookupError, TypeError):
        return False


def rivals(kind: str, folders: tuple[Path, ...] = FOLDERS) -> list[Path]:
    """Other tools' specs for the same devices."""
    declares = re.compile(rf"""kind["']?\s*:\s*["']?{re.escape(kind)}(?![\w.-])""")
    paths = (path for folder in folders for path in sorted(folder.glob("*")))
    return [
        path
        for path in paths
        if path.suffix in (".json", ".yaml")
        and declares.search(files.text(str(path)))
        and not is_ours(path)
    ]


def write(spec: Json, path: Path) -> bool:
    """Returns whether the file changed."""
    if path.suffix not in (".json", ".yaml"):  # JSON is YAML too
        raise Refusal(f"engines would ignore {path}", "end its name with .json")
    if path.exists() and not is_ours(path):
        raise Refusal(f"{path} was not written by gpuhook", "remove it, or choose another --output")
    if others := rivals(spec["kind"], (path.parent,)):
        raise Refusal(
            f"{others[0]} defines {spec['kind']} too, and engines would then reject both",
            "remove it, and stop the tool that writes it (nvidia-cdi-refresh)",
        )
    text = json.dumps(spec, indent=2) + "\n"
    if files.text(str(path)) == text:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    files.replace(str(path), text.encode())
    return True

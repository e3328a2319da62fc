"""CDI specs made from plans: the device rules, a marker for each device, and the hook."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from ..base import files
from ..base.fastjson import Json
from ..core import edits
from ..host import Host
from ..model.decision import Edits
from ..model.errors import Refusal
from ..model.spec import Spec
from ..oci.entry import STAGES, is_our_hook
from ..vendors import VENDORS, Vendor, inventory
from .prepare import admit_on_ready_host

MARKER_OPTIONS = ["ro", "nosuid", "bind"]
FOLDERS = (Path("/etc/cdi"), Path("/var/run/cdi"))


def default_path(vendor: str) -> Path:
    """Below /run, because device numbers do not outlast a boot."""
    return FOLDERS[1] / f"gpuhook-{vendor}.json"


def specs(host: Host, *, patient: bool) -> dict[str, Json]:
    """A spec for each vendor that has a GPU here."""
    items = [item for item in inventory.take(host, patient=patient) if item.numbers]
    return {
        name: _spec(vendor, theirs, host)
        for name, vendor in VENDORS.items()
        if (theirs := [item for item in items if item.gpu.vendor == name])
    }


def _spec(vendor: Vendor, items: list[inventory.Item], host: Host) -> Json:
    def edits_for(markers: tuple[str, ...]) -> Edits:
        spec = Spec(vendor.cdi_env, [edits.marker(vendor.name, marker) for marker in markers])
        decision = admit_on_ready_host(spec, host)
        if decision.refusal:
            raise decision.refusal
        return edits.of(decision, spec, host)

    # Markers hold lasting ids, so the hook notices when the spec's numbers are outdated.
    members: dict[str, tuple[str, ...]] = {}
    for item in items:
        for name in filter(re.compile(r"[\w.:-]+").fullmatch, item.ids):
            members[name] = (*members.get(name, ()), item.marker)
    members["all"] = ("all",)
    made = {markers: edits_for(markers) for markers in dict.fromkeys(members.values())}
    hooks = [{"hookName": STAGES[0], **hook} for hook in made["all",].hooks]
    common = {"env": vendor.cdi_env, "hooks": hooks}
    return {
        "cdiVersion": "0.5.0",
        "kind": vendor.cdi_kind,
        "devices": [{"name": n, "containerEdits": _device(made[m])} for n, m in members.items()],
        "containerEdits": {key: value for key, value in common.items() if value},
    }


def _device(made: Edits) -> Json:
    return {
        "deviceNodes": [
            {"path": path, "type": "c", "major": major, "minor": minor, "permissions": "rwm"}
            | {"fileMode": 0o666}
            | ({"hostPath": made.host_paths[path]} if path in made.host_paths else {})
            for path, (major, minor) in made.nodes.items()
        ],
        "mounts": [
            {"hostPath": m.source, "options": MARKER_OPTIONS, "containerPath": m.destination}
            for m in made.mounts
        ],
    }


def _read(path: Path) -> Json:
    """Empty for a file that engines would not take either."""
    import yaml

    try:
        text = path.read_bytes()
        spec = json.loads(text) if path.suffix == ".json" else yaml.load(text, yaml.CSafeLoader)
    except OSError, ValueError, RecursionError, yaml.YAMLError:
        return {}
    return spec if isinstance(spec, dict) else {}


def is_ours(path: Path) -> bool:
    try:
        return any(map(is_our_hook, json.loads(path.read_bytes())["containerEdits"]["hooks"]))
    except OSError, ValueError, LookupError, TypeError:
        return False


def every(folders: Iterable[Path]) -> dict[Path, Json]:
    paths = (path for folder in folders for path in sorted(folder.glob("*")))
    return {p: _read(p) for p in paths if p.suffix in (".json", ".yaml")}


def write(spec: Json, path: Path, *, take_over: bool = False) -> bool:
    """Returns whether the file changed. To `take_over` is to replace another tool's."""
    if path.suffix not in (".json", ".yaml"):  # JSON is YAML too
        raise Refusal(f"engines would ignore {path}", "end its name with .json")
    if path.exists() and not is_ours(path) and not take_over:
        raise Refusal(f"{path} was not written by gpuhook", "remove it, or choose another --output")
    beside = {p: s for p, s in every([path.parent]).items() if p != path}
    if rivals := [p for p, s in beside.items() if s.get("kind") == spec["kind"]]:
        cause = f"{rivals[0]} defines {spec['kind']} too, and engines would then reject both"
        raise Refusal(cause, "remove it, and stop the tool that writes it (nvidia-cdi-refresh)")
    text = json.dumps(spec, indent=2) + "\n"
    if files.text(str(path)) == text:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    files.replace(str(path), text.encode())
    return True

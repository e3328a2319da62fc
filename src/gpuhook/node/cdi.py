"""CDI specs made from plans: the device rules, a marker for each device, and the hook."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path

lazy import yaml
lazy from pydantic import TypeAdapter

from ..base import files
from ..core import edits
from ..host import Host
from ..model.cdi import CdiSpec, ContainerEdits, Device, Hook, Mount, Node
from ..model.decision import Edits
from ..model.errors import Refusal
from ..model.spec import CDI_HOME, Spec
from ..oci.entry import STAGES, is_our_hook
from ..start.prepare import admit_on_ready_host
from ..vendors import VENDORS, Vendor, inventory

BIND = ["ro", "nosuid", "nodev", "bind"]
FOLDERS = (Path("/etc/cdi"), Path("/var/run/cdi"))


def default_path(vendor: str) -> Path:
    """Below /run, because device numbers do not outlast a boot."""
    return FOLDERS[1] / f"gpuhook-{vendor}.json"


def specs(host: Host, *, patient: bool) -> dict[str, CdiSpec]:
    """A spec for each vendor that has a GPU here."""
    items = [
        item
        for item in inventory.take(host, patient=patient)
        if item.numbers and not item.is_reserved
    ]
    return {
        name: _spec(vendor, theirs, host)
        for name, vendor in VENDORS.items()
        if (theirs := [item for item in items if item.gpu.vendor == name])
    }


def refresh(host: Host, *, create: bool) -> Iterator[Path]:
    """Write each of our specs anew, with its kind and its choice of devices. Yields what changed.

    A spec stays while its driver is away, so that an engine still knows its devices.
    """
    paths = [path for folder in FOLDERS for path in sorted(folder.glob("*")) if is_ours(path)]
    fresh = specs(host, patient=False) if paths or create else {}
    for name, vendor in VENDORS.items():
        olds = {p: _read(p) for p in paths if f"{vendor.markers}/" in files.text(str(p))}
        if create and name in fresh and vendor.cdi_kind not in (old.kind for old in olds.values()):
            olds[default_path(name)] = fresh[name]
        for path, old in olds.items():
            names, new = {device.name for device in old.devices}, fresh.get(name, CdiSpec())
            if devices := [d for d in new.devices if "all" in names or d.name in names]:
                if write(replace(new, kind=old.kind, devices=devices), path):
                    yield path
            elif any(i.is_reserved and i.gpu.vendor == name for i in inventory.take(host)):
                path.unlink()  # else the engine would go on granting them
                yield path


def _spec(vendor: Vendor, items: list[inventory.Item], host: Host) -> CdiSpec:
    def edits_for(markers: tuple[str, ...]) -> Edits:
        spec = Spec(vendor.cdi_env, [edits.marker(vendor.name, marker) for marker in markers])
        spec.wants_files = markers == ("all",)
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
    hooks = [Hook(STAGES[0], **hook) for hook in made["all",].hooks]
    devices = [Device(name, _device(made[markers])) for name, markers in members.items()]
    # All lies on a tmpfs, so that no mount point is left in the image, or in a volume over /run.
    mounts = [Mount("tmpfs", CDI_HOME, ["nosuid", "nodev", "mode=755", "size=64k"], "tmpfs")]
    mounts += [Mount(file, f"{CDI_HOME}/{path}", BIND) for path, file in made["all",].files.items()]
    common = ContainerEdits(vendor.cdi_env, mounts=mounts, hooks=hooks)
    return CdiSpec("0.5.0", vendor.cdi_kind, devices, common)


def _device(made: Edits) -> ContainerEdits:
    nodes = [
        Node(path, "c", major, minor, "rwm", 0o666, made.host_paths.get(path, ""))
        for path, (major, minor) in made.nodes.items()
    ]
    mounts = [Mount(mount.source, CDI_HOME + mount.destination, BIND) for mount in made.mounts]
    return ContainerEdits(deviceNodes=nodes, mounts=mounts)


def to_text(spec: CdiSpec) -> str:
    """JSON, which is YAML too."""
    data = asdict(spec, dict_factory=lambda rows: {k: v for k, v in rows if v or v == 0})
    return json.dumps(data, indent=2) + "\n"


def _read(path: Path) -> CdiSpec:
    """Empty for a file that engines would not take either."""
    try:
        text = path.read_bytes()
        data = json.loads(text) if path.suffix == ".json" else yaml.load(text, yaml.CSafeLoader)
        return TypeAdapter(CdiSpec).validate_python(data)
    except OSError, ValueError, RecursionError, yaml.YAMLError:
        return CdiSpec()


def is_ours(path: Path) -> bool:
    try:
        return any(map(is_our_hook, json.loads(path.read_bytes())["containerEdits"]["hooks"]))
    except OSError, ValueError, LookupError, TypeError:
        return False


def every(folders: Iterable[Path], but: Path | None = None) -> dict[Path, CdiSpec]:
    paths = (path for folder in folders for path in sorted(folder.glob("*")))
    return {p: _read(p) for p in paths if p.suffix in (".json", ".yaml") and p != but}


def write(spec: CdiSpec, path: Path, *, take_over: bool = False) -> bool:
    """Returns whether the file changed. To `take_over` is to replace another tool's."""
    if path.suffix not in (".json", ".yaml"):
        raise Refusal(f"engines would ignore {path}", "end its name with .json")
    if path.exists() and not is_ours(path) and not take_over:
        raise Refusal(f"{path} was not written by gpuhook", "remove it, or choose another --output")
    beside = every([path.parent], but=path)
    if rivals := [p for p, s in beside.items() if s.kind == spec.kind]:
        cause = f"{rivals[0]} defines {spec.kind} too, and engines would then reject both"
        raise Refusal(cause, "remove it, and stop the tool that writes it (nvidia-cdi-refresh)")
    text = to_text(spec)
    if files.text(str(path)) == text:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    files.replace(str(path), text.encode())
    return True

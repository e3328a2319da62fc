"""CRI-O and podman, which read hooks from folders."""

from pathlib import Path

from ..errors import Refusal
from ..fastjson import Json
from ..installation import STAGES, hook_entry, is_our_hook
from .documents import Edit, dig, load, under

PACKAGED = "/usr/share/containers/oci/hooks.d"
LOCAL = "/etc/containers/oci/hooks.d"
NAME = "nvidia-gpu.json"
# Main files, drop-in folder, and the key that lists the hook folders.
LAYOUTS = {
    "crio": (["/etc/crio/crio.conf"], "/etc/crio/crio.conf.d", ["crio", "runtime", "hooks_dir"]),
    "podman": (
        ["/usr/share/containers/containers.conf", "/etc/containers/containers.conf"],
        "/etc/containers/containers.conf.d",
        ["engine", "hooks_dir"],
    ),
}


def definition(stage: str = STAGES[0]) -> Json:
    # `always`: hooks.d can match neither a mount's destination nor a variable.
    return {
        "version": "1.0.0",
        "hook": hook_entry(stage),
        "when": {"always": True},
        "stages": [stage],
    }


def settings(engine: str, root: Path) -> list[Json]:
    """The engine's settings files, in the order in which they apply."""
    mains, drop_ins, _ = LAYOUTS[engine]
    pattern = "*.conf" if engine == "podman" else "*"
    paths = [under(root, path) for path in mains] + sorted(under(root, drop_ins).glob(pattern))
    return [load(path) for path in paths if path.is_file()]


def last(engine: str, root: Path, keys: list[str]) -> Json:
    values = [dig(data, keys) for data in settings(engine, root)]
    return next((value for value in reversed(values) if value is not None), None)


def folders(engine: str, root: Path) -> list[str]:
    listed = last(engine, root, LAYOUTS[engine][2])
    return [PACKAGED] if listed is None else [path for path in listed if isinstance(path, str)]


def hooks(engine: str, root: Path) -> dict[Path, Json]:
    """The hooks in force. A later folder's file hides an earlier one of the same name."""
    paths = {
        p.name: p for f in folders(engine, root) for p in sorted(under(root, f).glob("*.json"))
    }
    found = {}
    for path in paths.values():
        try:
            hook = load(path).get("hook")
        except Refusal:
            continue
        found[path] = hook if isinstance(hook, dict) else {"path": hook}
    return found


def is_registered(engine: str, root: Path) -> bool:
    return any(map(is_our_hook, hooks(engine, root).values()))


def edits(engine: str, root: Path) -> list[Edit]:
    ours = under(root, f"{LOCAL}/{NAME}")
    if is_registered(engine, root) and ours not in hooks(engine, root):
        return []  # by the package
    if ours.exists() and not is_our_hook(load(ours).get("hook")):
        raise Refusal(f"{ours} is another tool's hook", "remove or rename it")
    changes = [Edit(f"{LOCAL}/{NAME}", [key], value) for key, value in definition().items()]
    if LOCAL not in (listed := folders(engine, root)):
        _, drop_ins, keys = LAYOUTS[engine]
        changes.append(Edit(f"{drop_ins}/zz-gpuhook.conf", keys, [*listed, LOCAL]))  # read last
    return changes

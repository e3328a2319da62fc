"""Take back what `setup` changed, and leave what others have changed since.

For each file the record has its text `before` and `after`, and `values`: the keys that were set,
the last first, each with its old value and (since release 0.2) its new one.
"""

from ...base.fastjson import Json
from ...oci.entry import STAGES, is_our_hook
from . import containerd, docker, hooks_d
from .documents import Edit, Root, dig, edited, parse

FOLDER = "/var/lib/gpuhook"
FRAME = ("runtime_type", "version")  # whatever else is in their table needs them
Record = dict[str, Json]


def path_of(engine: str) -> str:
    return f"{FOLDER}/undo-{engine}.json"


def plan(engine: str, root: Root) -> None:
    record: Record = root.load(path_of(engine))
    for path, entry in reversed(record.items()):
        text = root.text(path)
        if text is None:
            continue
        rows = [
            row for row in entry["values"] if not _is_needed(row[0], row[1], path, engine, root)
        ]
        if text == entry["after"] and rows == entry["values"]:
            root.texts[path] = entry["before"]
        elif path == containerd.BASE_SPEC:  # someone has made it their own
            root.texts[path] = _take_back(path, text, ["hooks", STAGES[0]], None, None)
        else:
            root.texts[path] = _revert(path, text, entry, rows)
    if record:
        root.texts[path_of(engine)] = None


def _is_needed(keys: list[str], old: Json, path: str, engine: str, root: Root) -> bool:
    """Whether others have come to rely on this setting of ours."""
    reason = ""
    if keys[-1:] == ["base_runtime_spec"]:
        ours = root.load(path_of(engine)).get(containerd.BASE_SPEC)
        if ours and root.stored(containerd.BASE_SPEC) not in (None, ours["after"]):
            reason = f"{containerd.BASE_SPEC} has been changed"
    elif keys[-1:] == ["hooks_dir"]:
        since = root.real(path_of(engine)).stat().st_ctime
        hooks = (p for p in root.matching(f"{hooks_d.LOCAL}/*.json") if hooks_d.NAME not in p)
        if added := [hook for hook in hooks if root.real(hook).stat().st_ctime >= since]:
            reason = f"{added[0]} has been added"
    elif engine == "docker" and keys[0] == "runtimes" and old is None:
        count = docker.users(keys[1], root, path)
        reason = f"{count} containers were created with that runtime" if count else ""
    if reason:
        root.remarks.append(f"{'.'.join(keys[-2:])} stays in {path}: {reason}.")
    return bool(reason)


def _revert(path: str, text: str, entry: Json, rows: list[Json]) -> str:
    if "{{" in text and path.endswith(".tmpl"):  # ours is its first line
        ours = next(row[2] for row in rows if not row[0]).partition("\n")[0]
        return text.replace(f"{ours}\n", "", 1)
    before, after = parse(path, entry["before"]), parse(path, entry["after"])
    rows = [row for row in rows if row[0]]
    for keys, old, *new in sorted(rows, key=lambda r: (r[0][-1] in FRAME, r[0] == ["version"])):
        rest = dict(dig(parse(path, text), keys[:-1]) or {})
        rest.pop(keys[-1], None)
        if keys[-1] not in FRAME or rest == (dig(before, keys[:-1]) or {}):
            text = _take_back(path, text, keys, old, new[0] if new else dig(after, keys))
        for depth in reversed(range(1, len(keys))):  # the tables that were made for it
            if dig(parse(path, text), keys[:depth]) == {} and dig(before, keys[:depth]) is None:
                text = edited(text, Edit(path, keys[:depth], None))
    return text


def _take_back(path: str, text: str, keys: list[str], old: Json, new: Json) -> str:
    now = dig(parse(path, text), keys)
    if now != new and isinstance(now, list):
        old = [item for item in now if not is_our_hook(item) and "/gpuhook/links/" not in str(item)]
    elif now != new and "gpuhook" not in str(now):
        return text
    return edited(text, Edit(path, keys, old))

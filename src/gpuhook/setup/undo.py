"""Take back what `setup` changed, and leave what others have changed since.

For each file the record has its text `before` and `after`, and `values`: the keys that were set,
the last first, each with its old value and (since release 0.2) its new one.
"""

from typing import TypedDict

from ..host.settings import IS_CHARTS
from ..model.errors import Refusal
from ..oci.entry import STAGES, is_our_hook
from ..vendors import RUNTIME_NAME
from . import containerd, docker, hooks_d, links
from .documents import Edit, Root, dig, edited, parse
from .facts import Options

FOLDER = "/var/lib/gpuhook"
FRAME = ("SystemdCgroup", "runtime_type", "version")  # whatever else is in their table needs them
HOOKS = ["hooks", STAGES[0]]
type Row = tuple[list[str], object, *tuple[object, ...]]


class Entry(TypedDict):
    before: str | None
    after: str | None
    values: list[Row]


type Record = dict[str, Entry]


def path_of(engine: str) -> str:
    return f"{FOLDER}/undo-{'chart-' * IS_CHARTS}{engine}.json"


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
            root.texts[path] = _take_back(path, text, HOOKS, None, None)
        else:
            root.texts[path] = _revert(path, text, entry, rows)
    if root.texts.get(containerd.BASE_SPEC, "") is None and _names_our_base_spec(root):
        text = root.stored(containerd.BASE_SPEC) or ""
        root.texts[containerd.BASE_SPEC] = _take_back(containerd.BASE_SPEC, text, HOOKS, None, None)
        root.remarks.append(f"{containerd.BASE_SPEC} stays, without our hook: a runtime names it.")
    if record:
        root.texts[path_of(engine)] = None


def _names_our_base_spec(root: Root) -> bool:
    """NVIDIA's toolkit makes its runtime as a copy of the default one."""
    try:
        return containerd.BASE_SPEC in str(containerd.Config(root, Options()).layers)
    except Refusal:
        return True


def _is_needed(keys: list[str], old: object, path: str, engine: str, root: Root) -> bool:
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
    elif (
        keys[-2:] == ["runtimes", RUNTIME_NAME]
        and engine in hooks_d.LAYOUTS
        and not _had_named(engine, path, root)
    ):
        root.remarks.append(f"Containers made with the runtime {RUNTIME_NAME} must be made again.")
    if reason:
        root.remarks.append(f"{'.'.join(keys[-2:])} stays in {path}: {reason}.")
    return bool(reason)


def _had_named(engine: str, drop_in: str, root: Root) -> bool:
    """Whether CRI-O or podman has that runtime without our drop-in."""
    return RUNTIME_NAME in hooks_d.survey(engine, Root(root.folder, {drop_in: None})).runtimes


def _revert(path: str, text: str, entry: Entry, rows: list[Row]) -> str:
    if "{{" in text and path.endswith(".tmpl"):  # ours is its first line
        ours = str(next(new[0] for keys, _, *new in rows if not keys)).partition("\n")[0]
        return text.replace(f"{ours}\n", "", 1)
    before, after = parse(path, entry["before"]), parse(path, entry["after"])
    rows = [row for row in rows if row[0]]
    for keys, old, *new in sorted(rows, key=lambda row: _rank(row[0])):
        rest = dict(dig(parse(path, text), keys[:-1]) or {})
        rest.pop(keys[-1], None)
        # In containerd 1.x, another runtime's table hides the built-in one.
        runtimes = set(dig(parse(path, text), keys[:-2]) or ()) - set(dig(before, keys[:-2]) or ())
        is_needed = keys[-2:] == ["runc", "runtime_type"] and len(runtimes) > 1
        if keys[-1] not in FRAME or (rest == (dig(before, keys[:-1]) or {}) and not is_needed):
            text = _take_back(path, text, keys, old, new[0] if new else dig(after, keys))
        for depth in reversed(range(1, len(keys))):  # the tables that were made for it
            if dig(parse(path, text), keys[:depth]) == {} and dig(before, keys[:depth]) is None:
                text = edited(text, Edit(path, keys[:depth], None))
    return text


def _rank(keys: list[str]) -> int:
    """From the inside out."""
    return FRAME.index(keys[-1]) if keys[-1] in FRAME else -1


def _take_back(path: str, text: str, keys: list[str], old: object, new: object) -> str:
    now = dig(parse(path, text), keys)
    if now != new and isinstance(now, list):
        old = [item for item in now if not is_our_hook(item) and links.FOLDER not in str(item)]
    elif now != new and "gpuhook" not in str(now):
        return text
    return edited(text, Edit(path, keys, old))

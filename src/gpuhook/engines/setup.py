"""Work out the files that set an engine up, or put it back."""

import json
import os
from pathlib import Path

from .. import files
from ..fastjson import Json
from ..installation import program
from . import daemons, hooks_d
from .documents import Edit, dig, edited, load, parse, read_text, under

UNDO_FOLDER = "/var/lib/gpuhook"
Texts = dict[str, str | None]  # path: its new text, or None to remove it


def _undo_path(engine: str) -> str:
    return f"{UNDO_FOLDER}/undo-{engine}.json"


def forward(engine: str, root: Path, via: str | None) -> Texts:
    if engine == "containerd":
        edits = daemons.containerd_edits(root, via)
    else:
        edits = daemons.docker_edits(root) if engine == "docker" else hooks_d.edits(engine, root)
    undo: Json = load(under(root, _undo_path(engine)))
    texts: Texts = {}
    for edit in edits:
        before = texts[edit.path] if edit.path in texts else read_text(under(root, edit.path))
        after = edited(before, edit)
        if after != before:
            entry = undo.setdefault(edit.path, {"before": before, "after": before, "values": []})
            entry["values"].insert(0, [edit.keys, dig(parse(edit.path, before), edit.keys)])
            entry["after"] = after if entry["after"] == before else None
            texts[edit.path] = after
    return {_undo_path(engine): json.dumps(undo, indent=2) + "\n"} | texts if texts else {}


def backward(engine: str, root: Path) -> Texts:
    """Exactly the old file where no one has edited it since; else the old values."""
    undo = load(under(root, _undo_path(engine)))
    texts: Texts = {}
    for path, entry in reversed(undo.items()):
        text = read_text(under(root, path))
        if text is not None and text == entry["after"]:
            texts[path] = entry["before"]
        elif text is not None:
            for keys, value in entry["values"]:
                text = edited(text, Edit(path, keys, value))
            texts[path] = text
    return texts | {_undo_path(engine): None} if undo else {}


def write(texts: Texts, root: Path) -> None:
    for name in ("gpuhook-hook", "gpuhook-runc"):
        link = f"{daemons.LINKS}/{name}"
        if any(link in (text or "") for text in texts.values()):
            point(under(root, link), program(name))
    for path, text in texts.items():
        file = under(root, path).resolve()
        if text is None:
            file.unlink(missing_ok=True)
        else:
            file.parent.mkdir(parents=True, exist_ok=True)
            files.replace(str(file), text.encode(), like=file.stat() if file.exists() else None)


def point(link: Path, target: str) -> None:
    """In one step, since an engine may be calling it."""
    link.parent.mkdir(parents=True, exist_ok=True)
    draft = link.with_suffix(".tmp")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    os.replace(draft, link)

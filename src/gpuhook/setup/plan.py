"""Work out the files that set an engine up, and write them."""

import json
import os
from pathlib import Path
from stat import S_IXOTH

from ..base import files
from ..base.programs import program
from ..model.errors import Refusal
from ..oci.entry import hook_entry, is_our_hook
from . import containerd, docker, hooks_d, links, undo
from .documents import Edit, Root, dig, edited, parse
from .facts import Options

MAX_ROUNDS = 2


def plan(engine: str, root: Root, options: Options) -> None:
    """Fills in `root.texts`. The result is read again, as the engine would, until it has effect."""
    record = root.load(undo.path_of(engine))
    for _ in range(MAX_ROUNDS + 1):
        edits = _edits(engine, root, options)
        if not any([_apply(edit, root, record) for edit in edits]):  # noqa: C419 - all must run
            break
    if engine in hooks_d.LAYOUTS:  # its edits also keep our hook's entry current
        edits = [] if any(map(is_our_hook, hooks_d.survey(engine, root).hooks.values())) else edits
    if edits:
        raise Refusal(f"{engine}'s other settings would override ours", "register gpuhook by hand")
    if root.texts:
        root.texts = {undo.path_of(engine): json.dumps(record, indent=2) + "\n"} | root.texts
        if engine == "podman":
            _check_other_users(root)


def _edits(engine: str, root: Root, options: Options) -> list[Edit]:
    if engine in hooks_d.LAYOUTS:
        return hooks_d.edits(engine, root, options)
    return (containerd.edits if engine == "containerd" else docker.edits)(root, options)


def _apply(edit: Edit, root: Root, record: undo.Record) -> bool:
    before = root.text(edit.path)
    after = edited(before, edit)
    if after != (before or ""):
        entry = record.setdefault(edit.path, {"before": before, "after": before, "values": []})
        old = dig(parse(edit.path, before), edit.keys) if edit.keys else None
        entry["values"].insert(0, (edit.keys, old, edit.value))
        entry["after"] = after if entry["after"] == before else None
        root.texts[edit.path] = after
    return after != (before or "")


def _check_other_users(root: Root) -> None:
    """Rootless podman reads the same files, and would fail on a hook that it cannot run."""
    programs = (hook_entry()["path"], program("gpuhook-runc"), __file__)
    paths = [Path(path) for name in programs for path in (name, os.path.realpath(name))]
    closed = [up for path in paths for up in path.parents if not up.stat().st_mode & S_IXOTH]
    if closed and root.is_live:
        cause = f"gpuhook is installed below {closed[0]}, which other users cannot enter"
        if (root.text("/etc/subuid") or "").strip():
            remedy = "install it where they can, such as /opt/gpuhook"
            raise Refusal(f"{cause}, so their containers would no longer start", remedy)
        root.remarks.append(f"{cause}: rootless podman will not work.")


def write(root: Root) -> None:
    for path, target in root.links.items():
        links.point(root.real(os.path.dirname(path)) / os.path.basename(path), target)
    for path, text in root.texts.items():
        file = root.real(path)
        if text is None:
            file.unlink(missing_ok=True)
        else:
            file.parent.mkdir(parents=True, exist_ok=True)
            files.replace(str(file), text.encode(), like=file.stat() if file.exists() else None)
            with file.open() as written:  # torn by a power cut, it would stop the engine
                os.fsync(written.fileno())

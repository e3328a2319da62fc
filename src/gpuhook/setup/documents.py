"""Other programs' TOML and JSON settings: read them, and change one value and nothing else."""

import copy
import json
import os
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

lazy import tomlkit

from ..model.errors import Refusal

MAX_BYTES = 16 << 20
MAX_LINKS = 40


type Document = dict[str, Any]  # its shape is its own program's to judge


@dataclass
class Edit:
    path: str
    keys: list[str]  # none: `value` is the whole text
    value: object  # None removes the key


@dataclass
class Root:
    """A host's or an image's files, as they will be once `texts` and `links` are written."""

    folder: Path
    texts: dict[str, str | None] = field(default_factory=dict)  # None removes the file
    links: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    @property
    def is_live(self) -> bool:
        return self.folder == Path("/")

    def real(self, path: str) -> Path:
        """Links are followed as they would be on that host, so none leads out of the root."""
        done: list[str] = []
        left, followed = path.split("/"), 0
        while left:
            part = left.pop(0)
            here = self.folder.joinpath(*done, part)
            if part in ("", ".", ".."):
                done = done[:-1] if part == ".." else done
            elif here.is_symlink():
                if (followed := followed + 1) > MAX_LINKS:
                    raise Refusal(f"{path} is a loop of links", "correct it first")
                target = os.readlink(here)
                done, left = [] if target.startswith("/") else done, target.split("/") + left
            else:
                done.append(part)
        return self.folder.joinpath(*done)

    def stored(self, path: str) -> str | None:
        file = self.real(path)
        if not file.exists():
            return None
        if not file.is_file() or file.stat().st_size > MAX_BYTES:
            raise Refusal(f"{path} is no file of up to 16 MiB", "correct it first")
        try:
            return file.read_bytes().decode()
        except UnicodeDecodeError:
            raise Refusal(f"{path} is not UTF-8 text", "correct it first") from None

    def text(self, path: str) -> str | None:
        return self.texts[path] if path in self.texts else self.stored(path)

    def load(self, path: str) -> Document:
        return parse(path, self.text(path))

    def matching(self, pattern: str) -> list[str]:
        """The files that match, in order of name."""
        folder, name = os.path.split(pattern)
        folders = [folder] if "*" not in folder else self._listed(*os.path.split(folder))
        paths = {path for above in folders for path in self._listed(above, name)}
        paths = {path for path in paths if self.real(path).is_file()}
        planned = {path for path, text in self.texts.items() if text and Path(path).match(pattern)}
        return sorted(paths | planned)

    def _listed(self, folder: str, name: str) -> list[str]:
        return [os.path.join(folder, path.name) for path in self.real(folder).glob(name)]


def parse(path: str, text: str | None) -> Document:
    text = (text or "").removeprefix("\ufeff").strip()
    try:
        data = json.loads(text or "{}") if path.endswith(".json") else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"cannot parse {path}: {error}", "correct it first") from None
    if not isinstance(data, dict):
        raise Refusal(f"{path} holds no settings", "correct it first")
    return data


def dig(data: object, keys: list[str]) -> Any:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def edited(text: str | None, edit: Edit) -> str:
    if not edit.keys:
        return str(edit.value)
    data = parse(edit.path, text)
    if dig(data, edit.keys) == edit.value:
        return text or ""
    wanted = _put(copy.deepcopy(data), edit, dict)
    if edit.path.endswith(".json"):
        return json.dumps(wanted, indent=2) + "\n"
    source = (text or "").removeprefix("\ufeff")

    def in_place() -> str:
        table = _put(tomlkit.parse(source), edit, lambda: tomlkit.table(is_super_table=True))
        return tomlkit.dumps(table)

    def appended() -> str:
        return source.rstrip("\n") + "\n\n" + tomlkit.dumps(_put({}, edit, dict))

    # tomlkit garbles tables that dotted keys define. The last way loses the comments.
    for way in (in_place, appended, lambda: tomlkit.dumps(wanted)):
        try:
            if _pruned(tomllib.loads(result := way())) == _pruned(wanted):
                return result
        except ValueError, TypeError, LookupError, tomlkit.exceptions.TOMLKitError:
            continue
    raise Refusal(f"cannot set {'.'.join(edit.keys)} in {edit.path}", "set it by hand")


def _put[T: Document](document: T, edit: Edit, new_table: Callable[[], object]) -> T:
    table: Document = document
    for key in edit.keys[:-1]:
        if table.get(key) is None:
            table[key] = new_table()
        table = table[key]
        if not isinstance(table, dict):
            raise Refusal(f"{edit.path}: {key} should be a table", "correct it first")
    if edit.value is None:
        del table[edit.keys[-1]]
    else:
        table[edit.keys[-1]] = edit.value
    return document


def _pruned(data: object) -> object:
    """A table that only led to others has no line of its own once they are gone."""
    if not isinstance(data, dict):
        return data
    return {key: value for key, part in data.items() if (value := _pruned(part)) != {}}

"""Edits to other programs' TOML and JSON settings that keep the rest, and can be undone."""

import json
import tomllib
from dataclasses import dataclass
from pathlib import Path

from ..errors import Refusal
from ..fastjson import Json


@dataclass
class Edit:
    path: str
    keys: list[str]
    value: Json  # None removes the key


def under(root: Path, path: str) -> Path:
    return root / path.lstrip("/")


def read_text(path: Path) -> str | None:
    try:
        return path.read_bytes().decode()
    except FileNotFoundError:
        return None
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8 text", "correct it first") from None


def parse(path: str | Path, text: str | None) -> Json:
    text = (text or "").removeprefix("\ufeff").strip()
    try:
        data = json.loads(text or "{}") if str(path).endswith(".json") else tomllib.loads(text)
    except ValueError as error:
        raise Refusal(f"cannot parse {path}: {error}", "correct it first") from None
    if not isinstance(data, dict):
        raise Refusal(f"{path} holds no settings", "correct it first")
    return data


def load(path: Path) -> Json:
    return parse(path, read_text(path))


def dig(data: Json, keys: list[str]) -> Json:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def edited(text: str | None, edit: Edit) -> str:
    import tomlkit  # keeps comments and order, which tomllib cannot

    data = parse(edit.path, text)
    if dig(data, edit.keys) == edit.value:
        return text or ""
    is_json = edit.path.endswith(".json")
    document = data if is_json else tomlkit.parse((text or "").removeprefix("\ufeff"))
    table = document
    for key in edit.keys[:-1]:
        if table.get(key) is None:
            table[key] = {} if is_json else tomlkit.table(is_super_table=True)
        table = table[key]
        if not isinstance(table, dict):
            raise Refusal(f"{edit.path}: {key} should be a table", "correct it first")
    if edit.value is None:
        del table[edit.keys[-1]]
    else:
        table[edit.keys[-1]] = edit.value
    return json.dumps(document, indent=2) + "\n" if is_json else tomlkit.dumps(document)

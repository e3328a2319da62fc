"""From the TOML files to validated values. Runs when the files have changed."""

import errno
import os
import tomllib
from typing import Any

from ...model.errors import Refusal

MAX_BYTES = 1 << 20
PASSING_FAULTS = (errno.EIO, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ESTALE, errno.EINTR)


def parse(path: str) -> dict[str, Any]:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            data = file.read(MAX_BYTES + 1) or b""
        if len(data) > MAX_BYTES:
            raise Refusal(f"{path} is larger than 1 MiB", "correct or remove the file")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        if error.errno in PASSING_FAULTS:  # no fact about the file, so nothing to remember
            raise
        raise Refusal(f"cannot read {path}: {error.strerror}", "check the file") from None
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8 text", "save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} is not valid TOML: {error}", "correct the file") from None


def check(path: str) -> dict[str, Any]:
    """The values that one file sets."""
    table = parse(path)
    if not table:  # the packaged file is all comments, and pydantic takes 100 ms to load
        return {}
    from . import model

    return model.validate(path, table)


def merge(paths: list[str]) -> dict[str, tuple[Any, str]]:
    """Each value that the files set, with the last file to set it."""
    present = filter(os.path.lexists, paths)
    return {key: (value, path) for path in present for key, value in check(path).items()}


def snapshot(paths: list[str], earlier: dict[str, Any]) -> dict[str, Any]:
    try:
        return {key: value for key, (value, _) in merge(paths).items()}
    except Refusal as error:
        return {"error": str(error), "runtime": _runtime(paths) or earlier.get("runtime", "")}


def _runtime(paths: list[str]) -> str:
    """A mistake elsewhere must not hand running containers over to another runtime."""
    for path in reversed(paths):
        try:
            if "runtime" in (table := parse(path)):
                from . import model

                return str(model.validate(path, {"runtime": table["runtime"]})["runtime"])
        except Refusal:
            continue
    return ""

"""From the TOML files to validated values. Runs when the files have changed."""

import errno
import os
import tomllib

from ...model.errors import Refusal, printable
lazy from . import model
lazy from .rules import DECLARED, allows

# No GPU is granted on this reading of `trust_env`: see `admit`.
PLAIN = ("runtime", "log_file", "trust_env")
MAX_BYTES = 1 << 20
PASSING_FAULTS = (errno.EIO, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ESTALE, errno.EINTR)


def parse(path: str) -> dict[str, object]:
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


def check(path: str) -> dict[str, object]:
    """The values that one file sets."""
    table = parse(path)
    if not table:  # the packaged file is all comments, and pydantic takes 100 ms to load
        return {}
    return model.validate(path, table)


def merge(paths: list[str]) -> dict[str, tuple[object, str]]:
    """Each value that the files set, with the last file to set it."""
    present = filter(os.path.lexists, paths)
    return {key: (value, path) for path in present for key, value in check(path).items()}


def snapshot(paths: list[str], earlier: dict[str, object], *, checked: bool) -> dict[str, object]:
    """Unless `checked`, only what a container that is granted nothing needs."""
    plain, fault = _plain_values(paths)
    # A mistake elsewhere must not hand running containers over to another runtime.
    fallback = {"runtime": plain.get("runtime") or earlier.get("runtime", "")}
    if not checked:
        return (fallback | {"error": fault} if fault else plain) | {"is_checked": False}
    try:
        return {key: value for key, (value, _) in merge(paths).items()}
    except Refusal as error:
        return {"error": str(error)} | fallback


def _plain_values(paths: list[str]) -> tuple[dict[str, str], str]:
    """Those that are valid, and what is plainly wrong with the files, if anything."""
    values, fault = {}, ""
    for path in filter(os.path.lexists, paths):
        try:
            table = parse(path)
        except Refusal as error:
            table, fault = {}, fault or str(error)
        for key, value in table.items():
            if key in PLAIN and isinstance(value, str) and allows(DECLARED[key][1], value):
                values[key] = value
            elif key in PLAIN or key not in DECLARED:
                fault = fault or f"{path}: {printable(key[:80])} is wrong, see `gpuhook config`"
    return values, fault

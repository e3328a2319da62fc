"""Which runtime the shim becomes: the one that owns the container, else the one that is set."""

import posix

from ..base import files
from ..base.programs import SYSTEM_PATH, which
from ..model.errors import Refusal
from .arguments import Call

TRIED = "GPUHOOK_RUNC_TRIED"
PIN = "runtime"  # a link beside a link to the shim: what the engine ran before
STATE_FILES = {"runc": "state.json", "crun": "status"}


def state_of(call: Call, environment: dict[str, str]) -> dict[str, str]:
    """The state folder of the call's container under each runtime that knows it."""
    tops = dict.fromkeys(filter(None, (environment.get("XDG_RUNTIME_DIR"), "/run")))
    root = call.options.get("root")
    # Options differ by command and release, so any plain word may be the id.
    for word in call.words[call.command_at + 1 :][:32]:
        if word[:1] not in ("", "-", ".") and "/" not in word:
            folders = ((k, f"{root or f'{top}/{k}'}/{word}") for k in STATE_FILES for top in tops)
            if found := {k: f for k, f in folders if files.stat(f"{f}/{STATE_FILES[k]}")}:
                return found
    return {}


def choose(call: Call, configured: str, environment: dict[str, str], shim: str) -> str:
    configured = pinned(shim) or configured
    owners = state_of(call, environment) if call.command not in ("create", "run") else {}
    usual = configured.rpartition("/")[2] or "runc"
    # A wrapper, or a runtime that we do not know, is left to find its containers itself.
    kinds = {kind for kind in STATE_FILES if kind in usual}
    if owners and kinds and not kinds & owners.keys():
        configured = next(iter(owners))
    return find(configured, environment, shim)


def pinned(shim: str) -> str:
    try:
        return posix.readlink(f"{shim.rpartition('/')[0]}/{PIN}") if "/links/" in shim else ""
    except OSError:
        return ""


def find(configured: str, environment: dict[str, str], shim: str) -> str:
    """The first runtime that is not this shim under another name."""
    tried = environment.pop(TRIED, "").split(":")
    names = [configured] if configured else ["runc", "crun"]
    for folders in (environment.get("PATH", ""), SYSTEM_PATH):
        for path in (path for name in names for path in which(name, folders)):
            if path in tried or files.stamp(path) == files.stamp(shim):
                continue
            with open(path, "rb", buffering=0) as file:
                if file.read(2) == b"#!":  # a script may be our copy, or call us back
                    environment[TRIED] = ":".join([*tried, path])
            return path
    cause = f"found no {' or '.join(names)} to run, other than gpuhook-runc itself"
    raise Refusal(cause, "install one, or set `runtime` in /etc/gpuhook/config.toml")

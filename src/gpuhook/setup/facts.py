"""What each engine's module tells of it."""

import os
from dataclasses import dataclass, field
from itertools import pairwise

from ..base import files


@dataclass
class Options:
    via: str | None = None  # "hook" or "shim"
    config: str | None = None  # the engine's main file, if it is not the usual one
    add_named: bool = False  # make a runtime under NVIDIA's name for it
    keep_default: bool = False  # only containers that ask for that runtime are served
    beside: bool = False  # for the chart: serve every runtime, but leave other tools' wrappers be


@dataclass
class Survey:
    default: str  # the program that runs containers
    runtimes: dict[str, str]  # every one that a container may choose, by name
    hooks: dict[str, object] = field(default_factory=dict)  # the default's, by where each is set
    other_hooks: dict[str, object] = field(default_factory=dict)  # those of the other runtimes
    cdi_folders: list[str] = field(default_factory=list)  # beside the usual two


def running(program: str) -> list[list[str]]:
    """The arguments of each process of that name on this host, but not in its containers."""
    ours = files.stamp("/proc/self/ns/mnt")
    return [
        files.text(f"/proc/{pid}/cmdline").split("\0")[1:]
        for pid in files.names("/proc")
        if pid.isdigit()
        and files.text(f"/proc/{pid}/comm").strip() == program
        and ours
        and (files.stamp(f"/proc/{pid}/ns/mnt") or [])[:2] == ours[:2]
        and os.path.exists(f"/proc/{pid}/exe")
    ]


def flag(words: list[str], *names: str) -> list[str]:
    """Each value of a command-line option."""
    parts = [part for word in words for part in (word.split("=", 1) if word[:1] == "-" else [word])]
    return [value for name, value in pairwise(parts) if name in names]

"""cgroup v1: the devices controller's files."""

import os

from ...model.rules import Numbers
from .group import Cgroup


def allow(group: Cgroup, numbers: Numbers) -> bool:
    """Returns whether the devices are now certain to be allowed."""
    # A child can have only what its parent has. A denial reaches it by itself, a grant does not.
    below = descendants(group) if group.own else []
    try:
        for folder in (*group.own_folders(), *below):
            _write(f"{folder}/devices.allow", numbers)
    except PermissionError:
        return False
    return bool(group.own)


def deny(group: Cgroup, numbers: Numbers) -> None:
    _write(f"{group.own_folders()[0]}/devices.deny", numbers)


def descendants(group: Cgroup) -> list[str]:
    """The cgroups that the container has made for itself, from the top down."""
    return [folder for folder, _, _ in os.walk(group.path)][1:]


def _write(path: str, numbers: Numbers) -> None:
    try:
        with open(os.open(path, os.O_WRONLY), "wb", buffering=0) as file:
            for pair in numbers:
                file.write(b"c %d:%d rwm" % pair)
    except FileNotFoundError:  # that cgroup has gone meanwhile
        pass

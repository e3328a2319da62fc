"""cgroup v1: the devices controller's files."""

from . import Cgroup, Numbers


def allow(group: Cgroup, numbers: Numbers) -> bool:
    """Returns whether the devices are now certain to be allowed."""
    try:
        for folder in group.own_folders():  # a child can have only what its parent has
            with open(f"{folder}/devices.allow", "wb", buffering=0) as file:
                for pair in numbers:
                    file.write(b"c %d:%d rwm" % pair)
    except PermissionError:
        return False
    return bool(group.own)

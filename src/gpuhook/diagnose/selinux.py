"""What the loaded SELinux policy says of a confined container."""

import os
import re
from functools import cache
from typing import NamedTuple

from ..host import Host

FOLDER = "/sys/fs/selinux"
CATEGORIES = "c1020,c1021"  # an engine gives each pod a pair of its own


class Labels(NamedTuple):
    process: str
    file: str


def of_containers(host: Host) -> Labels | None:
    """As engines find them. None without SELinux, or where its policy knows no containers."""
    if not host.exists(f"{FOLDER}/access"):
        return None
    kind = "".join(re.findall(r"(?m)^SELINUXTYPE=(\w+)", host.text("/etc/selinux/config"))[-1:])
    text = host.text("/usr/share/containers/selinux/contexts")
    text = text or host.text(f"/etc/selinux/{kind}/contexts/lxc_contexts")
    found = dict(re.findall(r'(?m)^(\w+) *= *"([^:"]+:[^:"]+:[^:"]+)', text))
    if not {"process", "file"} <= found.keys():
        return None
    return Labels(*(f"{found[name]}:s0:{CATEGORIES}" for name in Labels._fields))


def of_file(path: str) -> str:
    """Not through a link, which a container could lead to any file of the host's."""
    return os.getxattr(path, "security.selinux", follow_symlinks=False).decode().rstrip("\0")


@cache  # all of a container's nodes have one label
def allows(source: str, target: str, kind: str, permissions: str) -> bool:
    """The kernel answers this without a line in the audit log."""

    def number(path: str) -> int:
        with open(f"{FOLDER}/class/{kind}/{path}") as file:
            return int(file.read())

    with open(f"{FOLDER}/access", "r+b", buffering=0) as kernel:
        kernel.write(f"{source} {target} {number('index')}".encode())
        allowed = int(kernel.read(256).split()[0], 16)
    return all(allowed >> number(f"perms/{name}") - 1 & 1 for name in permissions.split())

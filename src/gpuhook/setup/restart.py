"""Restart containerd under its running containers, and see that it comes back."""

import re
import socket
import struct
import time

from ..base import files, linux
from ..base.linux import child
from ..base.programs import which
from ..model.errors import Refusal

SECONDS = 60
BY_HAND = "restart containerd yourself, and the hook will be in force"


def process_at(address: str) -> list[int] | None:
    """The pid and the start of whoever listens there."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        if probe.connect_ex(address):
            return None
        pid = struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    return [pid, linux.started(pid)]


def unit_of(pid: int) -> str:
    """Such as k3s.service, where containerd is a child. Its restart must end no container."""
    names = re.findall(r"[^/\n]+\.service", files.text(f"/proc/{pid}/cgroup"))
    unit = str(names[-1]) if names else "containerd.service"
    answer = child.run(["systemctl", "show", "--value", "--property=KillMode", "--", unit], SECONDS)
    if not answer.ok:
        raise Refusal(f"systemd does not run containerd ({answer.failure})", BY_HAND)
    if answer.output.strip() in (b"control-group", b"mixed"):
        raise Refusal(
            f"{unit} is no unit with KillMode=process, so a restart could end pods", BY_HAND
        )
    return unit


def restart(unit: str, address: str) -> str:
    """Returns why it has not come back, if so."""
    before, until = process_at(address), time.monotonic() + SECONDS
    child.run(["systemctl", "reset-failed", "--", unit], SECONDS)
    if not (result := child.run(["systemctl", "restart", "--", unit], SECONDS)).ok:
        return f"systemctl restart {unit}: {result.failure}"
    while process_at(address) in (None, before):
        if time.monotonic() > until:
            return f"it does not listen on {address} after {SECONDS} seconds"
        time.sleep(0.2)
    # containerd runs on if only its CRI plugin fails, and then starts no pod.
    plugins = which("ctr") and child.run(["ctr", "--address", address, "plugins", "list"], SECONDS)
    is_broken = plugins and re.search(rb"\bcri\b.*\berror\b", plugins.output)
    return "its CRI plugin does not load" if is_broken else ""

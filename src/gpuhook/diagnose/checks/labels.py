"""Whether SELinux lets a confined container use what we hand it."""

import socket
from contextlib import suppress

from ...base import files
from ...host import Host, records
from ...model.errors import Refusal
from ...model.finding import Finding, Findings
from ...vendors import inventory
from .. import selinux

DEVICE = ("chr_file", "open read write ioctl")
LEVEL = "give the driver's pod seLinuxOptions.level \"s0\", or run restorecon on a host's driver"


def check(host: Host) -> Findings:
    if host.text(f"{selinux.FOLDER}/enforce").strip() != "1":
        yield Finding("selinux", "ok", "not enforcing")
        return
    if host.text(f"{selinux.FOLDER}/booleans/container_use_devices").startswith("1"):
        message = "container_use_devices is on; gpuhook does not need it"
        yield Finding("selinux", "warn", message, "run: setsebool -P container_use_devices off")
    if not (labels := selinux.of_containers(host)):
        yield Finding("selinux", "ok", "enforcing, with a policy that confines no container")
        return
    faults = [*_nodes(labels, host), *_driver(labels.process, host)]
    yield from faults or [Finding("selinux", "ok", f"{labels.process} may use nodes and driver")]


def _nodes(labels: selinux.Labels, host: Host) -> Findings:
    if not selinux.allows(*labels, *DEVICE):
        message = f"{labels.process} may not open a device that is labelled {labels.file}"
        yield Finding("selinux", "fail", message, "update container-selinux")
    for record in records.running(host.store):
        process = files.text(f"/proc/{record['pid']}/attr/current").rstrip("\0\n")
        for path in record["nodes"]:
            with suppress(OSError):  # it has ended, or has removed that node
                label = selinux.of_file(f"/proc/{record['pid']}/root{path}")
                if not selinux.allows(process, label, *DEVICE):
                    who = record["pod"] or record["container"]
                    remedy = "see the manual on SELinux: a node of the host's needs a boolean"
                    yield Finding("selinux", "fail", f"{who} may not open {path} ({label})", remedy)
                    break


def _driver(process: str, host: Host) -> Findings:
    try:
        libraries, sockets = inventory.core_libraries(host), inventory.sockets(host)
    except Refusal:  # the check of the drivers says why
        return
    for path in libraries[:1]:
        label = selinux.of_file(path)
        if not selinux.allows(process, label, "file", "open read map execute"):
            yield Finding("selinux", "fail", f"a container may not load {path} ({label})", LEVEL)
    for path in sockets:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
            if probe.connect_ex(path):
                continue
            daemon = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERSEC, 256).decode()
        may_write = selinux.allows(process, selinux.of_file(path), "sock_file", "write")
        if not (
            may_write
            and selinux.allows(process, daemon.rstrip("\0"), "unix_stream_socket", "connectto")
        ):
            message = f"the policy does not let a confined container connect to {path}"
            remedy = "CUDA does not need it; for nvidia-smi's settings, use a privileged pod"
            yield Finding("selinux", "warn", message, remedy)

"""What a kubelet leaves on a node, in the shapes that tests/cluster sees a real one write."""

import base64
import json

from gpuhook.host.kubelet import RECORD

from .container import volume
from .cri import field

UID = "6b0b40ec-e123-090c-e232-02f13a8fc47b"


def answer(ids, **more):
    """A device plugin's, under its strategy `envvar`."""
    variables = {"NVIDIA_VISIBLE_DEVICES": ids} | more
    return b"".join(field(1, field(1, name), field(2, value)) for name, value in variables.items())


def write_record(host, *allocated):
    """`host` writes the file. Each allocation is a pod's UID, a container's name and an answer."""
    entries = [
        {"PodUID": uid, "ContainerName": name, "AllocResp": base64.b64encode(reply).decode()}
        for uid, name, reply in allocated
    ]
    return host.write(RECORD, json.dumps({"Data": {"PodDeviceEntries": entries}, "Checksum": 1}))


def termination_log(name="app", root="/var/lib/kubelet"):
    return volume(f"{root}/pods/{UID}/containers/{name}/0a1b2c3d", "/dev/termination-log")

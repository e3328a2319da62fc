"""Make the guest a machine with simulated GPUs, and take orders from the cluster tests."""

import json
import os
import socketserver
import stat
import subprocess
from pathlib import Path

from device_plugin import Plugin
from support.hosts import Nvml, make_host_nodes, scratch_in_guest, twelve_gpus

from gpuhook import sim

PORT = 7000


def add_slices(host):
    """Two MIG devices on the last GPU, and their nodes."""
    nvml = Nvml(host, Path("/payload/libnvidia-ml.so"))
    Path("/dev/nvidia-caps").mkdir()
    devices = {}
    for place, gi in enumerate((1, 2)):
        nvml.add_mig(11, place, gi, f"MIG-{gi}")
        devices[f"MIG-{gi}"] = ["/dev/nvidia11"]
        for minor in (sim.cap_minor(11, gi), sim.cap_minor(11, gi, 0)):
            devices[f"MIG-{gi}"].append(node := f"/dev/nvidia-caps/nvidia-cap{minor}")
            os.mknod(node, stat.S_IFCHR | 0o444, os.makedev(host.majors["nvidia-caps"], minor))
    return devices


class Orders(socketserver.StreamRequestHandler):
    def handle(self):
        name, argument = json.loads(self.rfile.readline())
        self.wfile.write(json.dumps(getattr(self, name)(argument)).encode())

    def sh(self, script):
        result = subprocess.run(script, shell=True, capture_output=True, text=True, input="")
        return result.returncode, result.stdout + result.stderr

    def allocate_by(self, strategy):
        """The first time, this starts the device plugins."""
        if not plugins:
            whole = {sim.uuid(i): [f"/dev/nvidia{m}"] for i, m in enumerate(host.minors[:11])}
            plugins.extend([Plugin("nvidia.com/gpu", whole), Plugin("nvidia.com/mig-1g", slices)])
        for plugin in plugins:
            plugin.strategy = strategy


with twelve_gpus(scratch_in_guest()) as host:
    make_host_nodes(host)
    plugins, slices = [], add_slices(host)
    socketserver.ThreadingTCPServer(("", PORT), Orders).serve_forever()

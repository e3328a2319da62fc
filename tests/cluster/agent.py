"""Give the node simulated GPUs with NVIDIA's real libraries, and take orders from the tests."""

import json
import os
import socketserver
import stat
import subprocess
from pathlib import Path

from support import real_files
from support.device_plugin import Plugin, cdi_spec
from support.hosts import DRIVER, LIBS, MINORS, Nvml, make_host_nodes, scratch_in_guest
from support.images import put
from support.node import AGENT, CTK

from gpuhook import sim
from gpuhook.base.linux.mounts import mount
from gpuhook.sim import namespace

COVERED = ("/proc/driver", "/proc/devices", "/sys/bus/pci/devices", "/run/nvml", "/dev")


def install_real_driver(host):
    """Where the GPU Operator puts it. Only NVML is a stand-in, which knows of our MIG devices."""
    host.mkdir("upper", "work", "/run/nvml")
    for folder in (DRIVER, "/run/nvml"):
        os.makedirs(folder)
    layers = f"upperdir={host.path('upper')},workdir={host.path('work')}"
    mount("overlay", DRIVER, "overlay", data=f"lowerdir={real_files.part('debian-13')},{layers}")
    (nvml,) = Path(LIBS, "nvidia/current").glob("libnvidia-ml.so.*.*")
    nvml.write_bytes(Path("/payload/libnvidia-ml.so").read_bytes())
    host.load_driver(nvml.name.removeprefix("libnvidia-ml.so."))
    return str(nvml).replace("libnvidia-ml", "libcuda")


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
            whole = {sim.uuid(i): [f"/dev/nvidia{m}"] for i, m in enumerate(host.minors[:10])}
            shared = {f"{sim.uuid(10)}::{replica}": [] for replica in range(2)}
            kinds = {"gpu": whole, "mig-1g": slices, "gpu.shared": shared}
            plugins.extend(Plugin(f"nvidia.com/{name}", devices) for name, devices in kinds.items())
            put(
                Path("/"), "run/cdi/plugin.json", json.dumps(cdi_spec(whole | slices, libcuda, CTK))
            )
        for plugin in plugins:
            plugin.strategy = strategy

    def allocated(self, _):
        """The minors of the latest allocation of whole GPUs."""
        return [host.minors[int(name[-4:])] for name in plugins[0].latest]


host = sim.SimulatedHost(scratch_in_guest() / "host")
libcuda = install_real_driver(host)
for minor in (*MINORS, *range(4, 12)):
    host.add_gpu(minor)
with namespace.active(host, COVERED):
    make_host_nodes(host)
    plugins, slices = [], add_slices(host)
    socketserver.ThreadingTCPServer.allow_reuse_address = True
    socketserver.ThreadingTCPServer(AGENT, Orders).serve_forever()

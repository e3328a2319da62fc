"""What the simulated host has, and what tests add to it."""

import re
from contextlib import contextmanager
from pathlib import Path

from gpuhook import sim
from gpuhook.base.linux.mounts import mount
from gpuhook.sim import namespace
from gpuhook.vendors.nvidia.search import MULTIARCH

from .images import compile_c
from .programs import TESTS, run

MINORS = [2, 3, 0, 1]  # index is not minor
DRIVER = sim.OPERATOR_ROOT
LIBS = f"{DRIVER}/usr/lib/{MULTIARCH}"
NODES = "/sys/class/kfd/kfd/topology/nodes"


def add_amd(host):
    """Two GPUs, the second in two partitions, and a CPU. The topology is not in PCI order."""
    host.write(f"{NODES}/0/properties", "cpu_cores_count 64\ndrm_render_minor 0\n")
    rows = [
        ("/sys/module/amdgpu/drivers/pci:amdgpu/0000:c1:00.0", 11, 141, 0xC100, 0xBEEF00112233),
        ("/sys/devices/platform/amdgpu_xcp.0", 12, 142, 0xC101, 0xBEEF00112233),
        ("/sys/module/amdgpu/drivers/pci:amdgpu/0000:83:00.0", 10, 140, 0x8300, 0xABC),
    ]
    for node, (folder, card, render, location, unique) in enumerate(rows, 1):
        for name in (f"card{card}", f"renderD{render}"):
            host.path(f"{folder}/drm/{name}").mkdir(parents=True)
        facts = f"drm_render_minor {render}\nlocation_id {location}\ndomain 0\nunique_id {unique}\n"
        host.write(f"{NODES}/{node}/properties", facts)


def add_intel(host):
    """No card0; card and render numbers unrelated; one function that has virtual functions."""
    for address, driver, card, render, vfs in (
        ("e1", "xe", 21, 151, 0),
        ("e0", "i915", 22, 150, 0),
        ("d0", "i915", 23, 152, 4),
    ):
        device = f"/sys/bus/pci/devices/0000:{address}:00.0"
        for name, text in {"vendor": "0x8086", "device": "0x56c0", "sriov_numvfs": vfs}.items():
            host.write(f"{device}/{name}", f"{text}\n")
        host.link(f"{device}/driver", f"../../drivers/{driver}")
        for name in (f"card{card}", f"renderD{render}", "controlD65"):
            host.path(f"{device}/drm/{name}").mkdir(parents=True)
        for name in (f"card{card}", f"card{card}-DP-1"):
            host.link(
                f"/sys/class/drm/{name}/device", f"../../../bus/pci/devices/0000:{address}:00.0"
            )


class Nvml:
    """Installs the stand-in library on a simulated host, and sets what it answers."""

    def __init__(self, host, library, libs=LIBS, version=sim.VERSION):
        self.host = host
        host.write(f"{libs}/libnvidia-ml.so.{version}", library.read_bytes(), 0o755)
        self.set("cuda", 12040)
        self.set("version", version)
        self.set("count", len(host.minors))
        for index, minor in enumerate(host.minors):
            self.set(f"{sim.address(index)}/minor", minor)
            self.set(f"{sim.address(index)}/uuid", sim.uuid(index))
            self.set(f"{sim.address(index)}/brand", 2)

    def set(self, name, value):
        self.host.write(f"/run/nvml/{name}", str(value))

    def add_mig(self, index, place, gi, uuid):
        self.host.add_mig_device(index, gi)
        for name, value in {"uuid": uuid, "gi": gi, "ci": 0}.items():
            self.set(f"{sim.address(index)}/mig{place}/{name}", value)

    def calls(self):
        path = self.host.path("/run/nvml/calls")
        return path.read_text().splitlines() if path.exists() else []


INFORMATION = "/proc/driver/nvidia/gpus/{}/information"


def scratch_in_guest():
    folder = Path("/mnt")
    mount("tmpfs", folder, "tmpfs", data="mode=755")
    for kind in ("proc", "sysfs"):  # a user namespace may mount these only while one is uncovered
        (folder / kind).mkdir()
        mount(kind, folder / kind, kind)
    return folder


@contextmanager
def twelve_gpus(scratch):
    """For all of a guest's processes, with the driver where the GPU Operator puts it."""
    simulated = sim.SimulatedHost(scratch / "host").with_nvidia([*MINORS, *range(4, 12)])
    simulated.path("/run/nvml").mkdir()
    covered = ("/proc/driver", "/proc/devices", "/sys/bus/pci/devices", "/run/nvidia", "/run/nvml")
    for path in covered[3:]:
        Path(path).mkdir()
    with namespace.active(simulated, covered):
        yield simulated


def make_host_nodes(host):
    """Rootless engines and a device plugin's device specs need them."""
    uvm = host.majors["nvidia-uvm"]
    nodes = {f"nvidia{minor}": (195, minor) for minor in host.minors}
    nodes |= {"nvidiactl": (195, 255), "nvidia-uvm": (uvm, 0), "nvidia-uvm-tools": (uvm, 1)}
    for name, numbers in nodes.items():
        if not Path("/dev", name).exists():
            run("mknod", "-m", "666", f"/dev/{name}", "c", *numbers)


def swap_minors(host):
    """GPUs 0 and 1 had 2 and 3."""
    for index in (0, 1):
        path = host.path(f"/proc/driver/nvidia/gpus/{sim.address(index)}/information")
        path.write_text(
            re.sub(r"(?<=Minor: \t )\d", lambda n: str(5 - int(n[0])), path.read_text())
        )


def install_cuda(sees, result="index * index"):
    for stem in ("libcuda", "libnvidia-ml"):
        flags = (
            "-shared",
            "-fPIC",
            f"-DSEES={sees}",
            f"-DRESULT={result}",
            f"-Wl,-soname,{stem}.so.1",
        )
        compile_c(TESTS / "support/c/cuda.c", f"{LIBS}/{stem}.so.{sim.VERSION}", *flags)

"""A simulated GPU host, shared by the demo, the tests and the benchmarks.

Only the driver is simulated. Its nodes have real majors and nothing behind them, so the kernel
judges access: open() gives ENXIO where the device cgroup allows it, and EPERM where it does not.
"""

import os
import shutil
from pathlib import Path

from ..vendors.nvidia.catalog import by_name
from ..vendors.nvidia.search import MULTIARCH
from .library import shared_object

VERSION = "550.54.15"
OPERATOR_ROOT = "/run/nvidia/driver"
LIBRARY_FOLDER = f"/usr/lib/{MULTIARCH}"
COVERED = (
    "/proc/driver",
    "/proc/devices",
    "/sys/class",
    "/sys/bus/pci/devices",
    "/sys/module",
    "/sys/devices/platform",
    "/etc/gpuhook",
    "/var/log",
    "/run",
    "/dev",
)
DYNAMIC_DRIVERS = ["nvidia-uvm", "nvidia-caps", "gdrdrv", "nvidia-caps-imex-channels"]
DYNAMIC_DRIVERS += ["nvidia-nvswitch", "nvidia-fs", "kfd"]
# A data-centre driver's libraries: the SONAME's number, or None where it is the full version.
LIBRARIES = {
    0: "libGLX_nvidia libEGL_nvidia",
    1: "libcuda libcudadebugger libnvcuvid libnvoptix libGLESv1_CM_nvidia libvdpau_nvidia ~ml ~cfg "
    "~opencl ~ptxjitcompiler ~allocator ~encode ~opticalflow ~fbc ~ngx",
    2: "libGLESv2_nvidia",
    4: "~nvvm",
    None: "~gpucomp ~pkcs11-openssl3 ~eglcore ~glcore ~tls ~glsi ~rtcore ~glvkspirv",
}
FIXED_MAJORS = "195 nvidia\n195 nvidia-modeset\n195 nvidiactl\n"
PARAMS = (
    "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\n"
    "ImexChannelCount: 2048\n"
)
MANIFESTS = {
    "etc/vulkan/icd.d/nvidia_icd.json": '"libGLX_nvidia.so.0", "api_version": "1.3.277"',
    "usr/share/glvnd/egl_vendor.d/10_nvidia.json": '"libEGL_nvidia.so.0"',
}
SMI = """#!/bin/sh
for node in /dev/nvidia[0-9]*; do [ -r "$node" ] && echo "simulated GPU at $node"; done
exit 0
"""


def uuid(index: int) -> str:
    return f"GPU-12345678-1234-1234-1234-12345678{index:04d}"


def address(index: int) -> str:
    return f"0000:{0x10 + 8 * index:02x}:00.0"


class SimulatedHost:
    """The host's files below `root`. Each method adds one thing."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.minors: list[int] = []
        # Numbers that no real driver has, from where the kernel's second dynamic range starts.
        self.real_devices = Path("/proc/devices").read_text()
        taken = self.real_devices.split()
        free = (major for major in range(510, 384, -1) if str(major) not in taken)
        self.majors = dict(zip(DYNAMIC_DRIVERS, free, strict=False))
        self.mkdir(*(path for path in COVERED if path not in ("/proc/devices", "/dev")))
        self.publish_majors()

    def path(self, path: str) -> Path:
        return self.root / path.lstrip("/")

    def mkdir(self, *paths: str) -> None:
        for path in paths:
            self.path(path).mkdir(parents=True, exist_ok=True)

    def write(self, path: str, content: str | bytes, mode: int = 0o644) -> Path:
        file = self.path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        file.chmod(mode)
        return file

    def link(self, path: str, target: str) -> None:
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).unlink(missing_ok=True)
        self.path(path).symlink_to(target)

    def remove(self, path: str) -> None:
        shutil.rmtree(self.path(path))

    def publish_majors(self) -> None:
        rows = "".join(f"{major:3} {name}\n" for name, major in self.majors.items())
        characters, _, blocks = self.real_devices.partition("\nBlock devices:")
        kept = [row for row in characters.splitlines() if row.split()[-1] not in DYNAMIC_DRIVERS]
        text = "\n".join(kept) + f"\n{FIXED_MAJORS}{rows}\nBlock devices:{blocks}"
        self.write("/proc/devices", text)

    def load_driver(self, version: str = VERSION) -> None:
        module = f"NVIDIA UNIX {os.uname().machine} Kernel Module  {version}  Tue Mar  5 2024"
        text = f"NVRM version: {module}\nGCC version:  gcc version 11.4.1\n"
        self.write("/proc/driver/nvidia/version", text)
        self.write("/proc/driver/nvidia/params", PARAMS)
        self.write("/proc/driver/nvidia/registry", 'Binary: ""\n')
        rows = ["config 1", "monitor 2"]
        self._capability("mig/config", 1, 0o400)
        self._capability("mig/monitor", 2)
        self._capability("fabric-imex-mgmt", 4323, 0o400)
        self.mkdir("/sys/module/nvidia_modeset")
        for gpu, gi in ((gpu, gi) for gpu in range(8) for gi in range(15)):
            rows.append(f"gpu{gpu}/gi{gi}/access {cap_minor(gpu, gi)}")
            rows += [f"gpu{gpu}/gi{gi}/ci{c}/access {cap_minor(gpu, gi, c)}" for c in range(8)]
        self.write("/proc/driver/nvidia-caps/mig-minors", "\n".join(rows) + "\n")

    def add_gpu(self, minor: int, model: str = "NVIDIA A100-SXM4-80GB") -> None:
        index = len(self.minors)
        self.minors.append(minor)
        self.write(
            f"/proc/driver/nvidia/gpus/{address(index)}/information",
            f"Model: \t\t {model}\nIRQ:   \t\t {90 + index}\nGPU UUID: \t {uuid(index)}\n"
            f"Video BIOS: \t 92.00.36.00.10\nBus Type: \t PCIe\nDMA Size: \t 47 bits\n"
            f"DMA Mask: \t 0x7fffffffffff\nBus Location: \t {address(index)}\n"
            f"Device Minor: \t {minor}\nGPU Firmware: \t N/A\nGPU Excluded:\t No\n",
        )
        drm = f"/sys/bus/pci/devices/{address(index)}/drm"
        self.mkdir(f"{drm}/card{index + 1}", f"{drm}/renderD{128 + index}")
        self.mkdir(f"/proc/driver/nvidia/capabilities/gpu{minor}/mig")

    def add_mig_device(self, index: int, gi: int, ci: int = 0) -> None:
        minor = self.minors[index]
        self._capability(f"gpu{minor}/mig/gi{gi}/access", cap_minor(minor, gi))
        self._capability(f"gpu{minor}/mig/gi{gi}/ci{ci}/access", cap_minor(minor, gi, ci))

    def _capability(self, path: str, minor: int, mode: int = 0o444) -> None:
        text = f"DeviceFileMinor: {minor}\nDeviceFileMode: {mode}\nDeviceFileModify: 1\n"
        self.write(f"/proc/driver/nvidia/capabilities/{path}", text)

    def install_driver(
        self, root: str = OPERATOR_ROOT, version: str = VERSION, folder: str = LIBRARY_FOLDER
    ) -> None:
        for stem, number in by_name(LIBRARIES).items():
            name = f"{stem}.so.{version}"
            soname = name if number is None else f"{stem}.so.{number}"
            self.write(f"{root}{folder}/{name}", shared_object(soname), 0o755)
            if soname != name:
                self.link(f"{root}{folder}/{soname}", name)
        self.write(f"{root}/usr/bin/nvidia-smi", SMI, 0o755)
        self.write(f"{root}/lib/firmware/nvidia/{version}/gsp_ga10x.bin", "firmware")
        for path, fields in MANIFESTS.items():
            text = f'{{"file_format_version": "1.0.0", "ICD": {{"library_path": {fields}}}}}'
            self.write(f"{root}/{path}", text)

    def with_nvidia(self, minors: list[int], root: str = OPERATOR_ROOT) -> SimulatedHost:
        self.load_driver()
        self.install_driver(root)
        for minor in minors:
            self.add_gpu(minor)
        return self


def cap_minor(gpu: int, gi: int, ci: int | None = None) -> int:
    return 3 + gpu * 135 + gi * 9 + (0 if ci is None else 1 + ci)

"""Small images and bundles for real runtimes."""

import re
import shutil
import subprocess
from pathlib import Path

from ..base.programs import SYSTEM_PATH
from ..oci.bundle import Config
from ..oci.entry import hook_entry
from ..vendors import NVIDIA, VENDORS


def copy_program(program: str | Path, rootfs: Path, place: str) -> None:
    """Copy one of the host's programs into an image, with the libraries that it loads."""
    listing = subprocess.run(["ldd", program], capture_output=True, text=True, check=False).stdout
    libraries = {path: path for path in re.findall(r"(/.+) \(0x", listing)}
    for source, target in ({str(program): place} | libraries).items():
        copy = rootfs / target.lstrip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)


def marker(name: str, vendor: str = NVIDIA.name) -> Config:
    """The mount that asks for `name`."""
    place = f"{VENDORS[vendor].markers}/{name}"
    return {"destination": place, "type": "bind", "source": "/dev/null", "options": ["rbind"]}


def config(args: list[str], env: list[str], markers: list[str]) -> Config:
    """An unprivileged container as engines describe one, with our hook."""
    options = ["nosuid", "mode=755"]
    return {
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "process": {
            "user": {"uid": 0, "gid": 0},
            "args": args,
            "env": [f"PATH={SYSTEM_PATH}", *env],
            "cwd": "/",
            "capabilities": {},
        },
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": options},
            *map(marker, markers),
        ],
        "hooks": {"createRuntime": [hook_entry()]},
        "linux": {
            "namespaces": [{"type": kind} for kind in ("pid", "mount", "ipc")],
            "resources": {"devices": [{"allow": False, "access": "rwm"}]},
            "maskedPaths": ["/proc/kcore"],
        },
    }

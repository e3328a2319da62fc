"""Have systemd write our CDI specs anew at each boot, and whenever a driver is loaded."""

import os
import shutil
from pathlib import Path

from ..base import files
from ..base.programs import program
from ..host.settings import IS_CHARTS
from . import cdi

NAME = "gpuhook-cdi.service"
UNIT = Path("/etc/systemd/system", NAME)
WANTED = UNIT.parent / "multi-user.target.wants" / NAME
RULE = Path("/etc/udev/rules.d/90-gpuhook-cdi.rules")
KEPT = Path("/var/lib/gpuhook/cdi")
ENGINES = "containerd crio docker kubelet podman podman-restart"
MODULES = "nvidia|nvidia_uvm|amdgpu|i915|xe"


def cover(spec: Path) -> None:
    """If engines read it, and it is not the chart's, whose pod keeps specs current itself."""
    lasting, passing = (spec.resolve().parent == folder.resolve() for folder in cdi.FOLDERS)
    if not (lasting or passing) or IS_CHARTS or not os.path.isdir("/run/systemd/system"):
        return
    if passing:  # a reboot leaves no trace of its kind and its choice of devices
        KEPT.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(spec, KEPT / spec.name)
    path = program("gpuhook").translate({ord(c): f"\\x{ord(c):02x}" for c in '"\\\n'})
    engines = [f"{name}.service" for name in ENGINES.split()]
    unit = f"""# Written by `gpuhook cdi generate`.
[Unit]
Description=Keep gpuhook's CDI specs current
After=systemd-modules-load.service
Before={" ".join(engines)} systemd-user-sessions.service
StartLimitIntervalSec=0

[Service]
Type=oneshot
ExecStart=-{shutil.which("cp")} -rnT {KEPT} {cdi.FOLDERS[1]}
ExecStart="{path.replace("%", "%%")}" watch --once
TimeoutStartSec=60
"""
    start = f"{shutil.which('systemctl')} --no-block start {NAME}"
    rule = f'ACTION=="add", SUBSYSTEM=="module", KERNEL=="{MODULES}", RUN+="{start}"\n'
    for file, text in {UNIT: unit, RULE: rule}.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        files.replace(str(file), text.encode())
    WANTED.parent.mkdir(exist_ok=True)
    WANTED.unlink(missing_ok=True)
    WANTED.symlink_to(UNIT)


def remove() -> None:
    for path in (RULE, WANTED, UNIT, *KEPT.glob("*")):
        path.unlink(missing_ok=True)

"""The commands and flags of nvidia-ctk, other than `hook`."""

import json

from ..host.settings.keys import Settings
from ..model.cdi import CdiSpec
from ..model.errors import Refusal, quoted
from ..vendors.nvidia import driver

INSTEAD = {
    "runtime": "gpuhook setup ENGINE --nvidia-runtime",
    "config": "gpuhook config",
    "cdi": "gpuhook list",
    "system": "gpuhook watch --once",
    "info": "gpuhook doctor",
}
# Flags, each with the setting that takes its place.
SETTINGS = {"driver-root": "driver_root", "dev-root": "device_root"}
NEEDLESS = """config-search-path mode discovery-mode library-search-path nvidia-cdi-hook-path
nvidia-ctk-path ldconfig-path disable-hook disable-hooks enable-hook enable-hooks feature-flag
feature-flags device-name-strategy csv.file csv.ignore-pattern csv.compat-container-root"""
# The flags that matter, and the variables that set them, as in nvidia-cdi-refresh.env.
VARIABLES = {
    "output": "NVIDIA_CTK_CDI_OUTPUT_FILE_PATH",
    "format": "NVIDIA_CTK_CDI_GENERATE_OUTPUT_FORMAT",
    "device-id": "NVIDIA_CTK_CDI_GENERATE_DEVICE_IDS",
} | {flag: f"NVIDIA_CTK_{flag.upper().replace('-', '_')}" for flag in SETTINGS}
for _flag in ("mode", "vendor", "class", "no-all-device"):
    VARIABLES[_flag] = f"NVIDIA_CTK_CDI_GENERATE_{_flag.upper().replace('-', '_')}"


def check(others: dict[str, tuple[str, ...]], settings: Settings) -> None:
    """The hook finds the driver at each start, so a root that only the spec knew would be lost."""
    for mode in (*others["mode"], *others["discovery_mode"]):
        if mode not in ("auto", "nvml", "csv", "wsl"):
            raise Refusal(f"gpuhook has no mode {quoted(mode)}", "see docs/migration.md")
    for flag, key in SETTINGS.items():
        for root in others[flag.replace("-", "_")]:
            known = [getattr(settings, key)] if getattr(settings, key) else driver.ROOTS
            if root.rstrip("/") not in (path.rstrip("/") for path in known):
                remedy = f"set {key} = {json.dumps(root)} in /etc/gpuhook/config.toml"
                raise Refusal(f"--{flag} would not reach the hook", remedy)


def narrow(spec: CdiSpec, ids: tuple[str, ...], *, with_all: bool) -> None:
    """To the devices that --device-id names."""
    wanted = {name for value in ids for name in value.split(",")} - {"all"}
    if unknown := wanted - {device.name for device in spec.devices}:
        raise Refusal(f"unknown GPU {quoted(min(unknown))}", "see `gpuhook list`")
    spec.devices = [
        device
        for device in spec.devices
        if (device.name in wanted if wanted else with_all or device.name != "all")
    ]

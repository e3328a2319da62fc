"""Translate NVIDIA Container Toolkit's config.toml."""

from collections.abc import Iterator

from ..host.settings.keys import CAPABILITIES

FILE = "/etc/nvidia-container-runtime/config.toml"
ENV_KEY = "accept-nvidia-visible-devices-envvar-when-unprivileged"
NEEDLESS = {
    "accept-nvidia-visible-devices-as-volume-mounts": "markers are always accepted",
    "nvidia-container-cli.ldconfig": "gpuhook never runs ldconfig",
    "nvidia-container-cli.no-cgroups": "gpuhook decides that for each container",
    "nvidia-container-runtime.mode": "gpuhook has one mode",
    "swarm-resource": "Docker Swarm's resources are not supported",
}


def translate(table: dict[str, object]) -> tuple[dict[str, object], list[str]]:
    """Our settings, and a remark on each key that is not carried over."""
    values: dict[str, object] = {}
    remarks = []
    for key, value in ({ENV_KEY: True} | dict(_flatten(table))).items():
        match key, value:
            case _, True if key == ENV_KEY:
                remarks.append(
                    f"{key} (true, NVIDIA's default) would weaken isolation and is not imported: "
                    'any container could take any GPU. For a single tenant: trust_env = "always"'
                )
            case _, False if key == ENV_KEY:
                remarks.append(
                    f"{key} = false still trusts CAP_SYS_ADMIN alone, which would weaken isolation "
                    'and is not imported. For the same rule: trust_env = "sys-admin"'
                )
            case "disable-require", bool():
                values["check_requirements"] = not value
            case "supported-driver-capabilities", str():
                names = [name.strip() for name in value.split(",") if name.strip()]
                values["capabilities"] = list(CAPABILITIES) if "all" in names else names
            case "nvidia-container-cli.root", str():
                values["driver_root"] = value
            case "nvidia-container-cli.load-kmods", bool():
                values["load_modules"] = value
            case "nvidia-container-runtime.log-level", str():
                values["debug"] = value.lower() in ("debug", "trace")
            case "nvidia-container-runtime.debug" | "nvidia-container-cli.debug", str():
                if not value.startswith("/") or value.startswith("/dev/"):
                    remarks.append(f"{key} is dropped: it names no file by its full path")
                elif "runtime" in key or "log_file" not in values:  # gpuhook has one log
                    values["log_file"] = value
                else:
                    remarks.append(f"{key} is dropped: gpuhook has one log")
            case "nvidia-container-runtime.runtimes", [str(only)]:
                values["runtime"] = only
            case "nvidia-container-runtime.runtimes", list():
                remarks.append(f"{key} is dropped: set `runtime` to one, or get runc, else crun")
            case ("nvidia-container-runtime.modes.legacy.cuda-compat-mode", "disabled") | (
                "features.disable-cuda-compat-lib-hook",
                True,
            ):
                values["cuda_compat"] = "never"
            case _:
                remarks.append(f"{key} is dropped: {NEEDLESS.get(key, 'it has no counterpart')}")
    return values, remarks


def _flatten(table: dict[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if isinstance(value, dict) and prefix.count(".") < 4:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value

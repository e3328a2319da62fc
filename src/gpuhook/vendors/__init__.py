"""Each vendor's facts. This table is all that a container without GPUs loads of them."""

from ..model.spec import is_number, split
lazy from ..host import Host

NVIDIA_MAJOR = 195
NVIDIA_FIRST_CONTROL_MINOR = 248
DRM_MAJOR = 226
# Every request by marker or by env has one of these in its text, however its paths are spelled.
MARKERS_WORD = "-container-devices"
VARIABLE_WORDS = (b"_VISIBLE_DEVICES=", b"CUDA_VERSION=", b"DOCKER_RESOURCE_")
CSV_FOLDER = "/etc/nvidia-container-runtime/host-files-for-container.d"  # Jetson's
DOCKERS_HOOK = "nvidia-container-runtime-hook"  # what `docker run --gpus` calls


class Vendor:
    def __init__(self, name: str, driver_path: str, *, is_drm: bool) -> None:
        self.name = name
        self.markers = f"/var/run/{name}{MARKERS_WORD}"
        self.variable = f"{name.upper()}_VISIBLE_DEVICES"
        self.cdi_kind = f"{name}.com/gpu"
        self.driver_path = driver_path  # present only while its kernel driver is
        self.is_drm = is_drm  # its GPUs need nodes, and no files of the host's
        self.major = DRM_MAJOR if is_drm else NVIDIA_MAJOR
        self.node_prefix = "/dev/dri/" if is_drm else "/dev/nvidia"
        # As with NVIDIA's own spec, a CDI device brings every further node.
        self.cdi_env = [] if is_drm else [f"{self.variable}=void", "NVIDIA_DRIVER_CAPABILITIES=all"]

    def may_own(self, major: int, minor: int) -> bool:
        """Whose a DRM node is, only the host can tell."""
        return major == self.major and (self.is_drm or minor < NVIDIA_FIRST_CONTROL_MINOR)

    def platform(self, host: Host) -> str:
        """ "Jetson" or "WSL", where NVIDIA's GPUs are not in procfs."""
        if self.is_drm or host.names("/proc/driver/nvidia/gpus"):
            return ""
        is_wsl = host.exists("/dev/dxg") and host.exists("/usr/lib/wsl/lib/libcuda.so.1")
        return "WSL" if is_wsl else "Jetson" if host.names(CSV_FOLDER) else ""

    def has_driver(self, host: Host) -> bool:
        return host.exists(self.driver_path) or bool(self.platform(host))

    def swarms_ids(self, env: dict[str, str]) -> list[str]:
        """Swarm names a replica's resources in variables that are named as the node has them."""
        keys = () if self.is_drm else (key for key in env if key.startswith("DOCKER_RESOURCE_"))
        names = (name for key in keys for name in split(env[key]))
        return [name for name in names if name.upper().startswith(("GPU-", "MIG-"))]

    def implied_ids(self, env: dict[str, str]) -> list[str]:
        """Without the variable."""
        return ["all"] if not self.is_drm and is_legacy_cuda_image(env) else []


NVIDIA = Vendor("nvidia", "/proc/driver/nvidia/version", is_drm=False)
AMD = Vendor("amd", "/sys/class/kfd", is_drm=True)
INTEL = Vendor("intel", "/sys/class/drm", is_drm=True)
VENDORS = {vendor.name: vendor for vendor in (NVIDIA, AMD, INTEL)}
MARKER_REMEDY = "ask for nvidia.com/gpu among the pod's resources, or with a marker mount"
# These hand GPUs to any container that asks by env, and are what gpuhook replaces.
WRAPPERS = ("nvidia-container-runtime", "nvidia-container-toolkit", "amd-container-runtime")
RUNTIME_NAME = "nvidia"  # what Compose, the ECS agent, k3s and the GPU Operator ask for


def is_legacy_cuda_image(env: dict[str, str]) -> bool:
    """Images from before NVIDIA_REQUIRE_CUDA ask for everything by saying nothing."""
    return bool(env.get("CUDA_VERSION")) and not env.get("NVIDIA_REQUIRE_CUDA")


def is_lasting(name: str) -> bool:
    """Whether an id is a UUID or a PCI address, which stay with a device as indexes do not."""
    name = name.rpartition("=")[2].lower()
    return name.startswith(("gpu-", "mig-", "0x")) or ("." in name and ":" in name)


def drm_minor(name: str) -> int | None:
    """The kernel names a DRM node after its minor. Connectors and controlD* are no nodes."""
    number = name.removeprefix("card").removeprefix("renderD")
    return int(number) if number != name and is_number(number) else None

"""The one declaration of each setting: its type, which values it takes, its meaning and default.

Annotations are evaluated only when the files are validated, so they cost a start nothing.
"""

lazy from collections.abc import Sequence
lazy from typing import Annotated

TRUST = ("privileged", "sys-admin", "always")
SHARED = ("gds", "mofed", "nvswitch", "mps")
CAPABILITIES = ("compute", "utility", "graphics", "video", "display", "ngx", "compat32")
COMPAT = ("auto", "always", "never")
PATH, PATH_OR_EMPTY, PROGRAM, NAMESPACE = "^/", "^(/|$)", "^(/|[^/]*$)", "^[a-z0-9-]{1,63}$"
GPU_ID = "^[0-9A-Za-z:./-]+$"


class Settings:
    """Beside its type each has its choices, or the pattern of its text, or None."""

    trust_env: Annotated[str, TRUST, "Whose environment variables may select GPUs."] = "privileged"
    trusted_namespaces: Annotated[
        Sequence[str], NAMESPACE, "Whose pods may use env without privilege, under NRI."
    ] = ()
    shared_devices: Annotated[
        Sequence[str], SHARED, "Host-wide devices that unprivileged containers with a GPU may have."
    ] = ()
    reserved_gpus: Annotated[
        Sequence[str], GPU_ID, "Ids that `all` skips, and that are refused by name."
    ] = ()
    capabilities: Annotated[
        Sequence[str], CAPABILITIES, "Which parts of the driver containers get."
    ] = CAPABILITIES
    driver_root: Annotated[str, PATH_OR_EMPTY, "Where the driver's files are. Empty: search."] = ""
    device_root: Annotated[
        str, PATH_OR_EMPTY, "The folder that holds the driver's dev/. Empty: search."
    ] = ""
    library_dirs: Annotated[
        Sequence[str], PATH, "More folders of the driver's libraries, inside its root."
    ] = ()
    load_modules: Annotated[
        bool, None, "Load the driver's modules, and make the host's nodes, on demand."
    ] = True
    check_requirements: Annotated[bool, None, "Enforce images' NVIDIA_REQUIRE_* variables."] = True
    cuda_compat: Annotated[
        str, COMPAT, "When an image's newer CUDA compatibility libraries win over the host's."
    ] = "auto"
    runtime: Annotated[
        str, PROGRAM, "What gpuhook-runc runs. Empty: runc, else crun, from PATH."
    ] = ""
    log_file: Annotated[str, PATH, "Where decisions are logged."] = "/var/log/gpuhook.log"
    debug: Annotated[bool, None, "Also log each GPU container's whole plan."] = False

    is_checked = True  # or else only `runtime`, `log_file` and `trust_env` have been read
    error = ""  # why the files are not in force; no GPU is granted until it is mended

    def reserved(self, vendor: str) -> list[str]:
        """An id may have its vendor before it. Any other vendor's then names no GPU."""
        return [name.removeprefix(f"{vendor}:") for name in self.reserved_gpus]

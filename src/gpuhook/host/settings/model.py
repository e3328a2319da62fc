"""What each setting means and which values it takes."""

import difflib
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from ...model.errors import Refusal, quoted
from .defaults import Settings


def _absolute(path: str) -> str:
    if not path.startswith("/") or not path.isprintable():
        raise ValueError("should be an absolute path")
    return path


def _program(name: str) -> str:
    if not name.isprintable() or ("/" in name and not name.startswith("/")):
        raise ValueError("should be a program's name or its absolute path")
    return name


Path = Annotated[str, AfterValidator(_absolute)]
OptionalPath = Annotated[str, AfterValidator(lambda path: path and _absolute(path))]
Capability = Literal["compute", "utility", "graphics", "video", "display", "ngx", "compat32"]


class Model(BaseModel):
    """gpuhook's settings: /etc/gpuhook/config.toml, then /etc/gpuhook/conf.d/*.toml."""

    model_config = ConfigDict(
        title="gpuhook settings",
        extra="forbid",
        strict=True,
    )

    trust_env: Literal["privileged", "sys-admin", "always"] = Field(
        Settings.trust_env,  # type: ignore[arg-type]
        description="Whose environment variables may select GPUs.",
    )
    shared_devices: list[Literal["gds", "mofed", "nvswitch", "mps"]] = Field(
        list(Settings.shared_devices),  # type: ignore[arg-type]
        description="Host-wide devices that unprivileged containers with a GPU may have.",
    )
    capabilities: list[Capability] = Field(
        list(Settings.capabilities),  # type: ignore[arg-type]
        description="Which parts of NVIDIA's driver containers get.",
    )
    driver_root: OptionalPath = Field(
        Settings.driver_root, description="Where NVIDIA's driver files are. Empty: search."
    )
    device_root: OptionalPath = Field(
        Settings.device_root, description="The folder that holds the driver's dev/. Empty: search."
    )
    library_dirs: list[Path] = Field(
        list(Settings.library_dirs),
        description="More folders, inside the driver root, that hold the driver's libraries.",
    )
    load_modules: bool = Field(
        Settings.load_modules,
        description="Load NVIDIA's modules, and make the host's own nodes, on demand.",
    )
    check_requirements: bool = Field(
        Settings.check_requirements, description="Enforce images' NVIDIA_REQUIRE_* variables."
    )
    cuda_compat: Literal["auto", "always", "never"] = Field(
        Settings.cuda_compat,  # type: ignore[arg-type]
        description="When an image's newer CUDA compatibility libraries win over the host's.",
    )
    runtime: Annotated[str, AfterValidator(_program)] = Field(
        Settings.runtime, description="What gpuhook-runc runs. Empty: runc, else crun, from PATH."
    )
    log_file: Path = Field(Settings.log_file, description="Where decisions are logged.")
    debug: bool = Field(Settings.debug, description="Also log each GPU container's whole plan.")


def validate(path: str, table: dict[str, Any]) -> dict[str, Any]:
    try:
        return Model.model_validate(table).model_dump(exclude_unset=True)
    except ValidationError as error:
        first = error.errors()[0]
    key = str(first["loc"][0])
    if first["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key, Model.model_fields, 1)
        guess = f"did you mean {close[0]}? " if close else ""
        raise Refusal(
            f"{path}: unknown key {quoted(key)}",
            f"{guess}valid keys: {', '.join(Model.model_fields)}",
        )
    wanted = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
    wanted = wanted.replace("a valid boolean", "true or false, without quotes")
    raise Refusal(f"{path}: {key} cannot be {quoted(first['input'])}", f"it {wanted}")

"""What each setting means and which values it takes."""

import difflib
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, ValidationError, create_model

from ...model.errors import Refusal, quoted
from .defaults import TRUST, Settings, is_path, is_program


def _absolute(path: str) -> str:
    if not is_path(path):
        raise ValueError("should be an absolute path")
    return path


def _program(name: str) -> str:
    if not is_program(name):
        raise ValueError("should be a program's name or its absolute path")
    return name


Path = Annotated[str, AfterValidator(_absolute), Field(json_schema_extra={"pattern": "^/"})]
OptionalPath = Annotated[
    str,
    AfterValidator(lambda path: path and _absolute(path)),
    Field(json_schema_extra={"pattern": "^(/|$)"}),
]
Program = Annotated[str, AfterValidator(_program)]
Namespace = Annotated[str, Field(pattern="^[a-z0-9-]{1,63}$")]
Capability = Literal["compute", "utility", "graphics", "video", "display", "ngx", "compat32"]
FIELDS = {
    "trust_env": (Literal[TRUST], "Whose environment variables may select GPUs."),
    "trusted_namespaces": (list[Namespace], "Whose pods may use env without privilege, under NRI."),
    "shared_devices": (
        list[Literal["gds", "mofed", "nvswitch", "mps"]],
        "Host-wide devices that unprivileged containers with a GPU may have.",
    ),
    "capabilities": (list[Capability], "Which parts of the driver containers get."),
    "driver_root": (OptionalPath, "Where the driver's files are. Empty: search."),
    "device_root": (OptionalPath, "The folder that holds the driver's dev/. Empty: search."),
    "library_dirs": (list[Path], "More folders of the driver's libraries, inside its root."),
    "load_modules": (bool, "Load the driver's modules, and make the host's nodes, on demand."),
    "check_requirements": (bool, "Enforce images' NVIDIA_REQUIRE_* variables."),
    "cuda_compat": (
        Literal["auto", "always", "never"],
        "When an image's newer CUDA compatibility libraries win over the host's.",
    ),
    "runtime": (Program, "What gpuhook-runc runs. Empty: runc, else crun, from PATH."),
    "log_file": (Path, "Where decisions are logged."),
    "debug": (bool, "Also log each GPU container's whole plan."),
}
DEFAULTS = {k: list(v) if type(v) is tuple else v for k, v in vars(Settings).items()}
_with_defaults: dict[str, Any] = {
    key: (kind, Field(DEFAULTS[key], description=text)) for key, (kind, text) in FIELDS.items()
}
Model = create_model(
    "Model",
    __doc__="gpuhook's settings: /etc/gpuhook/config.toml, then /etc/gpuhook/conf.d/*.toml.",
    __config__=ConfigDict(title="gpuhook settings", extra="forbid", strict=True),
    **_with_defaults,
)


def validate(path: str, table: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(Model.model_validate(table).model_dump(exclude_unset=True))
    except ValidationError as error:
        first = error.errors()[0]
    key = str(first["loc"][0])
    if first["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key, FIELDS, 1)
        guess = f"did you mean {close[0]}? " if close else ""
        cause = f"{path}: unknown key {quoted(key)}"
        raise Refusal(cause, f"{guess}valid keys: {', '.join(FIELDS)}")
    wanted = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
    wanted = wanted.replace("a valid boolean", "true or false, without quotes")
    raise Refusal(f"{path}: {key} cannot be {quoted(first['input'])}", f"it {wanted}")

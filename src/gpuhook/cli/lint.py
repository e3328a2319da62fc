"""Faults in a config.json that the start path reads past, and a runtime would not."""

from pydantic import BaseModel, ConfigDict, ValidationError

from ..errors import quoted
from ..fastjson import Json


class Part(BaseModel):
    model_config = ConfigDict(strict=True)


class Mount(Part):
    destination: str
    source: str | None = None
    options: list[str] | None = None


class Device(Part):
    type: str | None = None
    major: int | None = None
    minor: int | None = None


class Rule(Device):
    allow: bool | None = None
    access: str | None = None


class Resources(Part):
    devices: list[Rule | None] | None = None


class Linux(Part):
    devices: list[Device | None] | None = None
    resources: Resources | None = None


class Config(Part):
    mounts: list[Mount | None] | None = None
    linux: Linux | None = None


def faults(config: Json) -> list[str]:
    try:
        Config.model_validate(config)
    except ValidationError as error:
        return [
            f"config.json: {'.'.join(map(str, e['loc']))} is {quoted(e['input'])}: {e['msg']}"
            for e in error.errors()[:10]
        ]
    return []

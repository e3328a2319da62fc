"""Faults in a config.json that the start path reads past, and a runtime would not."""

from pydantic import BaseModel, ConfigDict, ValidationError

from ..bundle import Bundle
from ..errors import Refusal, quoted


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


def check(bundle: Bundle) -> None:
    try:
        Config.model_validate(bundle.config)
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc']))} is {quoted(fault['input'])} ({fault['msg']})"
            for fault in error.errors()[:3]
        ]
        raise Refusal(f"{bundle.path}: {', '.join(faults)}", "correct the file") from None

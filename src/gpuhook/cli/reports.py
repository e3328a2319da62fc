"""The shape of each command's --json output. `gpuhook config schema NAME` prints it."""

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class Report(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class Request(Report):
    vendor: str
    source: Literal["marker", "engine", "env"]
    ids: list[str]
    trusted: bool
    reason: str


class Device(Report):
    path: str
    major: int
    minor: int


class Rule(Report):
    allow: bool
    type: str
    major: int
    minor: int
    access: str


class Mount(Report):
    source: str
    destination: str


class Inspect(Report):
    privileged: bool
    requests: list[Request]
    refusal: str | None
    modules: list[str]
    gpus: list[str]
    devices: list[Device]
    rules: list[Rule]
    mounts: list[Mount]
    notes: list[str]


class Gpu(Report):
    vendor: str
    model: str
    mig: bool
    usable: bool
    ids: list[str]


class Driver(Report):
    version: str
    root: str | None
    problem: str | None


class List(Report):
    driver: Driver | None
    gpus: list[Gpu]
    features: dict[str, bool]


class Container(Report):
    container: str | None
    pod: str | None
    name: str | None
    pid: int
    source: str
    gpus: list[str]
    devices: list[str]
    lost: list[str]
    outdated: str | None


class Status(Report):
    ok: bool
    containers: list[Container]
    shared: dict[str, list[str | None]]


class Finding(Report):
    check: str
    verdict: Literal["ok", "warn", "fail"]
    message: str
    remedy: str


class Doctor(Report):
    ok: bool
    findings: list[Finding]


class Check(Report):
    gpu: str
    check: str
    verdict: Literal["pass", "fail", "unproven"]
    detail: str


class Verify(Report):
    ok: bool
    complete: bool
    node: dict[str, str]
    checks: list[Check]


class Setting(Report):
    value: Any
    source: str


class Config(Report):
    settings: dict[str, Setting]


MODELS: dict[str, type[Report]] = {
    model.__name__.lower(): model for model in (Inspect, List, Status, Doctor, Verify, Config)
}


def render(name: str, report: Any) -> str:
    # json.dumps escapes every control character and lone surrogate that a bundle may hold.
    return json.dumps(MODELS[name].model_validate(report).model_dump(), indent=2)

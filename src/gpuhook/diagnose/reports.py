"""What each command reports. --json prints it, and `gpuhook config schema NAME` its shape."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ..model.finding import Finding

Sharing = Literal["time-sliced", "one pod", "double"]


class Report:
    __pydantic_config__: ClassVar = {"extra": "forbid"}


@dataclass
class Request(Report):
    vendor: str
    source: str
    ids: list[str]
    trusted: bool
    reason: str


@dataclass
class Device(Report):
    path: str
    major: int
    minor: int


@dataclass
class Rule(Report):
    allow: bool
    type: str
    major: int
    minor: int
    access: str


@dataclass
class Mount(Report):
    source: str
    destination: str


@dataclass
class Inspect(Report):
    privileged: bool | None
    requests: list[Request]
    refusal: str | None
    refusal_code: str | None
    modules: list[str]
    gpus: list[str]
    devices: list[Device]
    rules: list[Rule]
    mounts: list[Mount]
    notes: list[str]
    # For a container that was named, and so is explained from the log.
    container: str | None = None
    pod: str | None = None
    name: str | None = None
    logged: str | None = None


@dataclass
class Gpu(Report):
    vendor: str
    model: str
    mig: bool
    usable: bool
    ids: list[str]
    reserved: bool


@dataclass
class Driver(Report):
    version: str
    root: str | None
    problem: str | None


@dataclass
class List(Report):
    driver: Driver | None
    gpus: list[Gpu]
    features: dict[str, bool]


@dataclass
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
    daemon: bool  # it sees every GPU, and was allocated none


@dataclass
class Status(Report):
    ok: bool
    containers: list[Container]
    shared: dict[str, list[str | None]]  # daemons aside
    sharing: dict[str, Sharing]  # why each of those is


@dataclass
class Doctor(Report):
    ok: bool
    findings: list[Finding]


@dataclass
class Check(Report):
    gpu: str
    check: str
    verdict: Literal["pass", "fail", "unproven"]
    detail: str


@dataclass
class Verify(Report):
    ok: bool
    complete: bool
    node: dict[str, str]
    checks: list[Check]


@dataclass
class Loss(Report):
    container: str
    pod: str | None
    name: str | None
    reason: str
    remedy: str


@dataclass
class Audit(Report):
    ok: bool
    served_by_others: int  # running containers that have the driver from another tool
    under_its_runtime: int  # those of them that the toolkit's runtime has started
    losses: list[Loss]


@dataclass
class Setting(Report):
    value: object
    source: str


@dataclass
class Config(Report):
    settings: dict[str, Setting]


BY_COMMAND = {k.__name__.lower(): k for k in (Inspect, List, Status, Doctor, Verify, Config, Audit)}

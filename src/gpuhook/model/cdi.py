"""A CDI spec, as far as gpuhook reads or writes one. The names are the format's own."""

from dataclasses import dataclass, field
from typing import ClassVar


@dataclass
class Node:
    path: str
    type: str = ""
    major: int = 0
    minor: int = 0
    permissions: str = ""
    fileMode: int = 0
    hostPath: str = ""


@dataclass
class Mount:
    hostPath: str
    containerPath: str
    options: list[str] | None = None
    type: str = ""


@dataclass
class Hook:
    hookName: str
    path: str
    args: list[str] | None = None
    env: list[str] | None = None
    timeout: int | None = None


@dataclass
class ContainerEdits:
    env: list[str] | None = None
    deviceNodes: list[Node] | None = None
    mounts: list[Mount] | None = None
    hooks: list[Hook] | None = None


@dataclass
class Device:
    name: str
    containerEdits: ContainerEdits = field(default_factory=ContainerEdits)


@dataclass
class CdiSpec:
    __pydantic_config__: ClassVar = {"coerce_numbers_to_str": True}  # YAML's `name: 0`

    cdiVersion: str = ""
    kind: str = ""
    devices: list[Device] = field(default_factory=list)
    containerEdits: ContainerEdits = field(default_factory=ContainerEdits)

"""Shapes that only annotations name. Nothing imports this at a start, since `typing` is slow."""

from os import stat_result
from typing import NotRequired, Protocol, TypedDict


class HookEntry(TypedDict):
    path: str
    args: list[str]
    env: list[str]
    timeout: int


class Verdict(TypedDict):
    vendor: str
    source: str
    ids: list[str]
    trusted: bool
    reason: str


class ImageReader(Protocol):
    """What planning may ask of a container's image."""

    def names(self, path: str) -> list[str]: ...
    def stat(self, path: str) -> stat_result | None: ...
    def open_regular(self, path: str, *, mounted: bool = False) -> int | None: ...


class StoredCgroup(TypedDict):
    path: str
    own: int
    unit: str


class Labels(TypedDict):
    container: str | None
    pod: str | None
    name: str | None
    pod_uid: NotRequired[str]  # with it, `pod` is the engine's own word


class Record(Labels):
    """As it is stored. Release 0.1 wrote none of the keys that are not required."""

    source: str
    gpus: list[str]
    ids: NotRequired[list[list[str]]]  # each GPU's vendor and lasting id
    nodes: dict[str, list[int]]
    majors: dict[str, int]  # by driver
    pid: int
    started: int
    cgroup: StoredCgroup | None
    cgroup_id: int | None
    is_daemon: NotRequired[bool]  # it sees every GPU, and was allocated none
    detached: NotRequired[dict[str, list[int]]]  # nodes that it had, and that must stay denied
    by_crun: NotRequired[bool]
    has_moved: NotRequired[bool]  # one of its numbers has come to stand for another device
    outdated: NotRequired[str]  # what has been logged of that

"""What is cached of the driver. Only annotations name these."""

from typing import Any, TypedDict


class Library(TypedDict):
    stem: str
    name: str  # of its file
    soname: str
    aliases: list[str]
    path: str  # on the host
    folder: str  # in the driver's root
    flags: int  # the loader cache's
    wide: bool  # 64-bit
    needed: list[str]


class DriverFiles(TypedDict):
    """As it is cached. Each pair is a file on the host, or its text, and its place."""

    root: str
    libraries: list[Library]
    programs: dict[str, list[str]]
    firmware: list[list[str]]
    manifests: dict[str, list[str]]
    data: dict[str, str]
    stamps: dict[str, list[int] | None]  # of all that the search saw


class Answer(TypedDict):
    facts: dict[str, Any]  # by address; their shape depends on the topic
    failure: str
    at: float


class Listing(TypedDict):
    """The same for Jetson and WSL."""

    nodes: list[str]
    files: dict[str, str]  # each place, and its file on the host
    libraries: list[Library]
    skipped: list[str]
    stamps: dict[str, list[int] | None]

"""JSON from and to bytes."""

from . import cpython

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any as Json
else:
    Json = object

__all__ = ["Json", "dumps", "loads"]


def loads(data: bytes) -> Json:
    return cpython.scan_json(data.decode("utf-8", "surrogateescape").removeprefix("\ufeff"))


def dumps(value: Json) -> bytes:
    return cpython.encode_json(value).encode()

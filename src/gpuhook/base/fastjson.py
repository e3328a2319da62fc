"""JSON from and to bytes. Neither way needs an import once this module is loaded."""

lazy from typing import Any

from . import cpython

_scan, _encode = cpython.json_scanner(), cpython.json_encoder()


def loads(data: bytes) -> Any:
    """The caller knows its shape, or checks it."""
    text = data.decode("utf-8", "surrogateescape").removeprefix("\ufeff")
    try:
        value, end = _scan(text, len(text) - len(text.lstrip()))
        if not text[end:].strip():
            return value
    except StopIteration as stop:
        end = stop.value
    except ImportError:  # to describe a fault the scanner imports `json`, if it can
        raise ValueError("it is malformed") from None
    raise ValueError(f"unexpected text or end in line {text.count('\n', 0, end) + 1}")


def dumps(value: object) -> bytes:
    return _encode(value).encode()

"""JSON through the standard library's C scanner and encoder.

`import json` pulls in `re` and doubles the interpreter's start-up time; `_json` costs 0.2 ms.
"""

import _json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any as Json
else:
    Json = object

__all__ = ["Json", "dumps", "loads"]


class _Options:
    strict = True
    object_hook = object_pairs_hook = None
    parse_float = parse_constant = float
    parse_int = int


_scan = _json.make_scanner(_Options)  # type: ignore[arg-type]


def loads(data: bytes) -> Json:
    text = data.decode("utf-8", "surrogateescape").removeprefix("\ufeff")
    try:
        value, end = _scan(text, len(text) - len(text.lstrip()))
        if not text[end:].strip():
            return value
    except (ValueError, StopIteration, SystemError):  # the scanner's errors need `json` loaded
        pass
    import json

    return json.loads(text)  # raises, with line and column


def dumps(value: Json) -> bytes:
    escape = _json.encode_basestring_ascii
    encode = _json.make_encoder(None, repr, escape, None, ":", ",", False, False, True)
    return "".join(encode(value, 0)).encode()

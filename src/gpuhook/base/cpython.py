"""CPython's private modules, each in place of a public one that a start cannot afford.

They may change in any release. What fails its trial here falls back on the public module, so such
a change costs time and never a start. Each figure is the public module's cost to import.
"""

lazy import ctypes
lazy import json
lazy from collections.abc import Callable
lazy from typing import Any

type Scanner = Callable[[str, int], tuple[object, int]]


def module(private: str, public: str, *names: str) -> list[Any]:
    """`struct` takes 0.2 ms; `signal`, with `enum`, takes 4."""
    try:
        return [getattr(__import__(private), name) for name in names]
    except ImportError, AttributeError:
        return [getattr(__import__(public), name) for name in names]


class _Scanning:
    strict = True
    parse_float = parse_constant = float
    parse_int = int

    def __getattr__(self, name: str) -> None:
        """Each hook, known or yet to come, is off."""


def json_scanner() -> Scanner:
    """`json`, with `re`: 7 ms."""
    try:
        scan: Scanner = __import__("_json").make_scanner(_Scanning())
        scan('{"a": [1]}', 0)
        return scan
    except Exception:
        return json.JSONDecoder().raw_decode


def json_encoder() -> Callable[[object], str]:
    try:
        private = __import__("_json")
        escape = private.encode_basestring_ascii
        encode = private.make_encoder(None, repr, escape, None, ":", ",", False, False, True)
        encode({"a": [1]}, 0)
        return lambda value: "".join(encode(value, 0))
    except Exception:
        return json.JSONEncoder(default=repr, separators=(",", ":")).encode


class Libc:
    """`ctypes`: 1.5 ms more than its C half."""

    def __init__(self) -> None:
        self.long: Callable[[int], object]
        self.function: Callable[[str], Callable[..., int]]
        self.errno: Callable[[], int]
        self.address: Callable[[bytearray], int]
        try:
            self._use_private()
            probe = bytearray(1)
            self.function("memset")(self.long(self.address(probe)), 1, self.long(1))
            if probe[0]:
                return
        except Exception:
            pass
        self._use_public()

    def _use_private(self) -> None:
        c = __import__("_ctypes")
        long = type(c._SimpleCData)("long", (c._SimpleCData,), {"_type_": "l"})
        char = type(c._SimpleCData)("char", (c._SimpleCData,), {"_type_": "c"})
        traits = {"_flags_": c.FUNCFLAG_CDECL | c.FUNCFLAG_USE_ERRNO, "_restype_": long}
        function = type(c.CFuncPtr)("function", (c.CFuncPtr,), traits)
        library = c.dlopen(None)
        self.long, self.errno = long, c.get_errno
        self.function = lambda name: function(c.dlsym(library, name))
        self.address = lambda buffer: c.addressof(char.from_buffer(buffer))

    def _use_public(self) -> None:
        library = ctypes.CDLL(None)
        prototype = ctypes.CFUNCTYPE(ctypes.c_long, use_errno=True)
        self.long, self.errno = ctypes.c_long, ctypes.get_errno
        self.function = lambda name: prototype((name, library))
        self.address = lambda buffer: ctypes.addressof(ctypes.c_char.from_buffer(buffer))

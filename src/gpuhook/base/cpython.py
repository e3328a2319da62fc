"""CPython's private modules, each in place of a public one that a start cannot afford.

They may change in any release. Whatever fails here falls back on the public module, so such a
change costs time and never a start. Each figure is the public module's cost to import.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _either(private: str, public: str, *names: str) -> list[Any]:
    try:
        module = __import__(private)
        return [getattr(module, name) for name in names]
    except ImportError, AttributeError:
        return [getattr(__import__(public), name) for name in names]


def structs() -> list[Any]:
    """`struct`: 0.2 ms."""
    return _either("_struct", "struct", "pack", "pack_into", "unpack_from", "error")


def signals() -> list[Any]:
    """`signal`, with `enum`: 4 ms."""
    return _either("_signal", "signal", "signal", "alarm", "SIG_DFL")


class _Scanning:
    strict = True
    parse_float = parse_constant = float
    parse_int = int

    def __getattr__(self, name: str) -> None:
        """Each hook, known or yet to come, is off."""


def scan_json(text: str) -> Any:
    """`json`, with `re`: 7 ms."""
    try:
        import _json

        scan = _json.make_scanner(_Scanning())  # type: ignore[arg-type]
        value, end = scan(text, len(text) - len(text.lstrip()))
        if not text[end:].strip():
            return value
    except RecursionError:
        raise
    except Exception:  # bad input too: the public module says where it is
        pass
    import json

    return json.loads(text)


def encode_json(value: object) -> str:
    try:
        import _json

        escape = _json.encode_basestring_ascii
        encode = _json.make_encoder(None, repr, escape, None, ":", ",", False, False, True)
        return "".join(encode(value, 0))
    except RecursionError:
        raise
    except Exception:
        import json

        return json.dumps(value, default=repr, separators=(",", ":"))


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
        c: Any = __import__("_ctypes")
        long = type(c._SimpleCData)("long", (c._SimpleCData,), {"_type_": "l"})
        char = type(c._SimpleCData)("char", (c._SimpleCData,), {"_type_": "c"})
        traits = {"_flags_": c.FUNCFLAG_CDECL | c.FUNCFLAG_USE_ERRNO, "_restype_": long}
        function = type(c.CFuncPtr)("function", (c.CFuncPtr,), traits)
        library = c.dlopen(None)
        self.long, self.errno = long, c.get_errno
        self.function = lambda name: function(c.dlsym(library, name))
        self.address = lambda buffer: c.addressof(char.from_buffer(buffer))

    def _use_public(self) -> None:
        import ctypes

        library = ctypes.CDLL(None)
        prototype = ctypes.CFUNCTYPE(ctypes.c_long, use_errno=True)
        self.long, self.errno = ctypes.c_long, ctypes.get_errno
        self.function = lambda name: prototype((name, library))
        self.address = lambda buffer: ctypes.addressof(ctypes.c_char.from_buffer(buffer))

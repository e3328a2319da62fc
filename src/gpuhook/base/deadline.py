"""A limit on how long this process may work."""

from . import cpython

SECONDS = 25
SIGALRM = 14
set_handler, _alarm, DEFAULT = cpython.module("_signal", "signal", "signal", "alarm", "SIG_DFL")


class Timeout(BaseException):
    """No `Exception`: nothing on the way may take it for a fault of what it interrupted."""


def arm(seconds: int = SECONDS) -> None:
    def expire(_number: int, _frame: object) -> None:
        raise Timeout(
            f"gave up after {seconds} seconds; look for a hung GPU driver or file system in `dmesg`"
        )

    set_handler(SIGALRM, expire)
    _alarm(seconds)


def disarm() -> None:
    _alarm(0)

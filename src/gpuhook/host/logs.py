"""The log of the commands that run on: the same file and fields as a start's, through structlog."""

import contextlib
import os
import select

import structlog

from . import Host, journal

Log = structlog.typing.FilteringBoundLogger


class _Sink:
    def __init__(self, host: Host, *, echo: bool) -> None:
        self._host, self._echo = host, echo

    def info(self, line: str) -> None:
        with journal.Journal(self._host, None, None) as file:
            file.append(line.encode())
        # The file has it anyway, so a reader that is slow or gone holds nothing up.
        if self._echo and select.select([], [1], [], 0)[1]:
            with contextlib.suppress(OSError):
                os.write(1, f"{line[:4000]}\n".encode())

    warning = error = info


def logger(host: Host, command: str, *, echo: bool) -> Log:
    """With `echo` it also prints each line. Callers bind the container that they work on."""
    steps: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(journal.TIME_FORMAT),
        structlog.processors.JSONRenderer(separators=(",", ":")),
    ]
    log: Log = structlog.wrap_logger(_Sink(host, echo=echo), processors=steps).bind(command=command)
    return log

"""The log of the commands that run on: the same file and fields as a start's, through structlog."""

import structlog

from ..host import Host, journal

Log = structlog.typing.FilteringBoundLogger


class _Sink:
    def __init__(self, host: Host, *, echo: bool) -> None:
        self._host, self._echo = host, echo

    def info(self, line: str) -> None:
        with journal.Journal(self._host, None, None) as file:
            file.append(line.encode())
        if self._echo:
            print(line, flush=True)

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

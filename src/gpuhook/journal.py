"""The decision log: one JSON object a line, in a file that rotates itself."""

import posix
import time

from . import fastjson
from .fastjson import Json
from .host import Host

MAX_BYTES = 8 << 20  # and as much again in the previous file


def path(host: Host) -> str:
    return f"{host.store.folder}.log" if host.rootless else host.prefix + host.settings.log_file


def write(host: Host, event: str, level: str, fields: Json) -> None:
    """What `logger` would write, without the 40 ms that importing structlog takes."""
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    append(host, fastjson.dumps({**fields, "event": event, "level": level, "timestamp": now}))


def logger(host: Host, echo: bool = False) -> Json:
    """A structlog logger for all but warm starts. With `echo` it also prints each line."""
    import structlog

    def emit(_logger: Json, _method: str, entry: Json) -> Json:
        line = fastjson.dumps(entry)
        append(host, line)
        if not echo:
            raise structlog.DropEvent
        return line.decode()

    stamp = structlog.processors.TimeStamper("%Y-%m-%dT%H:%M:%SZ")
    steps: Json = [structlog.processors.add_log_level, stamp, emit]
    return structlog.wrap_logger(structlog.PrintLogger(), processors=steps)


def hold(host: Host) -> None:
    """Open the log now: from inside a container, its path would be the container's."""
    if host.log is None:
        flags = posix.O_WRONLY | posix.O_APPEND | posix.O_CREAT | posix.O_NONBLOCK
        try:
            host.log = posix.open(path(host), flags | posix.O_NOFOLLOW, 0o640)
        except OSError:
            pass


def append(host: Host, line: bytes) -> None:
    """A log that cannot be written never stops a container."""
    hold(host)
    log, host.log = host.log, None
    if log is None:
        return
    try:
        with open(log, "wb", buffering=0) as file:
            file.write(line + b"\n")
            if posix.fstat(log).st_size > MAX_BYTES:
                import fcntl

                # Else a second writer would move the fresh file over the one just put aside.
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if posix.fstat(log).st_ino == posix.stat(path(host)).st_ino:
                    posix.rename(path(host), path(host) + ".1")
    except (OSError, ImportError):
        pass

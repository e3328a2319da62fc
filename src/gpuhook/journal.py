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


def append(host: Host, line: bytes) -> None:
    """A log that cannot be written never stops a container."""
    name = path(host)
    flags = posix.O_WRONLY | posix.O_APPEND | posix.O_CREAT | posix.O_NONBLOCK | posix.O_NOFOLLOW
    try:
        with open(posix.open(name, flags, 0o640), "wb", buffering=0) as file:
            file.write(line + b"\n")
            info = posix.fstat(file.fileno())
            if info.st_size > MAX_BYTES and info.st_ino == posix.stat(name).st_ino:
                posix.rename(name, name + ".1")
    except OSError:
        pass

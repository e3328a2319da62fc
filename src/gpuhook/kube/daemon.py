"""`gpuhook nri`: the plugin, and beside it the watcher, the sender of events and the HTTP port."""

import os
import select
import signal
import threading
from collections.abc import Callable
from functools import partial

from ..base import faults, linux, programs
from ..base.linux import privileges
from ..host import Host, journal, logs
from ..node import watch
from . import events
from .tail import Tail
lazy from ..nri import plugin
lazy from . import metrics, web


def run(
    socket: str | None, api: events.Api | None, port: tuple[str, int] | None, pod: dict[str, str]
) -> None:
    """For ever. `pod` labels the log's lines about our own pod."""
    log = logs.logger(Host.real(), "nri", echo=True)
    children = [_beside(_watch, log)]  # before there are threads, and protobuf is loaded
    if api:
        tail = Tail(journal.path(Host.real()))
        children.append(_beside(partial(events.forward, tail, api, log), log))
    threading.Thread(target=_end_with_any, args=(children,), daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a clean exit would wait for a hung thread
    ours = plugin.Plugin(log, metrics.ANSWERS.observe)
    metrics.CONNECTED.set_function(lambda: not ours.fault)
    if port:
        web.serve(*port, lambda: ours.fault or Host.real().settings.error)
    ours.run(socket or plugin.SOCKET, pod)


def _watch() -> None:
    for figures in watch.rounds(watch.INTERVAL, create_cdi=False):
        Host.real().store.put(watch.FIGURES, figures)
        programs.leave_if_uninstalled()


def _beside(work: Callable[[], None], log: logs.Log) -> int:
    """In a process of its own, where it cannot hold the plugin up. Returns its descriptor."""
    if child := os.fork():
        return linux.pidfd_open(child)
    try:
        privileges.end_with_parent()
        work()
    except Exception as error:
        log.error("failed", **faults.fields(error))
    finally:
        os._exit(1)


def _end_with_any(children: list[int]) -> None:
    """As a failure, so that whoever supervises us starts all again."""
    select.select(children, [], [])
    os._exit(1)

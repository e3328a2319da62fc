"""`gpuhook nri`: the plugin, and beside it the watcher, the sender of events and the HTTP port."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable
from functools import partial

from ..base import faults, linux, programs
from ..base.linux import privileges
from ..host import Host, journal, logs
from ..node import watch
from . import events, tend
from .tail import Tail
lazy from ..diagnose import audit, reports
lazy from ..nri import plugin
lazy from . import metrics, web

AUDIT_SECONDS = 30


def run(
    socket: str | None,
    api: events.Api | None,
    port: tuple[str, int] | None,
    pod: dict[str, str],
    values: tend.Values | None,
) -> None:
    """For ever. The chart's pod has `values`, and labels the log's lines about it with `pod`."""
    log = logs.logger(Host.real(), "nri", echo=True)
    children = []  # they are forked before there are threads, and before protobuf is loaded
    if api:
        children.append(
            _beside(partial(events.forward, Tail(journal.path(Host.real())), api, log), log)
        )
    if values:
        tend.STATE.unlink(missing_ok=True)
        children.append(_beside(partial(tend.forever, values, log.bind(**pod)), log))
    is_audit = bool(values and values.mode == "audit")
    children.append(_beside(partial(_audit, log) if is_audit else _watch, log))
    threading.Thread(target=_end_with_any, args=(children,), daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a clean exit would wait for a hung thread
    ours = plugin.Plugin(log, metrics.ANSWERS.observe)
    metrics.CONNECTED.set_function(lambda: not ours.fault)

    def fault() -> str:
        node = tend.state() if values else tend.State("", is_active=True)
        return node.fault or Host.real().settings.error or ours.fault * node.needs_nri

    metrics.SERVED.set_function(lambda: not fault())
    if port:
        web.serve(*port, fault)
    while values and (is_audit or not tend.state().is_active):
        time.sleep(0.2)
    ours.run(socket or plugin.SOCKET, pod)


def _audit(log: logs.Log) -> None:
    """Each loss is logged once."""
    told: list[reports.Loss] = []
    while True:
        losses = audit.report(Host.to_look_at()).losses
        for loss in (loss for loss in losses if loss not in told):
            log.warning("would lose", **vars(loss))
        told = losses
        time.sleep(AUDIT_SECONDS)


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

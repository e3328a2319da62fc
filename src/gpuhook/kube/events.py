"""Tell a pod's owner what the log says of it, as Kubernetes events.

This runs in a process of its own, so the API server can hold up no start.
"""

import hashlib
import time
from collections.abc import Iterator
from typing import NamedTuple, cast

from ..base import deadline, faults
from ..base.linux import forked
from ..host import Host, journal
from ..host.history import Entry
from ..host.logs import Log
from ..model.errors import explain, printable
from .tail import Tail
lazy from . import api

REASONS = {
    "refused": "GPURefused",
    "ignored": "GPURequestIgnored",
    "ended": "GPUMissing",
    "unserved": "GPUUnserved",
    "outdated": "GPUGrantLost",
    "repair failed": "GPUGrantLost",
    "not served": "NodeNotServed",
    "disconnected": "NRIUnavailable",
}
REPAIRED = (
    "something revoked its access to {}, which is restored now; "
    "restart any program that met an error meanwhile"
)
MAX_EVENTS, MAX_MESSAGE = 1000, 1000
POLL_SECONDS, PAUSE_SECONDS, RETRY_SECONDS, SEND_SECONDS = 0.5, 2, 10, 60


class Api(NamedTuple):
    """Our node's name, and the credentials: a kubeconfig, or a service account's folder."""

    node: str
    kubeconfig: str
    account: str


def news(entry: Entry) -> Iterator[tuple[str, str]]:
    """The reason and the message of each event that a line of the log deserves."""
    kind = entry.get("event")
    if kind == "granted":
        for code, text in zip(entry["codes"], entry["notes"], strict=True):
            if code == "feature-skipped" or (code.startswith("no-") and code != "no-driver"):
                yield "GPUFeatureSkipped", text
            elif code == "unprivileged":
                yield REASONS["ignored"], text
    elif kind == "repaired":
        yield "GPUGrantRepaired", REPAIRED.format(", ".join(entry["devices"]))
    elif kind == "ignored":
        if not entry.get("blanket") and entry["code"] != "outranked":
            yield REASONS[kind], f"{entry['request']} is ignored: {entry['reason']}"
    elif kind in REASONS:
        yield REASONS[kind], entry["reason"]


type Event = dict[str, object]  # as the API takes it


class Outbox:
    """The latest events. One that comes again is counted, and not sent as another."""

    def __init__(self, node: str) -> None:
        self._source = {"component": "gpuhook", "host": node}
        self._events: dict[str, Event] = {}
        self.unsent: dict[str, Event] = {}

    def add(self, entry: Entry) -> None:
        if not entry.get("pod_uid"):  # then the pod's name is only its own claim
            return
        namespace, _, pod = str(entry["pod"]).partition("/")
        about = {"kind": "Pod", "namespace": namespace, "name": pod, "uid": entry["pod_uid"]}
        for reason, text in news(entry):
            text = printable(f"{entry['name']}: {text}" if entry.get("name") else text)
            name = (
                f"gpuhook.{hashlib.sha256(ascii([about, reason, text]).encode()).hexdigest()[:20]}"
            )
            event = self._events.pop(name, None) or {
                "metadata": {"name": name, "namespace": namespace},
                "involvedObject": about | {"apiVersion": "v1"},
                "type": "Warning",
                "reason": reason,
                "message": text[:MAX_MESSAGE],
                "source": self._source,
                "firstTimestamp": entry["timestamp"],
            }
            event |= {
                "count": cast(int, event.get("count", 0)) + 1,
                "lastTimestamp": entry["timestamp"],
            }
            self._events[name] = self.unsent[name] = event
        while len(self._events) > MAX_EVENTS:
            self.unsent.pop(oldest := next(iter(self._events)), None)
            del self._events[oldest]


def forward(tail: Tail, target: Api, log: Log) -> None:
    """For ever. Each new cause of a failure is logged once."""
    outbox, last = Outbox(target.node), ""

    def send() -> tuple[int, str]:
        """In a child, so that the client's 20 MiB are held only while there is news."""
        deadline.arm(SEND_SECONDS)
        return api.send(
            list(outbox.unsent.values()), kubeconfig=target.kubeconfig, account=target.account
        )

    while True:
        time.sleep(POLL_SECONDS)
        details: dict[str, str] = {}
        try:
            for entry in tail.entries(journal.path(Host.real())):
                outbox.add(entry)
            if not outbox.unsent:
                continue
            done, fault = forked.call("send events", send)
        except Exception as error:
            done, fault, details = 0, explain(error), faults.fields(error)
        outbox.unsent = dict(list(outbox.unsent.items())[done:])
        if fault and fault != last:
            log.warning("events not sent", **details | {"reason": fault})
        last = fault
        time.sleep(RETRY_SECONDS if fault else PAUSE_SECONDS)

"""Tell a pod's owner what the log says of it, as Kubernetes events.

This runs in a process of its own, so the API server can hold up no start.
"""

import hashlib
import time
from collections.abc import Callable, Iterator

from ..admin.logs import Log
from ..base import deadline
from ..base.fastjson import Json
from ..base.linux import forked
from ..host import Host, journal
from ..model.errors import explain, printable
from .tail import Tail

REASONS = {
    "refused": "GPURefused",
    "ignored": "GPURequestIgnored",
    "ended": "GPUMissing",
    "outdated": "GPUGrantLost",
    "repair failed": "GPUGrantLost",
    "disconnected": "NRIUnavailable",
}
REPAIRED = (
    "something revoked its access to {}, which is restored now; "
    "restart any program that met an error meanwhile"
)
MAX_EVENTS, MAX_MESSAGE = 1000, 1000
POLL_SECONDS, PAUSE_SECONDS, RETRY_SECONDS, SEND_SECONDS = 0.5, 2, 10, 60


def news(entry: dict[str, Json]) -> Iterator[tuple[str, str]]:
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


class Outbox:
    """The latest events. One that comes again is counted, and not sent as another."""

    def __init__(self, node: str) -> None:
        self._source = {"component": "gpuhook", "host": node}
        self._events: dict[str, Json] = {}
        self.unsent: dict[str, Json] = {}

    def add(self, entry: dict[str, Json]) -> None:
        if not entry.get("pod_uid"):  # then the pod's name is only its own claim
            return
        namespace, _, pod = entry["pod"].partition("/")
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
            event |= {"count": event.get("count", 0) + 1, "lastTimestamp": entry["timestamp"]}
            self._events[name] = self.unsent[name] = event
        while len(self._events) > MAX_EVENTS:
            self.unsent.pop(oldest := next(iter(self._events)), None)
            del self._events[oldest]


def forward(
    tail: Tail, host: Callable[[], Host], node: str, log: Log, *, kubeconfig: str, account: str
) -> None:
    """For ever. Each new cause of a failure is logged once."""
    outbox, last = Outbox(node), ""

    def send() -> tuple[int, str]:
        """In a child, so that the client's 20 MiB are held only while there is news."""
        from . import kube

        deadline.arm(SEND_SECONDS)
        return kube.send(list(outbox.unsent.values()), kubeconfig=kubeconfig, account=account)

    while True:
        time.sleep(POLL_SECONDS)
        try:
            for entry in tail.entries(journal.path(host())):
                outbox.add(entry)
            if not outbox.unsent:
                continue
            done, fault = forked.call("send events", send)
        except Exception as error:
            done, fault = 0, explain(error)
        outbox.unsent = dict(list(outbox.unsent.items())[done:])
        if fault and fault != last:
            log.warning("events not sent", reason=fault)
        last = fault
        time.sleep(RETRY_SECONDS if fault else PAUSE_SECONDS)

"""Tell a pod's owner what the log says of it, as Kubernetes events.

This runs in a process of its own, so the API server can hold up no start.
"""

import hashlib
import ssl
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

import httpx2
from lightkube import ApiError, Client, KubeConfig
from lightkube.config.client_adapter import verify_cluster
from lightkube.models.core_v1 import EventSource, ObjectReference
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import Event

from ..admin.logs import Log
from ..base.fastjson import Json
from ..host import Host, journal
from ..model.errors import printable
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
POLL_SECONDS, RETRY_SECONDS = 0.5, 5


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
        self._source = EventSource(component="gpuhook", host=node)
        self._events: dict[str, Event] = {}
        self._unsent: set[str] = set()

    def add(self, entry: dict[str, Json]) -> None:
        if not entry.get("pod_uid"):  # then the pod's name is only its own claim
            return
        namespace, _, pod = entry["pod"].partition("/")
        about = ObjectReference(apiVersion="v1", kind="Pod", namespace=namespace, name=pod)
        about.uid, now = entry["pod_uid"], datetime.now(UTC).replace(microsecond=0)
        for reason, text in news(entry):
            text = printable(f"{entry['name']}: {text}" if entry.get("name") else text)
            key = hashlib.sha256(f"{about.uid} {reason} {text}".encode()).hexdigest()[:20]
            event = self._events.pop(key, None) or Event(
                metadata=ObjectMeta(name=f"gpuhook.{key}", namespace=namespace),
                involvedObject=about,
                type="Warning",
                reason=reason,
                message=text[:MAX_MESSAGE],
                source=self._source,
                firstTimestamp=now,
            )
            event.count, event.lastTimestamp = (event.count or 0) + 1, now
            self._events[key] = event
            self._unsent.add(key)
        while len(self._events) > MAX_EVENTS:
            self._unsent.discard(oldest := next(iter(self._events)))
            del self._events[oldest]

    def send(self, connect: Callable[[], Client]) -> None:
        if not self._unsent:
            return
        with connect() as client:  # anew, since tokens and certificates are renewed
            for key in [key for key in self._events if key in self._unsent]:
                try:
                    client.apply(self._events[key], field_manager="gpuhook", force=True)
                except ApiError as error:
                    # Such as for a namespace that is being deleted. It must not block the others.
                    if error.status.code in (400, 403, 404, 422):
                        self._unsent.remove(key)
                    raise
                self._unsent.remove(key)


def client(*, kubeconfig: str | None, account: str) -> Client:
    file = KubeConfig.from_file(kubeconfig) if kubeconfig else None
    config = (file or KubeConfig.from_service_account(account)).get()
    assert config and config.user
    tls = verify_cluster(config.cluster, config.user, config.abs_file)
    # Python 3.13's stricter default rejects the CA of many an older cluster.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return Client(config, transport=httpx2.HTTPTransport(verify=tls))


def forward(
    tail: Tail, host: Callable[[], Host], connect: Callable[[], Client], node: str, log: Log
) -> None:
    """For ever. Each new cause of a failure is logged once."""
    outbox, last = Outbox(node), ""
    while True:
        try:
            for entry in tail.entries(journal.path(host())):
                outbox.add(entry)
            outbox.send(connect)
            last = ""
        except Exception as error:
            if (reason := printable(f"{type(error).__name__}: {error}"[:500])) != last:
                log.warning("events not sent", reason=(last := reason))
            time.sleep(RETRY_SECONDS)
        time.sleep(POLL_SECONDS)

"""What /metrics shows."""

import threading
from collections import Counter
from collections.abc import Iterator

from prometheus_client import Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..diagnose import status
from ..host import Host, journal, records
from ..node import watch
from .tail import Tail

CONNECTED = Gauge("gpuhook_nri_connected", "1 while the engine asks us about each container.")
SERVED = Gauge("gpuhook_node_served", "1 while /readyz answers 200.")
BUCKETS = (0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.02, 0.1, 0.5, 2)
ANSWERS = Histogram("gpuhook_nri_answer_seconds", "Time to answer the engine.", buckets=BUCKETS)
COUNTED = ("granted", "refused", "ignored", "ended")


class Node(Collector):
    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()  # each scrape has a thread
        self._tail = Tail(journal.path(Host.real()))

    def collect(self) -> Iterator[Metric]:
        host = Host.real()
        text = "Verdicts on requests. A grant's reason is its source."
        verdicts = CounterMetricFamily("gpuhook_verdicts", text, labels=["verdict", "reason"])
        with self._lock:
            for entry in self._tail.entries(journal.path(host)):
                if entry.get("event") in COUNTED:
                    self._counts[entry["event"], str(entry.get("code") or entry.get("source"))] += 1
            for labels, count in self._counts.items():
                verdicts.add_metric(labels, count)
        yield verdicts
        text = "1 for each GPU of each running container."
        holders = GaugeMetricFamily("gpuhook_gpu_holder", text, labels=["gpu", "pod", "name", "id"])
        for record in (running := records.running(host.store)):
            who = [record["pod"], record["name"], record["container"]]
            for gpu in record["gpus"]:
                holders.add_metric([gpu, *(ascii(x or "")[1:-1] for x in who)], 1)
        yield holders
        text = "1 for each GPU that several pods have, beyond its time slices."
        doubles = GaugeMetricFamily("gpuhook_double_allocation", text, labels=["gpu"])
        for gpu, kind in status.kinds(status.holders(running), host).items():
            if kind == "double":
                doubles.add_metric([gpu], 1)
        yield doubles
        yield from watch.metrics(host.store.get(watch.FIGURES) or {})

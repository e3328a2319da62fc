"""Check the node again and again: on the kernel's device events, and as time passes."""

import itertools
import select
import time
from collections.abc import Iterator
from functools import partial

lazy from prometheus_client import write_to_textfile
lazy from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
lazy from prometheus_client.registry import Collector
lazy from pyroute2.netlink.uevent import MONITOR_GROUP_KERNEL, UeventSocket

from ..base import faults
from ..base.linux import forked
from ..host import Host, logs
from ..model.errors import Refusal
from . import reconcile

INTERVAL = 10
FIGURES = "watch.json"
SUBSYSTEMS = ("module", "drivers", "pci", "drm", "kfd")
SETTLE_SECONDS = 0.5  # a driver announces itself in a burst of events
METRICS = {
    "containers": "Running containers with a grant.",
    "lost_grants": "Containers that are denied a granted device.",
    "repairs_total": "Grants restored since the watcher started.",
    "nvidia_driver_ready": "1 if the driver is loaded and its libraries match.",
    "last_check_timestamp_seconds": "When the watcher last looked.",
}


def rounds(interval: float, *, create_cdi: bool) -> Iterator[dict[str, int]]:
    """Yields each round's figures. They are empty where it failed."""
    repairs = 0
    with UeventSocket() as events:
        events.bind(MONITOR_GROUP_KERNEL)
        for tick in itertools.count():
            if figures := one_round(Host.real(), tick, create_cdi=create_cdi):
                repairs = figures["repairs_total"] = repairs + figures["repairs_total"]
            yield figures
            _wait(events, time.monotonic() + interval)


def one_round(host: Host, tick: int, *, create_cdi: bool) -> dict[str, int]:
    log = logs.logger(host, "watch", echo=True).bind(round=tick)
    check = partial(reconcile.check, host, log, create_cdi=create_cdi, first=tick == 0)
    try:
        # In a child: a hung driver or a leaked descriptor ends with it.
        return forked.call("check the node", check)
    except (Refusal, OSError) as error:
        log.error("check failed", **faults.fields(error))
        return {}


def _wait(events: UeventSocket, until: float) -> None:
    while (left := until - time.monotonic()) > 0 and select.select([events], [], [], left)[0]:
        try:
            # Not `get`, which drops the rest of a burst, and is of no more use after an overflow.
            came = events.marshal.parse(events.recv(1 << 16))
            relevant = any(event.get("SUBSYSTEM") in SUBSYSTEMS for event in came)
        except OSError, UnicodeDecodeError:  # events were dropped, or a device has an odd name
            relevant = True
        if relevant:
            until = min(until, time.monotonic() + SETTLE_SECONDS)


def metrics(figures: dict[str, int]) -> Iterator[Metric]:
    for name, value in figures.items():
        family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        yield family(f"gpuhook_{name}", METRICS[name], value)


def write_metrics(path: str, figures: dict[str, int]) -> None:
    """For node-exporter's textfile collector."""

    class Figures(Collector):
        def collect(self) -> Iterator[Metric]:
            return metrics(figures)

    write_to_textfile(path, Figures())

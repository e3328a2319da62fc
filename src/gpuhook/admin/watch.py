"""Check the node again and again: on the kernel's device events, and as time passes."""

import itertools
import select
import socket
import time
from collections.abc import Callable, Iterator
from functools import partial

from ..base.linux import forked
from ..host import Host
from ..model.errors import Refusal, explain
from . import logs, reconcile

INTERVAL = 10
FIGURES = "watch.json"
KOBJECT_UEVENT, KERNELS_EVENTS = 15, 1
SUBSYSTEMS = {b"SUBSYSTEM=" + name for name in (b"module", b"drivers", b"pci", b"drm", b"kfd")}
SETTLE_SECONDS = 0.5  # a driver announces itself in a burst of events
METRICS = {
    "containers": ("gauge", "Running containers with a grant."),
    "lost_grants": ("gauge", "Containers that are denied a granted device."),
    "repairs_total": ("counter", "Grants restored since the watcher started."),
    "nvidia_driver_ready": ("gauge", "1 if the driver is loaded and its libraries match."),
    "last_check_timestamp_seconds": ("gauge", "When the watcher last looked."),
}


def rounds(
    current: Callable[[], Host], interval: float, *, create_cdi: bool
) -> Iterator[dict[str, int]]:
    """Yields each round's figures. They are empty where it failed."""
    repairs = 0
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, KOBJECT_UEVENT) as events:
        events.bind((0, KERNELS_EVENTS))
        for tick in itertools.count():
            log = logs.logger(host := current(), "watch", echo=True).bind(round=tick)
            check = partial(reconcile.check, host, log, create_cdi=create_cdi, first=tick == 0)
            try:
                # In a child: a hung driver or a leaked descriptor ends with it.
                figures = forked.call("check the node", check)
                repairs = figures["repairs_total"] = repairs + figures["repairs_total"]
            except (Refusal, OSError) as error:
                log.error("check failed", reason=explain(error))
                figures = {}
            yield figures
            _wait(events, time.monotonic() + interval)


def _wait(events: socket.socket, until: float) -> None:
    while (left := until - time.monotonic()) > 0 and select.select([events], [], [], left)[0]:
        try:
            relevant = not SUBSYSTEMS.isdisjoint(events.recv(1 << 16).split(b"\0"))
        except OSError:  # events were dropped
            relevant = True
        if relevant:
            until = min(until, time.monotonic() + SETTLE_SECONDS)

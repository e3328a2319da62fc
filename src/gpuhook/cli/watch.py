import itertools
import select
import socket
import time
from functools import partial

import click

from ..admin import logs, reconcile
from ..base import files
from ..base.linux import forked
from ..model.errors import Refusal, explain
from .common import need_root, real_host

SECONDS, FILE = click.FloatRange(0.1), click.Path(dir_okay=False)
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


@click.command("watch")
@click.option("--interval", type=SECONDS, default=10, help="Seconds between checks.  [default: 10]")
@click.option("--metrics", type=FILE, help="A .prom file to keep for node-exporter.")
@click.option("--cdi", is_flag=True, help="Create CDI specs too. Ours are always kept current.")
@click.option("--once", is_flag=True, help="Check once, and exit.")
def command(interval: float, metrics: str | None, cdi: bool, once: bool) -> None:
    """Keep caches and CDI specs current, and repair lost grants.

    It wakes for the kernel's device events, and periodically: MIG changes send none. Nothing
    else depends on it.

    \b
    Example:
      gpuhook watch --metrics /var/lib/node_exporter/textfile/gpuhook.prom
    """
    need_root("repair grants")

    repairs = 0
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, KOBJECT_UEVENT) as events:
        events.bind((0, KERNELS_EVENTS))
        for tick in itertools.count():
            log = logs.logger(host := real_host(), "watch", echo=True).bind(round=tick)
            check = partial(reconcile.check, host, log, create_cdi=cdi, first=tick == 0)
            try:
                # In a child: a hung driver or a leaked descriptor ends with it.
                figures = forked.call("check the node", check)
                repairs = figures["repairs_total"] = repairs + figures["repairs_total"]
                if metrics:
                    files.replace(metrics, _exposition(figures).encode())
            except (Refusal, OSError) as error:
                log.error("check failed", reason=explain(error))
            if once:
                return
            _wait(events, time.monotonic() + interval)


def _wait(events: socket.socket, until: float) -> None:
    while (left := until - time.monotonic()) > 0 and select.select([events], [], [], left)[0]:
        try:
            relevant = not SUBSYSTEMS.isdisjoint(events.recv(1 << 16).split(b"\0"))
        except OSError:  # events were dropped
            relevant = True
        if relevant:
            until = min(until, time.monotonic() + SETTLE_SECONDS)


def _exposition(figures: dict[str, int]) -> str:
    return "".join(
        f"# HELP gpuhook_{name} {text}\n# TYPE gpuhook_{name} {kind}\n"
        f"gpuhook_{name} {figures[name]}\n"
        for name, (kind, text) in METRICS.items()
    )

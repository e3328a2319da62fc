import itertools
import select
import time
from functools import partial
from pathlib import Path

import click

from .. import cdi, deadline, files, grants, journal, start
from ..errors import Refusal, explain
from ..fastjson import Json
from ..host import Host
from ..linux import forked
from ..policy import DRIVER_SIGNS
from ..request import VARIABLES
from ..vendors.nvidia import driver, gpus, host_setup, mig, nvml
from .common import need_root, real_host
from .repair import repair_all

SUBSYSTEMS = ("module", "drivers", "pci", "drm", "kfd")
SETTLE_SECONDS = 0.5  # a driver announces itself in a burst of events
METRICS = {
    "containers": ("gauge", "Running containers with a grant."),
    "lost_grants": ("gauge", "Containers that are denied a granted device."),
    "repairs_total": ("counter", "Grants restored since the watcher started."),
    "nvidia_driver_ready": ("gauge", "1 if the driver is loaded and its libraries match."),
    "last_check_timestamp_seconds": ("gauge", "When the watcher last looked."),
}


@click.command("watch")
@click.option(
    "--interval",
    type=click.FloatRange(0.1),
    default=10,
    show_default=True,
    help="Seconds between checks.",
)
@click.option(
    "--metrics", type=click.Path(dir_okay=False), help="A .prom file to keep for node-exporter."
)
@click.option(
    "--cdi",
    "create_cdi",
    is_flag=True,
    help="Create CDI specs too. Ours that exist are always kept current.",
)
@click.option("--once", is_flag=True, help="Check once, and exit.")
def command(interval: float, metrics: str | None, create_cdi: bool, once: bool) -> None:
    """Keep caches and CDI specs current, and repair lost grants.

    It wakes for the kernel's device events, and periodically: MIG changes send none. Nothing
    else depends on it.

    \b
    Example:
      gpuhook watch --metrics /var/lib/node_exporter/textfile/gpuhook.prom
    """
    need_root("repair grants")
    from pyroute2.netlink.uevent import UeventSocket

    repairs = 0
    with UeventSocket() as events:
        events.bind()
        for tick in itertools.count():
            log = journal.logger(real_host(), echo=True)
            try:
                # In a child: a hung driver or a leaked descriptor ends with it.
                figures = forked.call("check the node", partial(_check, create_cdi, tick == 0))
                repairs = figures["repairs_total"] = repairs + figures["repairs_total"]
                if metrics:
                    files.replace(metrics, _exposition(figures).encode())
            except (Refusal, OSError) as error:
                log.error("check failed", reason=explain(error))
            if once:
                return
            _wait(events, time.monotonic() + interval)


def _wait(events: Json, until: float) -> None:
    while (left := until - time.monotonic()) > 0 and select.select([events], [], [], left)[0]:
        try:
            relevant = any(event.get("SUBSYSTEM") in SUBSYSTEMS for event in events.get())
        except (OSError, ValueError):  # events were dropped, or one is not text
            relevant = True
        if relevant:
            until = min(until, time.monotonic() + SETTLE_SECONDS)


def _check(create_cdi: bool, first: bool) -> Json:
    deadline.arm()
    host = real_host()
    log = journal.logger(host, echo=True)
    grants.sweep(host)
    repairs = sum(ok for ok, _ in repair_all(host, log, remind=False))
    survey = grants.survey(host)
    # Later, a module that is missing is one that someone is replacing.
    has_gpu = host.exists(DRIVER_SIGNS["nvidia"]) or host_setup.has_unbound_gpu(host)
    start.prepare_host(host, load_modules=first and has_gpu)
    ready = host.exists(DRIVER_SIGNS["nvidia"]) and _warm_caches(host)
    paths = {vendor: cdi.default_path(vendor) for vendor in VARIABLES}
    if kept := {v: path for v, path in paths.items() if create_cdi or cdi.is_ours(path)}:
        _refresh_cdi(kept, host, log)
    return {
        "containers": len(survey),
        "lost_grants": sum(bool(s.lost or s.outdated()) for s in survey),
        "repairs_total": repairs,
        "nvidia_driver_ready": int(ready),
        "last_check_timestamp_seconds": int(time.time()),
    }


def _warm_caches(host: Host) -> bool:
    try:
        driver.find(host, gpus.driver_version(host))
    except Refusal:
        return False
    nvml.ask("cuda", [], host)
    mig.aliases(gpus.read(host), host, needed=False)
    return True


def _refresh_cdi(paths: dict[str, Path], host: Host, log: Json) -> None:
    """A spec stays while its driver is away: the hook refuses its containers, naming the cause."""
    try:
        for vendor, spec in cdi.specs(host, patient=False).items():
            if vendor in paths and cdi.write(spec, paths[vendor]):
                log.info("cdi spec written", path=str(paths[vendor]))
    except Refusal as error:
        log.warning("cdi spec not written", reason=str(error))


def _exposition(figures: dict[str, int]) -> str:
    return "".join(
        f"# HELP gpuhook_{name} {text}\n# TYPE gpuhook_{name} {kind}\n"
        f"gpuhook_{name} {figures[name]}\n"
        for name, (kind, text) in METRICS.items()
    )

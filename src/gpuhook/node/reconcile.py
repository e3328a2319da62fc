"""One round of keeping a node right: grants, caches, the host's nodes and CDI specs."""

import time
from collections.abc import Iterator

from ..base import deadline
from ..host import Host, records
from ..host.logs import Log
from ..model.errors import Refusal
from ..start.prepare import prepare_host
from ..vendors import inventory
from . import cdi, repair


def repair_all(host: Host, log: Log) -> tuple[list[repair.Grant], list[tuple[str, str]]]:
    """The grants as they are afterwards, and each outcome with a line for people."""
    with host.store.locked(records.LOCK, 2 * deadline.SECONDS):
        outcomes = list(_repair_each(survey := repair.survey(host), host, log))
        return repair.survey(host) if outcomes else survey, outcomes


def _repair_each(survey: list[repair.Grant], host: Host, log: Log) -> Iterator[tuple[str, str]]:
    for grant in survey:
        record, who = grant.record, grant.record["container"]
        about = log.bind(**records.labels(record))
        if bool(grant.moved) != record.get("has_moved", False):  # first: updates go by it
            record["has_moved"] = bool(grant.moved)
            records.add(host.store, record)
        try:
            if grant.restorable() or grant.exposed:
                repair.repair(grant)
        except Refusal as error:
            about.error("repair failed", reason=str(error))
            yield "failed", str(error)
            continue
        if grant.restorable():
            about.warning("repaired", devices=grant.lost)
            yield "restored", f"Restored {', '.join(grant.lost)} to {who}."
        if grant.exposed:
            about.warning("withdrawn", devices=grant.exposed, reason=grant.outdated() or "detached")
            yield "withdrawn", f"Withdrew {', '.join(grant.exposed)} from {who}."
        if why := grant.outdated():
            if record.get("outdated") != why:
                about.error("outdated", reason=f"{why}; restart the container")
                record["outdated"] = why
                records.add(host.store, record)
            yield "outdated", f"{who}: {why}; restart the container"


def check(host: Host, log: Log, *, create_cdi: bool, first: bool) -> dict[str, int]:
    """Returns the figures for metrics. It has a deadline, so it is for a child process."""
    deadline.arm()
    repair.sweep(host)
    survey, outcomes = repair_all(host, log)
    repairs = sum(outcome == "restored" for outcome, _ in outcomes)
    # Later, a module that is missing is one that someone is replacing.
    prepare_host(host, load_modules=first)
    is_ready = inventory.warm_caches(host)
    try:
        for path in cdi.refresh(host, create=create_cdi):
            log.info("cdi spec written", path=str(path))
    except Refusal as error:
        log.warning("cdi spec not written", reason=str(error))
    return {
        "containers": len(survey),
        "lost_grants": sum(bool(grant.lost or grant.outdated()) for grant in survey),
        "repairs_total": repairs,
        "nvidia_driver_ready": int(is_ready),
        "last_check_timestamp_seconds": int(time.time()),
    }

"""Checks of what containers were granted and denied."""

import json
import os
import time

from .. import files, grants, journal
from ..host import Host
from .finding import Finding, Findings

RECENT_SECONDS = 3600


def recent(host: Host) -> list[dict[str, object]]:
    """The last hour of the log, as far as its last MiB reaches."""
    if "recent" not in host.memo:
        since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - RECENT_SECONDS))
        path = journal.path(host)
        text = files.text(path + ".1")[-(1 << 20) :] + files.text(path)
        entries = []
        for line in text[-(1 << 20) :].splitlines():
            try:
                entries.append(dict(json.loads(line)))
            except (ValueError, TypeError):
                continue
        host.memo["recent"] = [e for e in entries if str(e.get("timestamp")) >= since]
    return list(host.memo["recent"])


def denials(host: Host) -> Findings:
    found = []
    for entry in recent(host):
        who = entry.get("pod") or str(entry.get("container"))[:12]
        wish, reason = str(entry.get("request")), str(entry.get("reason"))
        if entry.get("event") == "refused":
            found.append(Finding("denials", "warn", f"{who} was refused", reason))
        elif entry.get("event") != "ignored" or "not privileged" not in reason:
            continue
        elif "CAP_SYS_ADMIN" in reason:
            message = f"{who} has CAP_SYS_ADMIN but is not privileged, so its {wish} was ignored"
            remedy = "if it is the device plugin, set its securityContext.privileged=true"
            found.append(Finding("denials", "warn", message, remedy))
        elif not wish.endswith("'all'"):  # `all` comes from images, ids from a device plugin
            remedy = "set the plugin's DEVICE_LIST_STRATEGY=volume-mounts or PASS_DEVICE_SPECS=true"
            found.append(
                Finding("denials", "warn", f"{who} got no GPU: it has only {wish}", remedy)
            )
    latest = list({finding.message: finding for finding in found}.values())[-5:]
    yield from latest or [Finding("denials", "ok", "none in the last hour")]


def lost_grants(host: Host) -> Findings:
    if os.geteuid():
        message = "running containers and recent denials were not checked"
        yield Finding("grants", "warn", message, "run gpuhook doctor as root")
        return
    survey = grants.survey(host)
    findings = []
    for standing in survey:
        who = standing.record["pod"] or standing.record["container"]
        if standing.lost:
            message = f"{who} has lost {', '.join(standing.lost)}"
            findings.append(Finding("grants", "fail", message, "run: gpuhook repair"))
        if why := standing.outdated():
            remedy = "run `gpuhook repair`, and restart the container"
            findings.append(Finding("grants", "fail", f"{who}'s grant is outdated: {why}", remedy))
    yield from findings or [Finding("grants", "ok", f"{len(survey)} containers hold theirs")]

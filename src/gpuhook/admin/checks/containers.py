"""Checks of what containers were granted and denied."""

import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ...base import files
from ...host import Host, journal
from ...model.finding import Finding, Findings
from ...vendors import health
from .. import repair

RECENT_SECONDS = 3600


@dataclass
class Line:
    event: str
    who: str
    request: str
    reason: str
    codes: list[str]


def recent(host: Host) -> Iterator[Line]:
    """The last hour of the log, as far as its last MiB reaches."""

    since = time.strftime(journal.TIME_FORMAT, time.gmtime(time.time() - RECENT_SECONDS))
    text = "".join(files.text(journal.path(host) + end) for end in (".1", ""))
    for line in text[-(1 << 20) :].splitlines():
        try:
            entry = dict(json.loads(line))
            codes = [str(code) for code in entry.get("codes") or [entry.get("code")]]
        except (ValueError, TypeError):
            continue
        if str(entry.get("timestamp")) >= since:
            who = entry.get("pod") or str(entry.get("container"))[:12]
            event, wish, reason = (str(entry.get(k)) for k in ("event", "request", "reason"))
            yield Line(event, who, wish, reason, codes)


def denials(host: Host) -> Findings:
    found: dict[str, str] = {}
    for line in recent(host):
        if line.event == "refused":
            found[f"{line.who} was refused"] = line.reason
        elif line.event == "ignored" and "only-sys-admin" in line.codes:
            cause = f"{line.who} has CAP_SYS_ADMIN but is not privileged"
            remedy = "if it is the device plugin, set its securityContext.privileged=true"
            found[f"{cause}, so its {line.request} was ignored"] = remedy
        elif line.event == "ignored" and "unprivileged" in line.codes:
            found[f"{line.who} got no GPU: it has only {line.request}"] = health.PLUGIN_REMEDY
    latest = [Finding("denials", "warn", *row) for row in found.items()][-5:]
    yield from latest or [Finding("denials", "ok", "none in the last hour")]


def lost_grants(host: Host) -> Findings:
    if os.geteuid():
        message = "running containers and recent denials were not checked"
        yield Finding("grants", "warn", message, "run gpuhook doctor as root")
        return
    survey = repair.survey(host)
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

"""Checks of what containers were granted and denied."""

import os
import re
from collections import defaultdict

from ...host import Host, history
from ...model.finding import Finding, Findings
from ...node import repair
from ...vendors import MARKER_REMEDY

MAX_GROUPS = 5
MAX_REMEDY = 200


def denials(host: Host) -> Findings:
    """Those of the last hour, by cause, unless the settings have removed that since."""
    entries, groups = history.recent(host), defaultdict(list)
    for entry in entries:
        if denial := _denial(entry, host):
            cause = re.sub(r"'.*'|\d+", "", denial[0])  # without what differs between containers
            groups[cause].append((entry.get("pod") or str(entry.get("container"))[:12], *denial))
    for group in sorted(groups.values(), key=len, reverse=True)[:MAX_GROUPS]:
        who, text, remedy = group[-1]
        others = len({row[0] for row in group}) - 1
        tally = f" ({len(group)} times in the last hour, with {others} others)" * (len(group) > 1)
        yield Finding("denials", "warn", f"{who} {text}{tally}", remedy)
    if not groups:
        yield Finding("denials", "ok", "none in the last hour")


def _denial(entry: history.Entry, host: Host) -> tuple[str, str] | None:
    """What befell the container, and the remedy."""
    code, request, settings = entry.get("code"), entry.get("request"), host.settings
    if entry.get("event") in ("refused", "ended") and (code != "settings" or settings.error):
        cause, _, remedy = str(entry.get("reason")).partition("; ")
        if code == "unknown-id" or not 0 < len(remedy) <= MAX_REMEDY:
            remedy = f"see `gpuhook list`, and `gpuhook inspect {str(entry.get('container'))[:12]}`"
        return f"was {entry['event']}: {cause}", remedy
    namespace = str(entry.get("pod")).partition("/")[0] if entry.get("pod_uid") else None
    if settings.trust_env == "always" or namespace in settings.trusted_namespaces:
        return None
    if code == "only-sys-admin" and settings.trust_env != "sys-admin":
        remedy = "if it is the device plugin, set its securityContext.privileged=true"
        return f"has CAP_SYS_ADMIN but is not privileged, so its {request} was ignored", remedy
    if code == "unprivileged":
        return f"got no GPU: it has only {request}", MARKER_REMEDY
    return None


def lost_grants(host: Host) -> Findings:
    if os.geteuid():
        message = "running containers and recent denials were not checked"
        yield Finding("grants", "warn", message, "run gpuhook doctor as root")
        return
    survey = repair.survey(host)
    findings = []
    for grant in survey:
        who = grant.record["pod"] or grant.record["container"]
        if grant.lost:
            message = f"{who} has lost {', '.join(grant.lost)}"
            findings.append(Finding("grants", "fail", message, "run: gpuhook repair"))
        if why := grant.outdated():
            remedy = "run `gpuhook repair`, and restart the container"
            findings.append(Finding("grants", "fail", f"{who}'s grant is outdated: {why}", remedy))
    yield from findings or [Finding("grants", "ok", f"{len(survey)} containers hold theirs")]

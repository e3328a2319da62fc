import click

from ..diagnose import checks, reports
from ..host import Host
from .common import json_option, print_json, say

COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


@click.command("doctor")
@json_option
def command(as_json: bool) -> None:
    """Check this node, and give the remedy for each fault.

    The exit status is 1 if a check fails, and 0 if there are at most warnings.
    """
    findings = list(checks.run(Host.real()))
    ok = all(finding.verdict != "fail" for finding in findings)
    if as_json:
        print_json(reports.Doctor(ok, findings))
    else:
        for finding in findings:
            line = f"{finding.verdict:<5} {finding.check:<14} {finding.message}"
            say(line, COLOURS[finding.verdict])
            if finding.remedy:
                say(f"{'':<20} {finding.remedy}")
    raise SystemExit(not ok)

import signal
import sys

import click

from ..diagnose import reports, verify
from ..host import Host
from .common import json_option, need_root, print_json, say

COLOURS = {"pass": "green", "unproven": "yellow", "fail": "red"}


@click.command("verify")
@json_option
@click.option("--runtime", help="runc or crun, or its path.  [default: as for gpuhook-runc]")
@click.option("--compute", is_flag=True, help="Also run a small kernel on each NVIDIA GPU.")
def command(as_json: bool, runtime: str | None, compute: bool) -> None:
    """Start a short container for each GPU, and say what works.

    It needs no image and no network, and changes no GPU's settings. What fails alike outside any
    container is "unproven". The exit status is 1 if a check fails.
    """
    need_root("start containers")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that it still cleans up
    checks: list[reports.Check] = []
    with verify.started(Host.real(), runtime, compute=compute) as (node, coming):
        for name, value in () if as_json else node.items():
            say(f"{name:<9} {value}")
        for check in coming:
            if not as_json:
                _show(check, checks[-1].gpu if checks else "")
            checks.append(check)
    counts = {verdict: sum(c.verdict == verdict for c in checks) for verdict in COLOURS}
    if as_json:
        print_json(reports.Verify(not counts["fail"], not counts["unproven"], node, checks))
    else:
        say()
        say("{pass} passed, {fail} failed, {unproven} could not be shown.".format(**counts))
    raise SystemExit(bool(counts["fail"]))


def _show(check: reports.Check, previous: str) -> None:
    if check.gpu != previous:
        say()
        say(check.gpu)
    detail = f": {check.detail}" if check.detail else ""
    say(f"  {check.verdict:<9} {check.check}{detail}", COLOURS[check.verdict])

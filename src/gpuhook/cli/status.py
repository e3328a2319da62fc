import os

import click

from ..diagnose import reports, status
from ..host import Host
from .common import json_option, print_json, say, table

SHARING = {
    "time-sliced": ("{} is time-sliced between {}", None),
    "one pod": ("{} is shared within one pod, by {}", None),
    "double": ("DOUBLE ALLOCATION: {} is shared by {}, and no time-slicing accounts for it", "red"),
}


@click.command("status")
@json_option
def command(as_json: bool) -> None:
    """List running GPU containers, and ask the kernel if each grant holds.

    A user other than root sees their own rootless containers. No GPU is opened.
    The exit status is 1 if a grant is lost.
    """
    report = status.report(Host.to_look_at() if os.geteuid() else Host.real())
    if as_json:
        print_json(report)
    elif report.containers:
        _show(report)
    else:
        whose = " of yours (for root's, run this with sudo)" * bool(os.geteuid())
        say(f"No running container{whose} has a GPU from gpuhook.")
    raise SystemExit(not report.ok)


def _show(report: reports.Status) -> None:
    rows = [["CONTAINER", "POD", "NAME", "GRANT", "GPUS"]]
    for entry in report.containers:
        who = [_short(entry.container), entry.pod or "-", entry.name or "-"]
        gpus = f"sees {len(entry.gpus)}, allocated none" if entry.daemon else " ".join(entry.gpus)
        rows.append([*who, "LOST" if entry.lost else "holds", gpus or "none"])
    table(rows)
    for gpu, kind in sorted(report.sharing.items(), key=lambda row: row[1] == "double"):
        text, colour = SHARING[kind]
        say(text.format(gpu, ", ".join(map(_short, report.shared[gpu]))), colour)
    for entry in (entry for entry in report.containers if entry.outdated):
        say(f"{_short(entry.container)} needs a restart: {entry.outdated}", "red")
    if not report.ok:
        say("Restore lost grants with: gpuhook repair", "red")


def _short(container: object) -> str:
    name = str(container)
    return name[:12] if len(name) == 64 else name

from collections import defaultdict

import click

from ..admin import repair, reports
from .common import json_option, need_root, print_json, real_host, say, table


@click.command("status")
@json_option
def command(as_json: bool) -> None:
    """List running GPU containers, and ask the kernel if each grant holds.

    No GPU is opened. The exit status is 1 if a grant is lost.
    """
    need_root("ask the kernel about containers' devices")
    host = real_host()
    repair.sweep(host)
    containers = [_entry(standing) for standing in repair.survey(host)]
    holders = defaultdict(list)
    for entry in containers:
        for gpu in entry.gpus:
            holders[gpu].append(entry.container)
    shared = {gpu: names for gpu, names in holders.items() if len(names) > 1}
    report = reports.Status(not any(entry.lost for entry in containers), containers, shared)
    if as_json:
        print_json(report)
    elif containers:
        _show(report)
    else:
        say("No running container has a GPU from gpuhook.")
    raise SystemExit(not report.ok)


def _entry(standing: repair.Standing) -> reports.Container:
    r, lost = standing.record, [*standing.lost, *standing.moved, *standing.gone]
    who = (r["container"], r["pod"], r["name"], r["pid"])
    grant = (r["source"], r["gpus"], list(r["nodes"]))
    return reports.Container(*who, *grant, lost, standing.outdated() or None)


def _show(report: reports.Status) -> None:
    rows = [["CONTAINER", "POD", "NAME", "GRANT", "GPUS"]]
    for entry in report.containers:
        who = [_short(entry.container), entry.pod or "-", entry.name or "-"]
        rows.append([*who, "LOST" if entry.lost else "holds", " ".join(entry.gpus) or "none"])
    table(rows)
    for gpu, names in report.shared.items():
        say(f"{gpu} is shared by {', '.join(map(_short, names))}", "yellow")
    for entry in (entry for entry in report.containers if entry.outdated):
        say(f"{_short(entry.container)} needs a restart: {entry.outdated}", "red")
    if not report.ok:
        say("Restore lost grants with: gpuhook repair", "red")


def _short(container: object) -> str:
    name = str(container)
    return name[:12] if len(name) == 64 else name

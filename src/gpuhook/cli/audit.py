import click

from ..diagnose import audit
from ..host import Host
from .common import json_option, need_root, print_json, say


@click.command("audit")
@json_option
def command(as_json: bool) -> None:
    """List running containers that would lose their GPU without NVIDIA's toolkit.

    Run it before the toolkit is removed. It changes nothing. The exit status is 1 if there is any.
    """
    need_root("ask the kernel about containers' devices")
    report = audit.report(Host.to_look_at())
    if as_json:
        print_json(report)
        raise SystemExit(not report.ok)
    for loss in report.losses:
        who = f"{loss.pod}/{loss.name}" if loss.pod else loss.container[:12]
        say(f"{who}: {loss.reason}", "red")
        say(f"    {loss.remedy}")
    count = report.served_by_others
    say(f"{len(report.losses)} of {count} containers that another tool serves would lose a GPU.")
    if count := report.under_its_runtime:
        say(f"{count} run under the toolkit's runtime. Make them again before it is removed.")
    raise SystemExit(not report.ok)

import json
import time

import click

from ..base import files
from ..diagnose import bug_report
from ..host import Host
from .common import need_root, say


@click.command("report")
@click.option("--output", "-o", metavar="FILE", help="Or -.  [default: gpuhook-report-TIME.json]")
def command(output: str | None) -> None:
    """Write one file for a bug report.

    It has versions, settings, `doctor`, `status`, the engines' runtimes and hooks, and the end of
    the log. It names pods and GPUs, but holds no value of a container's env and no credential.
    """
    need_root("read the log, and ask the kernel about containers' devices")
    text = json.dumps(bug_report.gather(Host.real()), indent=2)
    if output == "-":
        return click.echo(text)
    path = output or time.strftime("gpuhook-report-%Y%m%d-%H%M%S.json")
    files.replace(path, f"{text}\n".encode())
    say(f"Wrote {path}. Read it before you send it.")

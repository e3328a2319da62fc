import os
from pathlib import Path

import click

from ..admin import explain, reports
from ..oci.bundle import load
from .common import host_to_show, json_option, print_json, say, simulate_option


@click.command("inspect")
@click.argument("bundle", type=click.Path(path_type=Path))
@json_option
@simulate_option
@click.option("--rootless", is_flag=True, help="Decide as under a rootless engine.")
def command(bundle: Path, as_json: bool, simulate: bool, rootless: bool) -> None:
    """Show what a container would be granted, and why.

    BUNDLE is a bundle's folder or its config.json. Nothing is changed. The exit status is 1
    where the start would be refused.

    \b
    Examples:
      gpuhook inspect /run/containerd/io.containerd.runtime.v2.task/k8s.io/ID
      gpuhook inspect config.json --simulate --json
    """
    spec = load(os.path.abspath(bundle / "config.json" if bundle.is_dir() else bundle))
    with host_to_show(simulate=simulate, rootless=rootless) as host:
        report = explain.container(spec, host)
    if as_json:
        print_json(report)
    else:
        show(report, with_mounts=True)
    if report.refusal:
        hint = "; --simulate shows the plan without a GPU" * (report.refusal_code == "no-driver")
        click.echo(f"gpuhook: {report.refusal}{hint}", err=True)
        raise SystemExit(1)


def show(report: reports.Inspect, *, with_mounts: bool) -> None:
    if not report.requests:
        say("Request  none")
    for wish in report.requests:
        say(f"Request  {wish.vendor} {','.join(wish.ids)} (source: {wish.source})")
        verdict, colour = ("trusted", "green") if wish.trusted else ("ignored", "yellow")
        say(f"         {verdict}: {wish.reason}", colour)
    for name in report.gpus:
        say(f"GPU      {name}")
    for node in report.devices:
        say(f"Node     {node.path:<24} rule: c {node.major}:{node.minor} rwm")
    for mount in report.mounts if with_mounts else ():
        say(f"Mount    {mount.destination}  from {mount.source}")
    for note in report.notes:
        say(f"Note     {note}")
    if report.refusal:
        say("Result   the start would be refused", "red")
    elif report.modules:
        say(f"Result   loads {', '.join(report.modules)} first; the rest depends on that")
    else:
        count = len(report.gpus)
        say(f"Result   starts with {count or 'no'} GPU{'s' * (count != 1)}")

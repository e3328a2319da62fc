import os

import click

from ..diagnose import explain, reports
from ..model.errors import Refusal, printable
from ..oci.bundle import load
from .common import host_to_show, json_option, print_json, say, simulate_option


@click.command("inspect")
@click.argument("container")
@json_option
@simulate_option
@click.option("--rootless", is_flag=True, help="Decide as under a rootless engine.")
def command(container: str, as_json: bool, simulate: bool, rootless: bool) -> None:
    """Show what a container would be granted, or was, and why.

    CONTAINER is a bundle's folder or its config.json. Or it is a name or an id as `status` prints
    them, a pod, NAMESPACE/POD or NAMESPACE/POD/CONTAINER; those are explained from the log, so the
    bundle may be gone. Nothing is changed. The exit status is 1 for a refusal.

    \b
    Examples:
      gpuhook inspect team-a/trainer
      gpuhook inspect /run/containerd/io.containerd.runtime.v2.task/k8s.io/ID
      gpuhook inspect config.json --simulate --json
    """
    path = os.path.abspath(f"{container}/config.json" if os.path.isdir(container) else container)
    with host_to_show(simulate=simulate, rootless=rootless) as host:
        is_bundle = (
            simulate or os.path.lexists(path) or ("/" in container and os.path.isdir(container))
        )
        found = (
            [explain.container(load(path), host)] if is_bundle else explain.by_name(container, host)
        )
    if as_json and len(found) > 1:
        names = ", ".join(f"{report.pod}/{report.name}" for report in found)
        raise Refusal("that pod has several containers", f"name one of {names}")
    for report in found:
        if as_json:
            print_json(report)
        else:
            show(report, with_mounts=True)
        if report.refusal:
            can_simulate = report.refusal_code == "no-driver" and is_bundle
            hint = "; --simulate shows the plan without a GPU" * can_simulate
            click.echo(printable(f"gpuhook: {report.refusal}{hint}"), err=True)
    raise SystemExit(any(report.refusal for report in found))


def show(report: reports.Inspect, *, with_mounts: bool) -> None:
    if report.container:
        who = (report.container[:64], report.pod, report.name, report.logged)
        say(f"Start    {'  '.join(filter(None, who))}")
    elif not report.requests:
        say("Request  none")
    for request in report.requests:
        say(f"Request  {request.vendor} {','.join(request.ids)} (source: {request.source})")
        verdict, colour = ("trusted", "green") if request.trusted else ("ignored", "yellow")
        say(f"         {verdict}: {request.reason}", colour)
    for name in report.gpus:
        say(f"GPU      {name}")
    for node in report.devices:
        say(f"Node     {node.path:<24} rule: c {node.major}:{node.minor} rwm")
    for mount in report.mounts if with_mounts else ():
        say(f"Mount    {mount.destination}  from {mount.source}")
    for note in report.notes:
        say(f"Note     {note}")
    if report.refusal:
        say(f"Result   the start {'was' if report.container else 'would be'} refused", "red")
    elif report.modules:
        say(f"Result   loads {', '.join(report.modules)} first; the rest depends on that")
    else:
        count, verb = len(report.gpus), "started" if report.container else "starts"
        say(f"Result   {verb} with {count or 'no'} GPU{'s' * (count != 1)}")

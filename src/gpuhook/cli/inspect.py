import os
from pathlib import Path

import click

from .. import planner, policy, request
from ..bundle import Bundle, load
from ..errors import Refusal
from ..fastjson import Json
from ..host import Host
from ..inject.image import FOLDER, Image
from ..plan import HOME, Plan
from ..vendors.nvidia import host_setup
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
    from . import lint

    loaded = load(str(bundle / "config.json" if bundle.is_dir() else bundle))
    lint.check(loaded)
    with host_to_show(simulate, rootless) as host:
        report = examine(loaded, host)
    if as_json:
        print_json("inspect", report)
    else:
        show(report)
    if report["refusal"]:
        hint = "; --simulate shows the plan without a GPU" * ("not loaded (no" in report["refusal"])
        click.echo(f"gpuhook: {report['refusal']}{hint}", err=True)
        raise SystemExit(1)


def examine(bundle: Bundle, host: Host) -> Json:
    """The hook's own steps, short of applying the plan."""
    asked = request.read(bundle)
    grant = policy.decide(bundle, asked, host)
    ignored = dict(grant.ignored)
    plan, refusal = Plan(), None
    try:
        plan = planner.build(bundle, grant, host)
        if "nvidia" in plan.modules and not host_setup.has_unbound_gpu(host):
            host.tried_modules["nvidia"] = "this node has no NVIDIA GPU that it could take"
            plan = planner.build(bundle, grant, host)
        planner.check_engine_nodes(plan, bundle, grant, host)
        if plan.libraries and os.access(rootfs := bundle.rootfs(), os.R_OK | os.X_OK):
            planner.fit_to_image(
                plan, Image(os.open(rootfs, FOLDER), os.open("/proc/self/fd", FOLDER)), bundle, host
            )
    except Refusal as error:
        refusal = str(error).replace(host.prefix, "")
    if plan.host_nodes:
        plan.notes.append(f"the start would make {len(plan.host_nodes)} nodes that the host lacks")
    mounts = plan.driver.mounts | plan.driver.shared
    return {
        "privileged": bundle.is_privileged(),
        "requests": [
            {
                "vendor": wish.vendor,
                "source": wish.source,
                "ids": wish.ids or ["{}:{}".format(*pair) for pair in wish.numbers],
                "trusted": wish not in ignored,
                "reason": ignored.get(wish) or policy.TRUSTED_BECAUSE[wish.source],
            }
            for wish in asked
            if wish in ignored or wish in grant.requests or request.is_void(wish.ids)
        ],
        "refusal": refusal,
        "modules": list(plan.modules),
        "gpus": [gpu.name for gpu in plan.gpus],
        "devices": [{"path": p, "major": a, "minor": b} for p, (a, b) in plan.nodes.items()],
        "rules": plan.rules(),
        "mounts": [
            {"source": source.removeprefix(host.prefix), "destination": f"{HOME}/{path}"}
            for path, source in mounts.items()
        ],
        "notes": plan.notes,
    }


def show(report: Json, with_mounts: bool = True) -> None:
    if not report["requests"]:
        say("Request  none")
    for wish in report["requests"]:
        say(f"Request  {wish['vendor']} {','.join(wish['ids'])} (source: {wish['source']})")
        verdict, colour = ("trusted", "green") if wish["trusted"] else ("ignored", "yellow")
        say(f"         {verdict}: {wish['reason']}", colour)
    for name in report["gpus"]:
        say(f"GPU      {name}")
    for node in report["devices"]:
        say(f"Node     {node['path']:<24} rule: c {node['major']}:{node['minor']} rwm")
    for mount in report["mounts"] if with_mounts else ():
        say(f"Mount    {mount['destination']}  from {mount['source']}")
    for note in report["notes"]:
        say(f"Note     {note}")
    if report["refusal"]:
        say("Result   the start would be refused", "red")
    elif report["modules"]:
        say(f"Result   loads {', '.join(report['modules'])} first; the rest depends on that")
    else:
        count = len(report["gpus"])
        say(f"Result   starts with {count or 'no'} GPU{'s' * (count != 1)}")

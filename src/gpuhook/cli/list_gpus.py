import click

from ..diagnose import explain
from .common import host_to_show, json_option, print_json, say, simulate_option, table


@click.command("list")
@json_option
@simulate_option
def command(as_json: bool, simulate: bool) -> None:
    """Show the host's GPUs, and each id that a request may use."""
    with host_to_show(simulate=simulate) as host:
        report = explain.node(host)
    if as_json:
        return print_json(report)
    if found := report.driver:
        say(f"NVIDIA driver {found.version}: {found.problem or f'under {found.root}'}")
        features = (f"{name} {'yes' if on else 'no'}" for name, on in report.features.items())
        say(f"Features: {', '.join(features)}")
    rows = [["VENDOR", "MODEL", "IDS"]]
    for gpu in report.gpus:
        model = gpu.model if gpu.usable else "(does not answer)"
        ids = "  ".join(gpu.ids or ["all"]) + "  (reserved)" * gpu.reserved
        rows.append([gpu.vendor, "  MIG device" if gpu.mig else model, ids])
    if report.gpus:
        table(rows)
    else:
        say("No GPUs found. `gpuhook doctor` says why; --simulate shows an example.")

import click

from .. import inventory
from ..errors import Refusal
from ..fastjson import Json
from ..host import Host
from ..policy import DRIVER_SIGNS
from ..vendors.nvidia import driver, features, gpus
from .common import host_to_show, json_option, print_json, say, simulate_option, table


@click.command("list")
@json_option
@simulate_option
def command(as_json: bool, simulate: bool) -> None:
    """Show the host's GPUs, and each id that a request may use."""
    with host_to_show(simulate) as host:
        report = _report(host)
    if as_json:
        print_json("list", report)
        return
    if found := report["driver"]:
        say(f"NVIDIA driver {found['version']}: {found['problem'] or 'under ' + found['root']}")
        say(
            "Features: "
            + ", ".join(f"{n} {'yes' if on else 'no'}" for n, on in report["features"].items())
        )
    rows = [
        [
            gpu["vendor"],
            "  MIG device"
            if gpu["mig"]
            else gpu["model"]
            if gpu["usable"]
            else "(does not answer)",
            "  ".join(gpu["ids"]),
        ]
        for gpu in report["gpus"]
    ]
    if rows:
        table([["VENDOR", "MODEL", "IDS"], *rows])
    else:
        say("No GPUs found. `gpuhook doctor` says why; --simulate shows an example.")


def _report(host: Host) -> Json:
    report: Json = {"driver": None, "features": {}}
    if host.exists(DRIVER_SIGNS["nvidia"]):
        version = gpus.driver_version(host)
        report["driver"] = {"version": version, "root": None, "problem": None}
        try:
            report["driver"]["root"] = driver.find(host, version)["root"] or "/"
        except Refusal as error:
            report["driver"]["problem"] = str(error)
        report["features"] = {
            name: bool(features.nodes_of(name, host)) for name in features.MODULES
        }
        report["features"]["imex"] = host.major(features.IMEX) is not None
    report["gpus"] = [
        {
            "vendor": item.gpu.vendor,
            "model": item.gpu.model,
            "mig": bool(item.gpu.slice),
            "usable": item.usable,
            "ids": item.ids,
        }
        for item in inventory.take(host)
    ]
    return report

from pathlib import Path

import click

from ..host import Host
from ..model.errors import Refusal
from ..node import cdi, upkeep
from ..start.prepare import prepare_host
from ..vendors import VENDORS
from .common import say


@click.group("cdi")
def command() -> None:
    """Offer GPUs through the Container Device Interface."""


@command.command()
@click.option("--vendor", type=click.Choice(list(VENDORS)), help="Only this vendor's GPUs.")
@click.option("--output", "-o", type=Path, help="A file, a folder or -.  [default: /var/run/cdi]")
def generate(vendor: str | None, output: Path | None) -> None:
    """Write a CDI spec for each vendor's GPUs.

    Under systemd, specs in /etc/cdi and /var/run/cdi are then kept current through reboots and
    driver upgrades. Whoever may request CDI devices from an engine bypasses
    gpuhook's policy.

    \b
    Example:
      sudo gpuhook cdi generate
      podman run --device nvidia.com/gpu=0 IMAGE nvidia-smi
    """
    host = Host.real()
    prepare_host(host, load_modules=True)
    specs = cdi.specs(host, patient=True)
    specs = {name: spec for name, spec in specs.items() if vendor in (None, name)}
    if not specs:
        raise Refusal(f"found no {vendor + ' ' if vendor else ''}GPU", "run `gpuhook doctor`")
    to_folder = output is None or output.is_dir()
    if not to_folder and len(specs) > 1:
        raise Refusal("a spec holds one vendor's GPUs", f"add --vendor {' or '.join(specs)}")
    for name, spec in specs.items():
        if str(output) == "-":
            click.echo(cdi.to_text(spec), nl=False)
            continue
        path = cdi.default_path(name)
        if output:
            path = output / path.name if to_folder else output
        cdi.write(spec, path)
        upkeep.cover(path)
        say(f"{path}: {spec.kind}, {len(spec.devices)} device names")

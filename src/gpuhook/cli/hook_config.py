import json

import click

from ..oci.entry import STAGES
from ..setup import hooks_d


@click.command("hook-config")
@click.option("--stage", type=click.Choice(STAGES), default=STAGES[0], show_default=True)
def command(stage: str) -> None:
    """Print the hooks.d file for this installation.

    \b
    Example:
      gpuhook hook-config | sudo tee /usr/share/containers/oci/hooks.d/nvidia-gpu.json
    """
    click.echo(json.dumps(hooks_d.definition(stage), indent=2))

import json

import click

from ..admin.engines import hooks_d
from ..oci.entry import STAGES


@click.command("hook-config")
@click.option("--stage", type=click.Choice(STAGES), default=STAGES[0], show_default=True)
def command(stage: str) -> None:
    """Print the hooks.d file for this installation.

    \b
    Example:
      gpuhook hook-config | sudo tee /usr/share/containers/oci/hooks.d/nvidia-gpu.json
    """
    click.echo(json.dumps(hooks_d.definition(stage), indent=2))

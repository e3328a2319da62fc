from pathlib import Path

import click

from ..kube import pod


@click.command("pod", hidden=True)
@click.option("--cdi-hook", multiple=True, type=Path, help="A path to lead to gpuhook-cdi-hook.")
@click.argument("arguments", nargs=-1)
def command(cdi_hook: tuple[Path, ...], arguments: tuple[str, ...]) -> None:
    """Run by the Helm chart: put gpuhook on the host, and run `gpuhook nri ARGUMENTS` there."""
    raise SystemExit(pod.run(list(arguments), list(cdi_hook)))

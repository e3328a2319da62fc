import click

from ..kube import pod


@click.command("pod", hidden=True)
@click.argument("arguments", nargs=-1)
def command(arguments: tuple[str, ...]) -> None:
    """Run by the Helm chart: put gpuhook on the host, and run `gpuhook nri ARGUMENTS` there."""
    raise SystemExit(pod.run(list(arguments)))

import click

from .common import change_gpus


@click.command("detach")
@click.argument("container")
@click.argument("gpus", nargs=-1)
def command(container: str, gpus: tuple[str, ...]) -> None:
    """Take GPUS back from a running container, or else all that it has.

    It fails, and changes nothing, while a process in the container has one of them open.
    """
    change_gpus(container, gpus, detach=True)

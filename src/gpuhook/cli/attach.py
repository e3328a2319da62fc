import click

from .common import change_gpus


@click.command("attach")
@click.argument("container")
@click.argument("gpus", nargs=-1, required=True)
def command(container: str, gpus: tuple[str, ...]) -> None:
    """Give GPUS to a running container, with the driver if it has none yet.

    CONTAINER is its name, its id or its bundle's folder. `gpuhook list` has the ids of GPUS; write
    amd:0 for another vendor's than the first. A restart brings back the GPUs that it was made with.
    """
    change_gpus(container, gpus, detach=False)

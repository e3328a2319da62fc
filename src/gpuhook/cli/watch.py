import click

from ..admin import logs, watch
from ..base import files
from ..model.errors import explain
from .common import need_root, real_host

SECONDS, FILE = click.FloatRange(0.1), click.Path(dir_okay=False)


@click.command("watch")
@click.option(
    "--interval",
    type=SECONDS,
    default=watch.INTERVAL,
    show_default=True,
    help="Seconds between checks.",
)
@click.option("--metrics", type=FILE, help="A .prom file to keep for node-exporter.")
@click.option("--cdi", is_flag=True, help="Create CDI specs too. Ours are always kept current.")
@click.option("--once", is_flag=True, help="Check once, and exit.")
def command(interval: float, metrics: str | None, cdi: bool, once: bool) -> None:
    """Keep caches and CDI specs current, and repair lost grants.

    It wakes for the kernel's device events, and periodically: MIG changes send none. Nothing
    else depends on it.

    \b
    Example:
      gpuhook watch --metrics /var/lib/node_exporter/textfile/gpuhook.prom
    """
    need_root("repair grants")
    for figures in watch.rounds(real_host, interval, create_cdi=cdi):
        if metrics and figures:
            try:
                files.replace(metrics, _exposition(figures).encode())
            except OSError as error:  # repairs go on
                logs.logger(real_host(), "watch", echo=True).error(
                    "check failed", reason=explain(error)
                )
        if once:
            return


def _exposition(figures: dict[str, int]) -> str:
    return "".join(
        f"# HELP gpuhook_{name} {text}\n# TYPE gpuhook_{name} {kind}\n"
        f"gpuhook_{name} {figures[name]}\n"
        for name, (kind, text) in watch.METRICS.items()
    )

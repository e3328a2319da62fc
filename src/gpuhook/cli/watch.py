import click

from ..host import Host, logs
from ..model.errors import explain
from ..node import watch
from .common import need_root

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
    if once:
        rounds = iter([watch.one_round(Host.real(), 0, create_cdi=cdi)])
    else:
        rounds = watch.rounds(interval, create_cdi=cdi)
    for figures in rounds:
        try:
            if metrics and figures:
                watch.write_metrics(metrics, figures)
        except OSError as error:  # repairs go on
            logs.logger(Host.real(), "watch", echo=True).error(
                "check failed", reason=explain(error)
            )

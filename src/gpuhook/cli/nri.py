import os
import signal
import threading

import click

from ..admin import logs, watch
from ..base import programs
from ..base.linux import privileges
from ..model.errors import explain
from .common import need_root, real_host


@click.command("nri")
@click.option("--socket", metavar="PATH", help="The engine's.  [default: /var/run/nri/nri.sock]")
@click.option("--metrics-port", type=click.IntRange(1, 65535), help="Serve /metrics there.")
@click.option("--metrics-address", default="127.0.0.1", show_default=True, help="To listen on.")
def command(socket: str | None, metrics_port: int | None, metrics_address: str) -> None:
    """Serve containerd's or CRI-O's containers as an NRI plugin, in the foreground.

    The engine's settings need no change, and containers without GPUs start no process of ours.
    It reconnects by itself, ends containers that started without their GPUs while it was away,
    and does all that `gpuhook watch` does.
    """
    need_root("serve containers")
    if not (watcher := os.fork()):  # before there are threads, since each round forks again
        _watch()
    threading.Thread(target=_end_with, args=(watcher,), daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a clean exit would wait for a hung thread
    from ..nri import metrics, plugin

    if metrics_port:
        metrics.serve(metrics_address, metrics_port, real_host)
    log = logs.logger(real_host(), "nri", echo=True)
    plugin.Plugin(real_host, log).run(socket or plugin.SOCKET)


def _watch() -> None:
    try:
        privileges.end_with_parent()
        for figures in watch.rounds(real_host, watch.INTERVAL, create_cdi=False):
            real_host().store.put(watch.FIGURES, figures)
            programs.leave_if_uninstalled()
    except Exception as error:
        click.echo(f"gpuhook: {explain(error)}", err=True)
    finally:
        os._exit(1)


def _end_with(watcher: int) -> None:
    """As a failure, so that whoever supervises us starts both again."""
    os.waitpid(watcher, 0)
    os._exit(1)

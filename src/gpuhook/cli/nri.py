import os
import select
import signal
import threading
from collections.abc import Callable
from functools import partial

import click

from ..admin import logs, watch
from ..base import linux, programs
from ..base.linux import privileges
from ..host import journal
from ..model.errors import explain
from ..nri import events
from ..nri.tail import Tail
from .common import need_root, real_host

FILE = click.Path(exists=True, dir_okay=False)


@click.command("nri")
@click.option("--socket", metavar="PATH", help="The engine's.  [default: /var/run/nri/nri.sock]")
@click.option("--metrics-port", type=click.IntRange(1, 65535), help="Serve /metrics there.")
@click.option("--metrics-address", default="127.0.0.1", show_default=True, help="To listen on.")
@click.option("--kubeconfig", type=FILE, help="Send Kubernetes events, with these credentials.")
@click.option("--account", hidden=True, default="", help="The folder of a service account.")
@click.option("--node", hidden=True, default=os.uname().nodename)
@click.option("--pod", hidden=True, nargs=2, help="Our own: NAMESPACE/NAME and UID.")
def command(
    socket: str | None,
    metrics_port: int | None,
    metrics_address: str,
    kubeconfig: str | None,
    account: str,
    node: str,
    pod: tuple[str, str] | None,
) -> None:
    """Serve containerd's or CRI-O's containers as an NRI plugin, in the foreground.

    The engine's settings need no change, and containers without GPUs start no process of ours.
    It reconnects by itself, ends containers that started without their GPUs while it was away,
    and does all that `gpuhook watch` does.
    """
    need_root("serve containers")
    log = logs.logger(real_host(), "nri", echo=True)
    children = [_beside(_watch)]  # before there are threads
    if kubeconfig or account:
        tail = Tail(journal.path(real_host()))
        credentials = {"kubeconfig": kubeconfig or "", "account": account}
        children.append(_beside(partial(events.forward, tail, real_host, node, log, **credentials)))
    threading.Thread(target=_end_with_any, args=(children,), daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a clean exit would wait for a hung thread
    from ..nri import plugin, web

    ours = plugin.Plugin(real_host, log)
    if metrics_port:
        web.serve(
            metrics_address,
            metrics_port,
            real_host,
            lambda: ours.fault or real_host().settings.error,
        )
    ours.run(socket or plugin.SOCKET, {"pod": pod[0], "pod_uid": pod[1]} if pod else {})


def _watch() -> None:
    for figures in watch.rounds(real_host, watch.INTERVAL, create_cdi=False):
        real_host().store.put(watch.FIGURES, figures)
        programs.leave_if_uninstalled()


def _beside(work: Callable[[], None]) -> int:
    """In a process of its own, where it cannot hold the plugin up. Returns its descriptor."""
    if child := os.fork():
        return linux.pidfd_open(child)
    try:
        privileges.end_with_parent()
        work()
    except Exception as error:
        click.echo(f"gpuhook: {explain(error)}", err=True)
    finally:
        os._exit(1)


def _end_with_any(children: list[int]) -> None:
    """As a failure, so that whoever supervises us starts all again."""
    select.select(children, [], [])
    os._exit(1)

import os
from pathlib import Path

import click

from ..kube import daemon, events, tend
from .common import need_root

FILE = click.Path(exists=True, dir_okay=False)


@click.command("nri")
@click.option("--socket", metavar="PATH", help="The engine's.  [default: /var/run/nri/nri.sock]")
@click.option("--metrics-port", type=click.IntRange(1, 65535), help="Serve /metrics there.")
@click.option("--metrics-address", default="127.0.0.1", show_default=True, help="To listen on.")
@click.option("--kubeconfig", type=FILE, help="Send Kubernetes events, with these credentials.")
@click.option("--account", hidden=True, default="", help="The folder of a service account.")
@click.option("--node", hidden=True, default=os.uname().nodename)
@click.option("--pod", hidden=True, nargs=2, help="Our own: NAMESPACE/NAME and UID.")
@click.option("--monitor", hidden=True, type=int, help="Given by the chart's container.")
@click.option("--mode", hidden=True, type=click.Choice(["hook", "plugin", "audit"]), default="hook")
@click.option("--cdi-hook", hidden=True, multiple=True, type=Path)
def command(
    socket: str | None,
    metrics_port: int | None,
    metrics_address: str,
    kubeconfig: str | None,
    account: str,
    node: str,
    pod: tuple[str, str] | None,
    monitor: int | None,
    mode: str,
    cdi_hook: tuple[Path, ...],
) -> None:
    """Serve containerd's or CRI-O's containers as an NRI plugin, in the foreground.

    The engine's settings need no change, and containers without GPUs start no process of ours.
    But an engine starts containers without a plugin that is away, so also run `gpuhook setup`,
    or allocate by CDI. It reconnects by itself, and does all that `gpuhook watch` does.
    """
    need_root("serve containers")
    api = events.Api(node, kubeconfig or "", account) if kubeconfig or account else None
    web = (metrics_address, metrics_port) if metrics_port else None
    values = tend.Values(mode, list(cdi_hook), monitor) if monitor else None
    daemon.run(socket, api, web, {"pod": pod[0], "pod_uid": pod[1]} if pod else {}, values)

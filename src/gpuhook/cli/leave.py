import click

from ..host.settings import IS_CHARTS
from ..kube import pod, tend
from ..model.errors import Refusal
from .common import say
lazy from ..kube import api


@click.command("leave", hidden=True)
@click.argument("daemon_sets", nargs=-1)
def command(daemon_sets: tuple[str, ...]) -> None:
    """Run by the Helm chart: take gpuhook off this node, or off those of DAEMON_SETS."""
    if daemon_sets:
        for name in daemon_sets:
            say(api.turn_to_audit(name, pod.ACCOUNT))
    elif IS_CHARTS:
        tend.leave()
    else:
        raise Refusal("this command is for the Helm chart's pod", "see `gpuhook setup --undo`")

import click

from ..host.settings import IS_CHARTS
from ..kube import pod, tend
from ..model.errors import Refusal
from .common import say
lazy from ..kube import api


@click.command("leave", hidden=True)
@click.argument("daemon_set", required=False)
def command(daemon_set: str | None) -> None:
    """Run by the Helm chart: take gpuhook off this node, or off each of DAEMON_SET's."""
    if daemon_set:
        say(api.turn_to_audit(daemon_set, pod.ACCOUNT))
    elif IS_CHARTS:
        tend.leave()
    else:
        raise Refusal("this command is for the Helm chart's pod", "see `gpuhook setup --undo`")

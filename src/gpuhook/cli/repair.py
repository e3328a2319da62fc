import click

from ..host import Host, logs
from ..node import reconcile
from .common import need_root, say


@click.command("repair")
def command() -> None:
    """Restore lost grants in place, with no restart.

    A container gets back what it was granted when it started, and nothing more. Numbers that a
    reload of the driver gave to another device are withdrawn; that container needs a restart.
    """
    need_root("change containers' device rules")
    host = Host.real()
    _, outcomes = reconcile.repair_all(host, logs.logger(host, "repair", echo=False))
    for outcome, message in outcomes or [("restored", "No grant is lost.")]:
        say(message, None if outcome == "restored" else "red")
    raise SystemExit(any(outcome != "restored" for outcome, _ in outcomes))

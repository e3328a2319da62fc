from collections.abc import Iterator

import click

from .. import grants, journal
from ..errors import Refusal
from ..fastjson import Json
from ..host import Host
from .common import need_root, real_host, say


@click.command("repair")
def command() -> None:
    """Restore lost grants in place, with no restart.

    A container gets back what it was granted when it started, and nothing more. Numbers that a
    reload of the driver gave to another device are withdrawn; that container needs a restart.
    """
    need_root("change containers' device rules")
    host = real_host()
    outcomes = list(repair_all(host, journal.logger(host), remind=True))
    for ok, message in outcomes or [(True, "No grant is lost.")]:
        say(message, None if ok else "red")
    raise SystemExit(not all(ok for ok, _ in outcomes))


def repair_all(host: Host, log: Json, remind: bool) -> Iterator[tuple[bool, str]]:
    """With `remind`, also each container that only a restart can mend."""
    for standing in grants.survey(host):
        fields = {key: standing.record[key] for key in ("container", "pod", "name")}
        who = fields["container"]
        try:
            if standing.restorable() or standing.exposed:
                grants.repair(standing)
        except Refusal as error:
            log.error("repair failed", **fields, reason=str(error))
            yield False, str(error)
            continue
        if standing.restorable():
            log.warning("repaired", **fields, devices=standing.lost)
            yield True, f"Restored {', '.join(standing.lost)} to {who}."
        if standing.exposed:
            log.warning("withdrawn", **fields, devices=standing.exposed, reason=standing.outdated())
            yield False, f"Withdrew {', '.join(standing.exposed)} from {who}."
        if remind and standing.outdated():
            yield False, f"{who}: {standing.outdated()}; restart the container"

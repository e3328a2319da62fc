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

    A container gets back what it was granted when it started, and nothing more.
    """
    need_root("change containers' device rules")
    host = real_host()
    outcomes = list(repair_all(host, journal.logger(host)))
    for ok, message in outcomes or [(True, "No grant is lost.")]:
        say(message, None if ok else "red")
    raise SystemExit(not all(ok for ok, _ in outcomes))


def repair_all(host: Host, log: Json) -> Iterator[tuple[bool, str]]:
    for record, lost in grants.survey(host):
        if not lost:
            continue
        fields = {key: record[key] for key in ("container", "pod", "name")}
        try:
            grants.repair(record, host)
        except Refusal as error:
            log.error("repair failed", **fields, reason=str(error))
            yield False, str(error)
        else:
            log.warning("repaired", **fields, devices=lost)
            yield True, f"Restored {', '.join(lost)} to {record['container']}."

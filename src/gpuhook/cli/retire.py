import os
from pathlib import Path

import click

from .. import setup
from ..host import Host
from ..node import cdi, upkeep
from ..setup import links
from ..vendors import VENDORS
from .common import say


@click.command("retire", hidden=True)
def command() -> None:
    """Run by the package before its removal: let engines go on without gpuhook."""
    for warning in links.retire(Host.real().settings.runtime):
        say(f"warning: {warning}")
    upkeep.remove()
    for path in map(cdi.default_path, VENDORS):
        if cdi.is_ours(path):
            os.unlink(path)
    for path in setup.settings_naming("gpuhook", Path("/")):
        say(f"warning: {path} still names gpuhook; edit it and restart its engine")

import os
from pathlib import Path

import click

from ..admin import cdi, engines
from ..admin.engines import links
from ..base.programs import program, which
from ..model.errors import Refusal
from ..oci import owner
from ..vendors import VENDORS
from .common import real_host, say


@click.command("retire", hidden=True)
def command() -> None:
    """Run by the package before its removal: let engines go on without gpuhook."""
    if (hook := Path(links.HOOK)).is_symlink():
        links.point(hook, which("true")[0])
    for shim in links.shims():
        runtime = owner.pinned(str(shim)) or real_host().settings.runtime
        try:
            links.point(shim, owner.find(runtime, {}, program("gpuhook-runc")))
        except Refusal as error:
            say(f"warning: {error}")
    for path in map(cdi.default_path, VENDORS):
        if cdi.is_ours(path):
            os.unlink(path)
    for path in engines.settings_naming("gpuhook", Path("/")):
        say(f"warning: {path} still names gpuhook; edit it and restart its engine")

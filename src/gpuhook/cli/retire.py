import os
from pathlib import Path

import click

from .. import cdi, engines
from ..engines import daemons, setup
from ..errors import Refusal
from ..installation import program, which
from ..request import VARIABLES
from ..shim import find_runtime
from .common import real_host, say


@click.command("retire", hidden=True)
def command() -> None:
    """Run by the package before its removal: let engines go on without gpuhook."""
    shim, hook = (Path(daemons.LINKS, name) for name in ("gpuhook-runc", "gpuhook-hook"))
    if hook.is_symlink():
        setup.point(hook, which("true")[0])
    if shim.is_symlink():
        try:
            setup.point(
                shim, find_runtime(real_host().settings.runtime, {}, program("gpuhook-runc"))
            )
        except Refusal as error:
            say(f"warning: {error}")
    for path in map(cdi.default_path, VARIABLES):
        if cdi.is_ours(path):
            os.unlink(path)
    for path in engines.settings_naming("gpuhook", Path("/")):
        say(f"warning: {path} still names gpuhook; edit it and restart its engine")

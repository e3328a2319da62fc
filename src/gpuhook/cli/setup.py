import difflib
import os
from pathlib import Path

import click

from .. import setup
from ..setup import plan
from ..setup import undo as undoing
from ..setup.documents import Root
from ..setup.facts import Options
from .common import need_root, say

WAY = click.Choice(["hook", "shim"])
FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
COLOURS = {"+": "green", "-": "red"}


@click.command("setup")
@click.argument("engine", type=click.Choice(list(setup.PROGRAMS)))
@click.option("--dry-run", is_flag=True, help="Print the changes as a diff, and make none.")
@click.option("--undo", is_flag=True, help="Take back what setup changed.")
@click.option("--via", type=WAY, help="For containerd.  [default: shim with crun, else hook]")
@click.option("--root", type=FOLDER, default="/", help="Work below this folder, as for an image.")
@click.option("--config", metavar="FILE", help="containerd's or Docker's main file, if unusual.")
@click.option("--nvidia-runtime", is_flag=True, help="Also make a runtime named nvidia.")
@click.option("--keep-default", is_flag=True, help="Serve only containers that ask for that one.")
def command(
    engine: str,
    dry_run: bool,
    undo: bool,
    via: str | None,
    root: Path,
    config: str | None,
    nvidia_runtime: bool,
    keep_default: bool,
) -> None:
    """Register gpuhook with a container engine.

    A runtime of NVIDIA's toolkit is taken over. Every other setting of the engine is kept, and a
    second run changes nothing.

    \b
    Examples:
      gpuhook setup containerd --dry-run
      sudo gpuhook setup crio --nvidia-runtime
      sudo gpuhook setup docker --undo
    """
    if via and engine != "containerd":
        raise click.UsageError("--via is for containerd only")
    if (config or keep_default) and engine not in ("containerd", "docker"):
        raise click.UsageError("--config and --keep-default are for containerd and docker only")
    files = Root(root)
    if config:  # either as the engine will name it, or as it lies below --root
        config = os.path.abspath(config).removeprefix(str(root).rstrip("/"))
    if undo:
        undoing.plan(engine, files)
    else:
        plan.plan(engine, files, Options(via, config, nvidia_runtime or keep_default, keep_default))
    if not files.texts:
        say("Nothing to undo." if undo else f"{engine} calls gpuhook already; nothing to change.")
        return
    shown = {p: text for p, text in files.texts.items() if not p.startswith(undoing.FOLDER)}
    if dry_run:
        for path, text in shown.items():
            before, after = (files.stored(path) or "").splitlines(), (text or "").splitlines()
            for line in difflib.unified_diff(before, after, path, path, lineterm=""):
                say(line.expandtabs(), COLOURS.get(line[:1]))
    else:
        if files.is_live:
            need_root("change an engine's settings")
        plan.write(files)
        for path, text in shown.items():
            say(f"{'Removed' if text is None else 'Wrote'} {path}")
    for remark in dict.fromkeys(files.remarks):
        say(remark, "yellow")
    if not dry_run:
        say(setup.AFTERWARDS[engine])

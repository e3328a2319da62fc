import difflib
from pathlib import Path

import click

from .. import engines
from ..engines import setup
from ..engines.documents import read_text, under
from .common import need_root, say

COLOURS = {"+": "green", "-": "red"}


@click.command("setup")
@click.argument("engine", type=click.Choice(list(engines.PROGRAMS)))
@click.option("--dry-run", is_flag=True, help="Print the changes as a diff, and make none.")
@click.option("--undo", is_flag=True, help="Take back what setup changed.")
@click.option(
    "--via",
    type=click.Choice(["hook", "shim"]),
    help="For containerd.  [default: the shim with crun, else the hook]",
)
@click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    default="/",
    help="Change the files below this folder, as when building an image.",
)
def command(engine: str, dry_run: bool, undo: bool, via: str | None, root: Path) -> None:
    """Register gpuhook with a container engine.

    Every other setting of the engine is kept, and a second run changes nothing.

    \b
    Examples:
      gpuhook setup containerd --dry-run
      sudo gpuhook setup crio
      sudo gpuhook setup docker --undo
    """
    if via and engine != "containerd":
        raise click.UsageError("--via is for containerd only")
    texts = setup.backward(engine, root) if undo else setup.forward(engine, root, via)
    if not texts:
        say("Nothing to undo." if undo else f"{engine} calls gpuhook already; nothing to change.")
        return
    shown = {path: text for path, text in texts.items() if not path.startswith(setup.UNDO_FOLDER)}
    if dry_run:
        for path, text in shown.items():
            before = (read_text(under(root, path)) or "").splitlines()
            for line in difflib.unified_diff(
                before, (text or "").splitlines(), path, path, lineterm=""
            ):
                say(line.expandtabs(), COLOURS.get(line[:1]))
        return
    if root == Path("/"):
        need_root("change an engine's settings")
    setup.write(texts, root)
    for path, text in shown.items():
        say(f"{'Removed' if text is None else 'Wrote'} {path}")
    say(engines.AFTERWARDS[engine])

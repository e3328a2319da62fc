"""Write the man pages and shell completions, from the commands' own help."""

import sys
from pathlib import Path

import click
from click.shell_completion import get_completion_class
from click_man.core import generate_man_page

from gpuhook import __version__, cdi_hook, hook, shim
from gpuhook.cli import main


def write_pages(command, name, parent=None):
    context = click.Context(command, info_name=name, parent=parent)
    page = generate_man_page(context, __version__).replace("\b\n", "")
    (folder / f"{context.command_path.replace(' ', '-')}.1").write_text(page)
    for child in getattr(command, "commands", {}).values():
        if not child.hidden:
            write_pages(child, child.name, context)


folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
top = click.Context(main)
main.commands = {name: main.get_command(top, name) for name in main.list_commands(top)}
write_pages(main, "gpuhook")
write_pages(click.Command(None, help=hook.USAGE.partition("\n\n")[2]), "gpuhook-hook")
write_pages(click.Command(None, help=cdi_hook.USAGE.partition("\n\n")[2]), "gpuhook-cdi-hook")
write_pages(click.Command(None, help=shim.__doc__), "gpuhook-runc")
for shell in ("bash", "zsh", "fish"):
    completion = get_completion_class(shell)(main, {}, "gpuhook", "_GPUHOOK_COMPLETE")
    (folder / shell).write_text(completion.source() + "\n")

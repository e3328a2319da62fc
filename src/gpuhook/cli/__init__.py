"""`gpuhook`: the commands for people. Each is a file here, loaded only when it is called."""

import importlib
import os
import sys

import click

from .. import __version__
from ..base.deadline import Timeout
from ..model.errors import Refusal, explain
lazy from ..base import faults
lazy from ..host import Host, logs
lazy from ..kube import pod

# Each is the file of that name here. One named "list" would hide the builtin in this package.
COMMANDS = """attach audit cdi config ctk demo detach doctor hook-config inspect leave list nri pod
repair report retire setup status verify watch"""


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS.split()

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS.split():
            return None
        name = "list_gpus" if cmd_name == "list" else cmd_name.replace("-", "_")
        module = importlib.import_module(f".{name}", __name__)
        command: click.Command = module.command
        return command

    def invoke(self, ctx: click.Context) -> object:
        os.umask(0o022)  # engines' other users must be able to read what we write
        if os.environ.get("NO_COLOR"):
            ctx.color = False
        try:
            return super().invoke(ctx)
        except click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError:
            raise  # click has its own endings for these
        except (Exception, Timeout) as error:
            if isinstance(error, PermissionError) and os.geteuid():
                error = Refusal(f"cannot use {error.filename}", "run this as root")
            if not isinstance(error, Refusal | Timeout):
                logs.logger(Host.real(), str(ctx.invoked_subcommand), echo=False).error(
                    "failed", **faults.fields(error)
                )
            click.echo(f"gpuhook: {explain(error)}", err=True)
            ctx.exit(1)


@click.group("gpuhook", cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(prog)s %(version)s")
@click.pass_context
def main(context: click.Context) -> None:
    """Give containers exactly the GPUs they were allocated.

    \b
    Examples:
      gpuhook demo                  see it work, on simulated GPUs
      gpuhook setup containerd      register it with an engine
      gpuhook doctor                find out why GPU containers fail
      gpuhook verify                start a container on each real GPU
      gpuhook inspect ./bundle      what would this container get, and why?
    """
    if "GPUHOOK_HOST_FOLDER" in os.environ and context.invoked_subcommand != "pod":
        pod.become(sys.argv[1:])

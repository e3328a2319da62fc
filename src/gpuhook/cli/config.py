import json
import os
from contextlib import suppress

import click
lazy import tomlkit
lazy from pydantic import TypeAdapter

from ..diagnose import reports
from ..host import Host, settings
from ..host.settings import reader
from ..host.settings.keys import Settings
from ..host.settings.rules import DECLARED
from ..model.errors import Refusal, printable
from ..toolkit import config as toolkit
from .common import json_option, print_json, say, table
lazy from ..host.settings import model
lazy from ..host.settings.model import Model
lazy from ..node import cdi
lazy from ..vendors import inventory

SCHEMAS = ("settings", *reports.BY_COMMAND)


@click.group("config", invoke_without_command=True)
@json_option
@click.pass_context
def command(context: click.Context, as_json: bool) -> None:
    """Show, check and import settings.

    \b
    Examples:
      gpuhook config
      gpuhook config check new.toml
      gpuhook config import | sudo tee /etc/gpuhook/conf.d/20-imported.toml
    """
    if context.invoked_subcommand is None:
        context.invoke(show, as_json=as_json)


@command.command()
@json_option
def show(as_json: bool) -> None:
    """Show the settings in force, and where each came from."""
    found = {key: (getattr(Settings, key), "default") for key in DECLARED}
    found |= reader.merge(settings.paths())
    if as_json:
        print_json(reports.Config({key: reports.Setting(*row) for key, row in found.items()}))
    else:
        table([[_toml(key, value), f"# {source}"] for key, (value, source) in found.items()])


def _toml(key: str, value: object) -> str:
    return tomlkit.dumps({key: value}).strip()


@command.command()
@click.argument("files", nargs=-1, type=click.Path())
def check(files: tuple[str, ...]) -> None:
    """Check FILES, or else the installed settings."""
    paths = files or list(filter(os.path.lexists, settings.paths()))
    for path in paths:
        reader.check(path)
        say(f"{path}: valid")
    if not paths:
        say("There are no settings files; the defaults apply.")


@command.command(hidden=True)
def warm() -> None:
    """Run by the package at boot and after an edit: learn what a first start would wait for."""
    inventory.warm_driver(host := Host.real())
    if error := host.settings.error:
        raise Refusal("no GPU is granted while the settings are broken", error)
    with suppress(Refusal):  # the driver is not ready yet
        list(cdi.refresh(host, create=False))  # reserved_gpus may have changed


@command.command()
@click.argument("name", type=click.Choice(SCHEMAS), default=SCHEMAS[0])
def schema(name: str) -> None:
    """Print the JSON schema of the settings, or of a command's --json."""
    click.echo(json.dumps(TypeAdapter(reports.BY_COMMAND.get(name, Model)).json_schema(), indent=2))


@command.command("import")
@click.argument("file", default=toolkit.FILE)
def import_(file: str) -> None:
    """Print NVIDIA Container Toolkit's config.toml as gpuhook settings.

    A comment names each key that is dropped, or that would weaken isolation.
    """
    values, remarks = toolkit.translate(reader.parse(file))
    model.validate(file, values)
    for remark in remarks:
        click.echo(f"# {printable(remark)}")
    for key, value in values.items():
        say(_toml(key, value))

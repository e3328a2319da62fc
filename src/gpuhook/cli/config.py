import json
from pathlib import Path

import click

from .. import settings
from ..errors import printable
from ..settings import nvidia, reader
from .common import json_option, print_json, say, table

SCHEMAS = ("settings", "inspect", "list", "status", "doctor", "verify", "config")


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
    defaults = {k: v for k, v in vars(settings.Settings).items() if k[0] != "_" and k != "error"}
    found = {key: (value, "default") for key, value in defaults.items()}
    found |= reader.merge(settings.paths())
    if as_json:
        rows = {key: {"value": value, "source": source} for key, (value, source) in found.items()}
        print_json("config", {"settings": rows})
    else:
        table(
            [
                [f"{key} = {json.dumps(value)}", f"# {source}"]
                for key, (value, source) in found.items()
            ]
        )


@command.command()
@click.argument("files", nargs=-1, type=click.Path(path_type=Path))
def check(files: tuple[Path, ...]) -> None:
    """Check FILES, or else the installed settings."""
    paths = files or [
        path for path in map(Path, settings.paths()) if path.exists() or path.is_symlink()
    ]
    for path in paths:
        reader.check(str(path))
        say(f"{path}: valid")
    if not paths:
        say("There are no settings files; the defaults apply.")


@command.command()
@click.argument("name", type=click.Choice(SCHEMAS), default=SCHEMAS[0])
def schema(name: str) -> None:
    """Print the JSON schema of the settings, or of a command's --json."""
    from ..settings.model import Model
    from .reports import MODELS

    click.echo(json.dumps(MODELS.get(name, Model).model_json_schema(), indent=2))


@command.command("import")
@click.argument("file", default="/etc/nvidia-container-runtime/config.toml")
def import_(file: str) -> None:
    """Print NVIDIA Container Toolkit's config.toml as gpuhook settings.

    A comment names each key that is dropped, or that would weaken isolation.
    """
    from ..settings import model

    values, remarks = nvidia.translate(reader.parse(file))
    model.validate(file, values)
    for remark in remarks:
        click.echo(f"# {printable(remark)}")
    for key, value in values.items():
        say(f"{key} = {json.dumps(value, ensure_ascii=False)}")

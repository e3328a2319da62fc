import re
from pathlib import Path

import click

from .. import __version__
from ..host import Host
from ..model.errors import Refusal
from ..node import cdi, upkeep
from ..start.prepare import prepare_host
from ..toolkit import ctk
from ..vendors import NVIDIA
from .common import say


@click.command("ctk", hidden=True)
@click.argument("words", nargs=-1)
def command(words: tuple[str, ...]) -> None:
    """What runs under the name nvidia-ctk, other than `hook`."""
    rest = [word for word in words if word not in ("-d", "--debug", "--quiet")]
    if rest and rest[0].partition("=")[0] == "--config":  # the toolkit's file, which we do not read
        del rest[: 1 if "=" in rest[0] else 2]
    if rest[:2] == ["cdi", "generate"]:
        generate.main(rest[2:], "nvidia-ctk cdi generate", standalone_mode=False)
    elif rest in (["-v"], ["--version"]):
        say(f"nvidia-ctk of gpuhook {__version__}")
    else:
        cause = "this nvidia-ctk is gpuhook's, and has only `hook` and `cdi generate`"
        raise Refusal(cause, f"run: {ctk.INSTEAD.get(''.join(rest[:1]), 'gpuhook --help')}")


@click.command()
@click.option("--output", help="Else stdout.")
@click.option("--format", "form", type=click.Choice(["yaml", "json"], False), default="yaml")
@click.option("--vendor", "--cdi-vendor", default="nvidia.com")
@click.option("--class", "--cdi-class", "kind", default="gpu")
@click.option("--device-id", "--device-ids", "--device", "--devices", "ids", multiple=True)
@click.option("--no-all-device", is_flag=True)
def generate(
    output: str | None,
    form: str,
    vendor: str,
    kind: str,
    ids: tuple[str, ...],
    no_all_device: bool,
    **others: tuple[str, ...],
) -> None:
    """Write gpuhook's CDI spec for NVIDIA's GPUs, as `gpuhook cdi generate` does."""
    host = Host.real()
    ctk.check(others, host.settings)
    prepare_host(host, load_modules=True)
    if not (spec := cdi.specs(host, patient=True).get(NVIDIA.name)):
        raise Refusal("found no NVIDIA GPU", "run `gpuhook doctor`")
    spec.kind = f"{vendor}/{kind}"
    ctk.narrow(spec, ids, with_all=not no_all_device)
    if output:
        path = Path(output if Path(output).suffix else f"{output}.{form}")
        cdi.write(spec, path, take_over=True)
        upkeep.cover(path)
    else:
        click.echo(cdi.to_text(spec), nl=False)


generate.params += [
    click.Option([f"--{name}", re.sub(r"\W", "_", name)], multiple=True, hidden=True)
    for name in (*ctk.SETTINGS, *ctk.NEEDLESS.split())
]
for option in generate.params:
    option.envvar = ctk.VARIABLES.get(option.opts[0][2:])

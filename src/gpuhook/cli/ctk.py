import json
from pathlib import Path

import click

from .. import __version__
from ..admin import cdi
from ..admin.prepare import prepare_host
from ..model.errors import Refusal, quoted
from ..vendors import NVIDIA
from ..vendors.nvidia import driver
from .common import real_host, say

INSTEAD = {
    "runtime": "gpuhook setup ENGINE --nvidia-runtime",
    "config": "gpuhook config",
    "cdi": "gpuhook list",
    "system": "gpuhook watch --once",
    "info": "gpuhook doctor",
}
# Flags, each with the setting that takes its place.
SETTINGS = {"driver-root": "driver_root", "dev-root": "device_root"}
NEEDLESS = """config-search-path mode discovery-mode library-search-path nvidia-cdi-hook-path
nvidia-ctk-path ldconfig-path disable-hook disable-hooks enable-hook enable-hooks feature-flag
feature-flags device-name-strategy"""


@click.command("ctk", hidden=True)
@click.argument("words", nargs=-1)
def command(words: tuple[str, ...]) -> None:
    """What runs under the name nvidia-ctk, other than `hook`."""
    rest = [word for word in words if word not in ("-d", "--debug", "--quiet")]
    if rest[:2] == ["cdi", "generate"]:
        generate.main(rest[2:], "nvidia-ctk cdi generate", standalone_mode=False)
    elif rest in (["-v"], ["--version"]):
        say(f"nvidia-ctk of gpuhook {__version__}")
    else:
        cause = "this nvidia-ctk is gpuhook's, and has only `hook` and `cdi generate`"
        raise Refusal(cause, f"run: {INSTEAD.get(''.join(rest[:1]), 'gpuhook --help')}")


@click.command()
@click.option("--output", envvar="NVIDIA_CTK_CDI_OUTPUT_FILE_PATH", help="Else stdout.")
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
    host = real_host()
    _check(others, host.settings)
    prepare_host(host, load_modules=True)
    if not (spec := cdi.specs(host, patient=True).get(NVIDIA.name)):
        raise Refusal("found no NVIDIA GPU", "run `gpuhook doctor`")
    spec["kind"] = f"{vendor}/{kind}"
    wanted = {name for value in ids for name in value.split(",")} - {"all"}
    if unknown := wanted - {device["name"] for device in spec["devices"]}:
        raise Refusal(f"unknown GPU {quoted(min(unknown))}", "see `gpuhook list`")
    spec["devices"] = [
        device
        for device in spec["devices"]
        if (device["name"] in wanted if wanted else not no_all_device or device["name"] != "all")
    ]
    if output:
        cdi.write(spec, Path(output if Path(output).suffix else f"{output}.{form}"), take_over=True)
    else:
        click.echo(json.dumps(spec, indent=2))  # which is YAML too


generate.params += [
    click.Option([f"--{name}"], multiple=True, hidden=True)
    for name in (*SETTINGS, *NEEDLESS.split())
]


def _check(others: dict[str, tuple[str, ...]], settings: object) -> None:
    """The hook finds the driver at each start, so a root that only the spec knew would be lost."""
    for mode in (*others["mode"], *others["discovery_mode"]):
        if mode not in ("auto", "nvml"):
            raise Refusal(f"gpuhook has no mode {quoted(mode)}", "see docs/migration.md")
    for flag, key in SETTINGS.items():
        for root in others[flag.replace("-", "_")]:
            known = [getattr(settings, key)] if getattr(settings, key) else driver.ROOTS
            if root.rstrip("/") not in (path.rstrip("/") for path in known):
                remedy = f"set {key} = {json.dumps(root)} in /etc/gpuhook/config.toml"
                raise Refusal(f"--{flag} would not reach the hook", remedy)

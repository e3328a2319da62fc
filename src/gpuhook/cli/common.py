"""What the commands share: options, output, and the host they look at."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
lazy from typing import Any

import click

from ..host import Host
from ..host.store import Store
from ..model.errors import Refusal, printable
lazy from ..node import attach
lazy from ..sim import SimulatedHost

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
simulate_option = click.option("--simulate", is_flag=True, help="Use a simulated host of 8 GPUs.")


def say(text: str = "", colour: str | None = None) -> None:
    click.secho(printable(text), fg=colour)


def table(rows: list[list[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def print_json(report: Any) -> None:
    # json.dumps escapes every control character and lone surrogate that a bundle may hold.
    click.echo(json.dumps(dataclasses.asdict(report), indent=2))


def need_root(task: str) -> None:
    if os.geteuid():
        raise Refusal(f"only root can {task}", "run this with sudo")


def change_gpus(container: str, gpus: tuple[str, ...], *, detach: bool) -> None:
    need_root("change a container's GPUs")
    now = attach.change(container, gpus, Host.real(), detach=detach)
    say(f"{container} now has {', '.join(now) or 'no GPU'}.")


@contextmanager
def host_to_show(*, simulate: bool, rootless: bool = False) -> Iterator[Host]:
    """A host on which nothing is written, not even a cache."""
    if not simulate:
        yield Host.to_look_at(rootless=rootless)
        return
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        SimulatedHost(root).with_nvidia(list(range(8)))
        for path in Path("/etc/gpuhook").glob("*"):  # the real settings decide who is trusted
            (root / "etc/gpuhook" / path.name).symlink_to(path)
        host = Host(Store(f"{root}/run/gpuhook"), rootless=rootless, prefix=str(root))
        host.settings.driver_root = host.settings.device_root = ""
        yield host

import os

import click

from ..diagnose import demo
from ..sim import namespace
from . import inspect
from .common import say, table


@click.command("demo")
def command() -> None:
    """Start real containers on a simulated host of four GPUs.

    It works in a mount namespace of its own, and leaves nothing behind. Without root it shows
    the plans only.
    """
    if os.geteuid():
        for title, report in demo.plans().items():
            say(f"== {title}")
            inspect.show(report, with_mounts=False)
            say()
        say("As root, the demo starts these containers under runc and shows what each can open.")
        return
    with namespace.private("gpuhook-demo-") as scratch:
        runtime, rows = demo.run(scratch)
    say(f"Simulated driver; real {runtime}, cgroups and loader.")
    say()
    table(rows)

"""The commands for people, on a full node."""

from contextlib import ExitStack
from functools import partial

from figures import interleave, report, timed
from support.programs import BIN

CONTAINERS = 250
LINES = """--help, hook-config, inspect BUNDLE, inspect BUNDLE --json, inspect ID, list,
list --json, status, status --json, repair, doctor, doctor --json, config, cdi generate -o -,
setup containerd --dry-run"""


def commands(stage):
    stage.add_mig_devices()
    with ExitStack() as stack:
        for number in range(CONTAINERS):
            container = stage.container("hook", 0, ids=[f"MIG-{number % 8}-{number // 8 % 7}"])
            stack.enter_context(container.cleanup)
            container.start()
        calls = {}
        for line in map(str.strip, LINES.split(",")):
            words = [
                {"BUNDLE": container.bundle, "ID": container.id}.get(w, w) for w in line.split()
            ]
            calls[line] = partial(timed, [BIN / "gpuhook", *words])
        title = f"Commands, with 56 MIG devices and {CONTAINERS} GPU containers"
        report(title, interleave(calls, 7), None)

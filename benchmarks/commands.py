"""The commands for people, on a nearly empty node and on a full one."""

from contextlib import ExitStack
from functools import partial

from figures import interleave, report, timed
from support.programs import BIN

LINES = """--help, hook-config, inspect BUNDLE, inspect ID, list, status, status --json, repair,
doctor, audit, config, cdi generate -o -, setup containerd --dry-run, watch --once"""


def commands(stage):
    with ExitStack() as stack:
        _time_all(stage, stack, "no MIG device and 1 GPU container", [["0"]])
        stage.add_mig_devices()
        ids = [[f"MIG-{number % 8}-{number // 8 % 7}"] for number in range(499)]
        _time_all(stage, stack, "56 MIG devices and 500 GPU containers", ids)


def _time_all(stage, stack, title, requests):
    for ids in requests:
        container = stage.container("hook", 0, ids=ids)
        stack.enter_context(container.cleanup)
        container.start()
    calls = {}
    for line in map(str.strip, LINES.split(",")):
        words = [{"BUNDLE": container.bundle, "ID": container.id}.get(w, w) for w in line.split()]
        calls[line] = partial(timed, [BIN / "gpuhook", *words])
    change = [[BIN / "gpuhook", verb, container.id, "7"] for verb in ("attach", "detach")]
    calls["attach, then detach"] = lambda: sum(map(timed, change))
    report(f"Commands, with {title}", interleave(calls, 5), None)

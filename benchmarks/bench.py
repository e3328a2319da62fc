"""gpuhook beside NVIDIA's toolkit. Run it through scripts/bench; see docs/performance.md."""

import argparse
from contextlib import ExitStack
from pathlib import Path

import by_cri
import by_runc
from commands import commands
from peer import Peer
from stage import PYTHON, Stage
from support.programs import run

from gpuhook.apply.cgroup.group import MOUNT as CGROUPS
from gpuhook.apply.cgroup.group import is_unified
from gpuhook.base.linux.mounts import MS_BIND, mount, mounted
from gpuhook.sim import namespace

# The last two add MIG devices, and so end the peer's part.
PARTS = [by_runc.starts, by_runc.large_config, by_runc.without_gpus, by_runc.outside_runc]
PARTS += [by_runc.bursts, by_runc.memory, by_cri.through_cri, by_cri.cri_without_gpus]
PARTS += [by_cri.load, by_runc.kubelets_record, commands, by_runc.features]


def main():
    parts = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument("--peer", type=Path, help=Peer.__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--brief", action="store_true", help="only the first table of starts")
    parser.add_argument("--systemd", action="store_true", help="use the systemd cgroup driver")
    options = parser.parse_args()
    with namespace.private("gpuhook-bench-") as scratch, ExitStack() as stack:
        stage = Stage(scratch, options)
        for name in ("systemd", "dbus") if options.systemd else ():
            stage.host.path(f"/run/{name}").mkdir()
            mount(f"/run/{name}", stage.host.path(f"/run/{name}"), flags=MS_BIND)
        stack.enter_context(namespace.active(stage.host))
        stage.prepare()
        print(
            run("runc", "--version").stdout.splitlines()[0], "|", run(PYTHON, "-V").stdout.strip()
        )
        for part in parts:
            if part in (options.parts or parts):
                with ExitStack() as cgroups:
                    # containerd needs controllers, which a hybrid host has only on v1.
                    if not is_unified() and parts[part].__module__ != "by_cri":
                        cgroups.enter_context(mounted("cgroup2", CGROUPS, "cgroup2"))
                    parts[part](stage)


if __name__ == "__main__":
    main()

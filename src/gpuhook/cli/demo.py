import json
import os
import subprocess
import tempfile
from pathlib import Path
from stat import S_IFCHR

import click

from ..admin import containers, explain
from ..base.programs import which
from ..host import Host
from ..host.store import Store
from ..model.errors import Refusal
from ..oci.bundle import to_spec
from ..sim import SimulatedHost, namespace
from ..vendors import NVIDIA_MAJOR
from . import inspect
from .common import say, table

MINORS = [2, 3, 0, 1]  # as on real hosts, index is not minor
SCENES = {
    "marker for GPU 1": (["1"], []),
    "image says NVIDIA_VISIBLE_DEVICES=all": ([], ["NVIDIA_VISIBLE_DEVICES=all"]),
    "markers for 2 and 3, with gdrcopy": (["2", "3"], ["NVIDIA_GDRCOPY=enabled"]),
}
# The image holds a node for every device, as a tenant could make; only the cgroup keeps it out.
PROBE = """
for node in /probe/*; do
    case $( (: <>"$node") 2>&1) in *"not permitted"*) echo denied;; *) echo open;; esac
done
case $(LD_PRELOAD=libcuda.so.1 /bin/sh -c : 2>&1) in "") echo loads;; *) echo absent;; esac
"""


@click.command("demo")
def command() -> None:
    """Start real containers on a simulated host of four GPUs.

    It works in a mount namespace of its own, and leaves nothing behind. Without root it shows
    the plans only.
    """
    if os.geteuid():
        with tempfile.TemporaryDirectory(prefix="gpuhook-demo-") as folder:
            _show_plans(Path(folder).resolve())
    else:
        with namespace.private("gpuhook-demo-") as scratch:
            _run_containers(scratch)


def _show_plans(scratch: Path) -> None:
    SimulatedHost(scratch).with_nvidia(MINORS)
    host = Host(Store(f"{scratch}/run/gpuhook"), prefix=str(scratch))
    for title, (markers, env) in SCENES.items():
        say(f"== {title}")
        spec = to_spec(containers.config(["sh"], env, markers), f"{scratch}/config.json")
        inspect.show(explain.container(spec, host), with_mounts=False)
        say()
    say("As root, the demo starts these containers under runc and shows what each can open.")


def _run_containers(scratch: Path) -> None:
    runtimes = which("runc", os.environ.get("PATH", "")) + which("runc") + which("crun")
    if not runtimes:
        raise Refusal("the demo needs runc", "install it, or run scripts/demo")
    host = SimulatedHost(scratch / "host").with_nvidia(MINORS)
    devices = {f"GPU {index}": (NVIDIA_MAJOR, minor) for index, minor in enumerate(MINORS)}
    devices["gdrdrv"] = (host.majors["gdrdrv"], 0)
    rows = [["unprivileged container", *devices, "libcuda"]]
    with namespace.active(host):
        for number, (title, (markers, env)) in enumerate(SCENES.items()):
            bundle = scratch / f"bundle{number}"
            containers.copy_program("/bin/sh", bundle / "rootfs", "/bin/sh")
            (bundle / "rootfs/probe").mkdir()
            for name, pair in enumerate(devices.values()):
                os.mknod(bundle / f"rootfs/probe/{name}", S_IFCHR | 0o666, os.makedev(*pair))
            config = containers.config(["/bin/sh", "-c", PROBE], env, markers)
            (bundle / "config.json").write_text(json.dumps(config))
            run = [runtimes[0], "run", "--bundle", str(bundle), f"{scratch.name}-{number}"]
            result = subprocess.run(run, input="", capture_output=True, text=True, check=False)
            if result.returncode:
                raise Refusal(f"{runtimes[0]} failed", result.stderr.strip())
            rows.append([title, *result.stdout.split()])
    say(f"Simulated driver; real {os.path.basename(runtimes[0])}, cgroups and loader.")
    say()
    table(rows)

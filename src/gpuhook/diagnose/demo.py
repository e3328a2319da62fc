"""`gpuhook demo`: three containers on a simulated host."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from stat import S_IFCHR

from ..base.programs import which
from ..host import Host
from ..host.store import Store
from ..model.errors import Refusal
from ..oci.bundle import to_spec
from ..sim import SimulatedHost, namespace
from ..vendors import NVIDIA_MAJOR
from . import containers, explain, reports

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


def plans() -> dict[str, reports.Inspect]:
    with tempfile.TemporaryDirectory(prefix="gpuhook-demo-") as folder:
        SimulatedHost(scratch := Path(folder).resolve()).with_nvidia(MINORS)
        host = Host(Store(f"{scratch}/run/gpuhook"), prefix=str(scratch))
        configs = {t: containers.config(["sh"], env, ids) for t, (ids, env) in SCENES.items()}
        path = f"{scratch}/config.json"
        return {t: explain.container(to_spec(config, path), host) for t, config in configs.items()}


def run(scratch: Path) -> tuple[str, list[list[str]]]:
    """The runtime's name, and a table of what each container could open."""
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
            command = [runtimes[0], "run", "--bundle", str(bundle), f"{scratch.name}-{number}"]
            result = subprocess.run(command, input="", capture_output=True, text=True, check=False)
            if result.returncode:
                raise Refusal(f"{runtimes[0]} failed", result.stderr.strip())
            rows.append([title, *result.stdout.split()])
    return os.path.basename(runtimes[0]), rows

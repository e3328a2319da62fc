"""`gpuhook audit` under real engines."""

import json
import os
import stat
from pathlib import Path

from support import cri, nri
from support.hosts import DRIVER, LIBS
from support.images import snapshot
from support.programs import gpuhook

from gpuhook import sim

CUDA = f"{LIBS}/libcuda.so.{sim.VERSION}"
DRIVER_MOUNT = cri.field(7, cri.field(1, CUDA.removeprefix(DRIVER)), cri.field(2, CUDA))


@nri.one
def test_it_lists_who_would_lose_a_gpu_and_changes_nothing(containerd, nvml):
    os.mknod("/dev/nvidia2", stat.S_IFCHR | 0o666, os.makedev(195, 2))
    os.mknod("/dev/nvidia3", stat.S_IFCHR | 0o666, os.makedev(195, 3))
    with containerd() as engine:
        assert "0 of 0 containers" in gpuhook("audit").stdout
        engine.start()
        engine.start(devices=["/dev/nvidia2"], more=DRIVER_MOUNT)
        engine.start(privileged=True, more=DRIVER_MOUNT)
        old = ["NVIDIA_REQUIRE_X=driver>=999"]
        losers = {
            engine.start(more=DRIVER_MOUNT): "not privileged",
            engine.start("0", devices=["/dev/nvidia3"], more=DRIVER_MOUNT): f"{sim.uuid(1)} beyond",
            engine.start(devices=["/dev/nvidia2"], env=old, more=DRIVER_MOUNT): "would refuse it",
        }
        before = [snapshot(Path(top)) for top in ("/dev", "/var/log", "/etc/gpuhook")]
        result = gpuhook("audit", "--json", check=False)
        assert "default/pod-" in gpuhook("audit", check=False).stdout
        assert before == [snapshot(Path(top)) for top in ("/dev", "/var/log", "/etc/gpuhook")]
    report = json.loads(result.stdout)
    assert (result.returncode, report["served_by_others"]) == (1, 5)
    reasons = {loss["container"].encode(): loss["reason"] for loss in report["losses"]}
    assert reasons.keys() == losers.keys() and all(losers[c] in reasons[c] for c in losers)
    assert not os.path.exists("/run/gpuhook")

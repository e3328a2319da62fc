"""`gpuhook status`, `repair` and `watch`."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.container import revoke
from support.images import put
from support.programs import BIN, gpuhook, log, run, wait_for

from gpuhook import sim

both_cgroups = pytest.mark.parametrize("runtime", ["runc-v1", "runc-v2"], indirect=True)


@both_cgroups
def test_status_sees_a_loss_and_repair_mends_it(make):
    first = make("0")
    first.config["annotations"] = {
        "io.kubernetes.pod.name": "train",
        "io.kubernetes.container.name": "app",
    }
    first.restricted().start()
    second, ended = make("0", "1").start(), make("2").start()
    ended.delete()
    second.call("pause", second.id)
    report = json.loads(gpuhook("status", "--json").stdout)
    assert [(c["pod"], c["name"]) for c in report["containers"]] == [("train", "app"), (None, None)]
    assert report["shared"] == {sim.uuid(0): [first.id, second.id]}
    second.call("resume", second.id)

    mounts = first.sh("cat /proc/self/mountinfo")
    revoke(first)
    assert first.minors() == []
    result = gpuhook("status", check=False)
    assert result.returncode == 1 and result.stdout.count("LOST") == 1
    assert "train has lost /dev/nvidia2" in gpuhook("doctor", check=False).stdout
    assert "Restored" in gpuhook("repair").stdout and log()[-1]["event"] == "repaired"
    assert first.minors() == [2] and second.minors() == [2, 3]
    assert "LOST" not in gpuhook("status").stdout
    assert first.sh("cat /proc/self/mountinfo") == mounts


@both_cgroups
def test_repair_gives_nothing_to_a_reused_pid(make):
    old, new = make("0").start(), make().start()
    record = Path(f"/run/gpuhook/container-{old.state()['pid']}")
    forged = json.loads(record.read_text()) | {"pid": new.state()["pid"]}
    forged["cgroup"]["path"] = forged["cgroup"]["path"].replace(old.id, new.id)
    put(record.parent, f"container-{forged['pid']}", json.dumps(forged))
    assert "No grant is lost" in gpuhook("repair").stdout
    assert new.minors() == []


def test_repair_does_not_grant_a_number_that_changed_hands(make, host):
    container = make("0").start()
    revoke(container)
    host.majors["nvidia-uvm"] = 400
    host.publish_majors()
    assert "nvidia-uvm was reloaded" in gpuhook("repair", check=False).stdout
    assert container.minors() == []


def test_watch_repairs_and_keeps_caches_specs_and_metrics_current(make, host, nvml):
    container = make("0").start()
    gpuhook("cdi", "generate")
    spec, metrics = Path("/run/cdi/gpuhook-nvidia.json"), Path("/run/gpuhook.prom")
    with subprocess.Popen(
        [BIN / "gpuhook", "watch", "--interval=0.2", f"--metrics={metrics}"],
        stdout=subprocess.DEVNULL,
    ) as watcher:
        try:
            revoke(container)
            nvml.add_mig(1, 0, 3, "MIG-abc")
            wait_for(lambda: "MIG-abc" in spec.read_text(), 20)
            wait_for(
                lambda: metrics.exists() and "gpuhook_repairs_total 1.0\n" in metrics.read_text(),
                20,
            )
        finally:
            watcher.terminate()
    assert container.minors() == [2] and "gpuhook_lost_grants 0.0\n" in metrics.read_text()
    calls = nvml.calls()
    make("MIG-abc", env=["NVIDIA_REQUIRE_CUDA=cuda>=12"]).start()
    assert nvml.calls() == calls


# In a network namespace of its own, root may have the kernel send an event that no one else hears.
ANNOUNCE = """import socket, struct, sys
for subsystem in sys.argv[1:]:
    body = b"add@/x\\0ACTION=add\\0SUBSYSTEM=%b\\0" % subsystem.encode()
    header = struct.pack("IHHII", 16 + len(body), 16, 1, 1, 0)
    socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, 15).sendto(header + body, (0, 0))
"""


@pytest.mark.parametrize("burst", [["net", "module"], ["net"] * 9000])
def test_watch_wakes_for_a_drivers_event_and_after_lost_ones(make, host, burst):
    container, metrics = make("0").start(), Path("/run/gpuhook.prom")
    command = [
        "unshare",
        "--net",
        BIN / "gpuhook",
        "watch",
        "--interval=3600",
        f"--metrics={metrics}",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as watcher:
        try:
            for _ in range(2):  # the socket is still of use after the first
                wait_for(metrics.exists, 20)
                metrics.unlink(), revoke(container), watcher.send_signal(signal.SIGSTOP)
                run("nsenter", "--net", "-t", watcher.pid, sys.executable, "-c", ANNOUNCE, *burst)
                watcher.send_signal(signal.SIGCONT)
                wait_for(lambda: container.minors() == [2], 20)
        finally:
            watcher.kill()

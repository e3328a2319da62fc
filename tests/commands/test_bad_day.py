"""An operator's questions: why has this pod no GPU, who has that one, and is the node well?"""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.hosts import DRIVER
from support.images import put
from support.programs import SHIM, gpuhook

from gpuhook import sim
from gpuhook.host.kubelet import RECORD

ROOT = Path("/")
ALL = ["NVIDIA_VISIBLE_DEVICES=all"]


def named(container, pod, name="app", namespace="team"):
    keys = ("pod.namespace", "pod.name", "container.name")
    values = (namespace, pod, name)
    container.config["annotations"] = {
        f"io.kubernetes.{k}": v for k, v in zip(keys, values, strict=True)
    }
    return container


def inspect(word, *options):
    result = gpuhook("inspect", word, *options, check=False)
    return result.stdout + result.stderr


def findings(check):
    found = json.loads(gpuhook("doctor", "--json", check=False).stdout)["findings"]
    return [f"{f['verdict']} {f['message']}: {f['remedy']}" for f in found if f["check"] == check]


def test_inspect_takes_a_pod_or_an_id(make):
    container = named(make("1"), "trainer")
    container.id = "ab12" * 16
    container.start()
    short = gpuhook("status").stdout.splitlines()[1].split()[0]
    for word in (short, container.id, "trainer", "team/trainer", "team/trainer/app"):
        report = json.loads(inspect(word, "--json"))
        assert report["gpus"] == [sim.uuid(1)] and report["devices"][0]["path"] == "/dev/nvidia3"
        assert report["requests"][0]["ids"] == ["1"] and report["pod"] == "team/trainer"
    named(make(env=["NVIDIA_VISIBLE_DEVICES=0"]), "trainer", "side").start()
    assert "started with 1 GPU" in inspect("trainer") and "not privileged" in inspect("trainer")
    assert "team/trainer/side" in inspect("trainer", "--json")
    named(make("2"), "trainer", namespace="other").start()
    assert "name one of other/trainer, team/trainer" in inspect("trainer")
    assert "no container that gpuhook has logged" in inspect("train")


@pytest.mark.parametrize("way", [{}, {"stage": None, "runtime": [SHIM]}])
def test_inspect_explains_a_refusal_whose_bundle_is_gone(make, way):
    container = named(make("9", **way), "lost")
    container.id = "cd34" * 16
    with container.cleanup:
        container.refusal()
    shutil.move("/var/log/gpuhook.log", "/var/log/gpuhook.log.1")
    for word in ("lost", "cd34cd34cd34", f"/run/containerd/k8s.io/{container.id}/config.json"):
        result = gpuhook("inspect", word, check=False)
        assert result.returncode == 1 and "unknown GPU '9'" in result.stderr
        assert "nvidia 9 (source: marker)" in result.stdout and "was refused" in result.stdout


def test_status_tells_daemons_time_slices_and_a_double_allocation_apart(make, engine_files):
    for name in ("plugin", "exporter"):
        named(make(env=ALL).privileged(), name).start()
    named(make("0"), "a").start()
    assert "shared" not in gpuhook("status").stdout.lower()
    assert gpuhook("status").stdout.count("sees 4, allocated none") == 2
    for gpu, pod, name in ("0bx", "1cx", "1dx", "2ex", "2ey", "3fx", "3gx", "3hx"):
        named(make(gpu), pod, name).start()
    offered = [sim.uuid(0), *(f"{gpu}::{n}" for gpu in (sim.uuid(1), "3") for n in range(2))]
    put(ROOT, RECORD, json.dumps({"Data": {"RegisteredDevices": {"nvidia.com/gpu": offered}}}))
    report = json.loads(gpuhook("status", "--json").stdout)
    kinds = [report["sharing"][sim.uuid(index)] for index in range(4)]
    assert kinds == ["double", "time-sliced", "one pod", "double"]
    assert gpuhook("status").stdout.splitlines()[-1].startswith("DOUBLE ALLOCATION")


def test_only_an_engine_that_runs_can_fail_doctor(containerd):
    put(ROOT, "/etc/containers/containers.conf", "not TOML")
    assert [line[:11] for line in findings("engines")] == ["warn (idle)"] * 2
    assert gpuhook("doctor", check=False).returncode == 0
    with containerd():
        assert any(line.startswith("fail containerd does not call") for line in findings("engines"))


def test_denials_are_grouped_by_cause(make):
    for name in ("7", "8", "GPU-odd"):
        named(make(name), f"pod-{name}").refusal()
    make("0", env=["NVIDIA_DRIVER_CAPABILITIES=sound"]).refusal()
    first, second = findings("denials")
    assert "3 times" in first and sim.uuid(0) not in first and "'sound'" in second


def test_no_advice_that_has_been_taken(make, host):
    named(make(env=["NVIDIA_VISIBLE_DEVICES=0"]), "a").start()
    named(make(env=ALL).with_capabilities("SYS_ADMIN"), "b").start()
    assert "ask for nvidia.com/gpu" in str(findings("denials")) and len(findings("denials")) == 2
    host.write("/etc/gpuhook/config.toml", 'trust_env = "sys-admin"')
    assert "SYS_ADMIN" not in str(findings("denials"))
    host.write("/etc/gpuhook/config.toml", "odd = 1")
    make("0").refusal()
    host.write("/etc/gpuhook/config.toml", 'trust_env = "always"')
    assert findings("denials") == ["ok none in the last hour: "]


def test_our_spec_with_stale_numbers(host):
    gpuhook("cdi", "generate")
    assert findings("cdi") == []
    host.majors["nvidia-uvm"] = 400
    host.publish_majors()
    assert "nvidia-uvm has another number now: run: gpuhook cdi generate" in findings("cdi")[0]


@pytest.mark.parametrize(
    ("edits", "fault"),
    [
        (
            {"hooks": [{"hookName": "prestart", "path": "/usr/bin/nvidia-ctk-gone"}]},
            "which is missing",
        ),
        ({"hooks": [{"hookName": "createContainer", "path": "/bin/true"}]}, "no env"),
        ({"deviceNodes": [{"path": "/dev/nvidia0", "major": 195}]}, "nvidia0 has another number"),
        ({"deviceNodes": [{"path": "/dev/nvidia3"}]}, "nvidia3 has another number"),
        (
            {"mounts": [{"hostPath": f"{DRIVER}/libcuda.so.1.2", "containerPath": "/a"}]},
            "libcuda.so.1.2 is gone",
        ),
        ({"deviceNodes": [{"path": "/dev/nvidia2", "major": 195, "minor": 2}]}, ""),
        ({"deviceNodes": 3, "hooks": {}, "mounts": None}, ""),
    ],
)
def test_another_tools_spec(host, edits, fault):
    os.mknod("/dev/nvidia3", 0o20666, os.makedev(195, 3))
    device = {"name": sim.uuid(0), "containerEdits": edits}
    put(ROOT, "/run/cdi/a.yaml", json.dumps({"kind": "nvidia.com/gpu", "devices": [device]}))
    assert [line.startswith("fail") and fault in line for line in findings("cdi")] == [True] * bool(
        fault
    )

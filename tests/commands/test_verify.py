"""`gpuhook verify` on the simulated host. The guest runs it on NVIDIA's module."""

import json
import os
from pathlib import Path

import pytest
from support.hosts import LIBS, install_cuda
from support.images import put
from support.programs import gpuhook, run, wait_for

from gpuhook import sim
from gpuhook.apply.cgroup.group import MOUNT as CGROUPS
from gpuhook.apply.cgroup.group import is_unified


def verify(*options, **more):
    result = gpuhook("verify", "--json", *options, check=False, **more)
    report = json.loads(result.stdout)
    assert result.returncode == (not report["ok"])
    verdicts = {}
    for check in report["checks"]:
        verdicts.setdefault(check["check"], set()).add(check["verdict"])
    return report, verdicts


@pytest.mark.parametrize("runtime", ["runc-v2", "crun"], indirect=True)
def test_each_gpu_is_checked_and_nothing_is_left(host, runtime, tmp_path):
    install_cuda("!access(path, R_OK)")
    mounts = Path("/proc/self/mountinfo").read_text()
    report, verdicts = verify("--runtime", runtime[0], env=os.environ | {"TMPDIR": str(tmp_path)})
    assert verdicts == {
        "every GPU is denied": {"pass"},
        "opens": {"unproven"},  # no driver stands behind a simulated node
        "the others are denied": {"pass"},
        "NVML sees exactly it": {"pass"},
        "CUDA sees exactly it": {"pass"},
        "outlasts an update": {"pass"},
    }
    assert {c["gpu"] for c in report["checks"]} == {"no request", *map(sim.uuid, range(4))}
    assert report["ok"] and not report["complete"] and sim.VERSION in report["node"]["driver"]
    assert not os.listdir(tmp_path) and Path("/proc/self/mountinfo").read_text() == mounts
    top = Path(CGROUPS, "" if is_unified() else "devices")
    seen = list(top.glob("gpuhook-verify-*"))  # another worker's go soon, and a leak never does
    wait_for(lambda: not any(path.exists() for path in seen), 30)
    assert not list(Path("/run/gpuhook").glob("container-*"))


def test_a_library_that_sees_too_much_or_too_little_fails(host, runtime):
    for sees in ("1", '!access("/run/nvidia", F_OK)'):  # all GPUs; all, but only on the host
        install_cuda(sees)
        report, verdicts = verify()
        assert not report["ok"] and verdicts["CUDA sees exactly it"] == {"fail"}
    install_cuda("0")
    assert "cuInit returns 100, on the host too" in gpuhook("verify").stdout


@pytest.mark.parametrize("runtime", ["runc-v1"], indirect=True)
@pytest.mark.parametrize(
    ("script", "check"),
    [
        (
            """*run) sed -i 's/"allow": false/"allow": true/' "$4/config.json";;""",
            "every GPU is denied",
        ),
        (
            """*update) echo 'c 195:2 rwm' >/sys/fs/cgroup/devices/$5/devices.deny;;""",
            "outlasts an update",
        ),
    ],
)
def test_a_runtime_that_leaks_or_revokes_fails(host, runtime, script, check):
    wrapper = put(Path("/run"), "wrapper", f'#!/bin/sh\ncase $2 in {script} esac\nexec runc "$@"')
    wrapper.chmod(0o755)
    assert "fail" in verify("--runtime", wrapper)[1][check]


def test_mig_devices_are_checked_in_their_parents_place(host, runtime):
    install_cuda("!access(path, R_OK)")
    host.add_mig_device(1, 1)
    host.add_mig_device(1, 2)
    report, verdicts = verify()
    assert verdicts["the others are denied"] == verdicts["CUDA sees exactly it"] == {"pass"}
    names = {check["gpu"] for check in report["checks"]}
    assert f"MIG-{sim.uuid(1)}/2/0" in names and sim.uuid(1) not in names


def test_a_kernel_runs_on_each_gpu_and_its_result_is_checked(host, runtime):
    def kernels():
        checks = [c for c in verify("--compute")[0]["checks"] if c["check"] == "runs a kernel"]
        return [(check["verdict"], check["detail"]) for check in checks]

    install_cuda("!access(path, R_OK)")
    assert kernels() == [("pass", "")] * 4
    install_cuda("!access(path, R_OK)", result="index")
    assert kernels() == [("fail", "its result is wrong")] * 4
    install_cuda("1", result='access("/run/nvidia", F_OK) ? *(int *)0 : index * index')
    assert "fail" in verify("--compute")[1]["runs"]  # it crashes, but only in a container
    run("sh", "-c", f"rm {LIBS}/libnvidia-ptxjitcompiler*")
    assert kernels() == [("unproven", "cuModuleLoadData returns 221, on the host too")] * 4


def test_a_refusal_is_reported_with_its_cause(host, runtime):
    run("rm", "-r", LIBS)
    report, _ = verify()
    assert not report["ok"] and "found no libcuda" in report["checks"][-1]["detail"]


def test_a_node_without_gpus_is_told_so(bare_host):
    result = gpuhook("verify", check=False)
    assert result.returncode == 1 and "found no GPU" in result.stderr

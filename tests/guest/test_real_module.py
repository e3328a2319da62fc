"""NVIDIA's own kernel module, bound to decoy GPUs, with its libraries as apt installs them.

A decoy cannot be initialised, so the oracle is that a served container answers as the host does.
The tests run in order, from a fresh boot.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.programs import gpuhook, run

from gpuhook import sim
from gpuhook.vendors.nvidia.procfs import fields

PROC = Path("/proc/driver/nvidia")
LIB = "/usr/lib/x86_64-linux-gnu"
ASK = "/usr/bin/nvidia-smi; echo $?; probe cuinit"
REVOKED = "Failed to initialize NVML: Unknown Error\n255\n100"


@pytest.fixture(scope="session")
def host():
    """In place of the simulated one."""
    Path("/proc/sys/kernel/modprobe").write_text("/sbin/modprobe")
    run("modprobe", "decoy")


@pytest.fixture
def real(make):
    def real(*markers, env=()):
        sysfs = {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]}
        return make(*markers, env=env).with_mount(sysfs)

    return real


@pytest.fixture
def on_the_host(image):
    shutil.copy(image / "usr/bin/probe", "/usr/local/bin")
    return run("sh", "-c", ASK).stdout.strip()


def nodes():
    found = (path for path in Path("/dev").rglob("nvidia*") if path.is_char_device())
    return {str(p): (p.stat().st_rdev, p.stat().st_mode, p.stat().st_gid) for p in found}


def test_the_first_start_loads_the_modules_and_makes_nvidias_own_nodes(real):
    assert not PROC.exists() and not nodes()
    assert "will load it" in gpuhook("doctor", check=False).stdout
    assert real("1").start().minors() == [1]
    assert {"nvidia", "nvidia_uvm", "nvidia_modeset"} <= set(os.listdir("/sys/module"))
    ours = nodes()
    run("sh", "-c", "rm -r /dev/nvidia*; nvidia-smi", check=False)  # it makes most of them too
    theirs = nodes()
    assert len(theirs) == 8 and theirs.items() <= ours.items() and "/dev/nvidia-modeset" in ours


def test_the_simulated_procfs_is_like_the_real_one(tmp_path):
    simulated = sim.SimulatedHost(tmp_path).with_nvidia([0])
    real_gpu = min(PROC.glob("gpus/*")).name
    files = [path for path in simulated.path("/proc/driver").rglob("*") if path.is_file()]
    assert len(files) == 8
    for path in files:
        name = f"/{path.relative_to(tmp_path)}".replace(sim.address(0), real_gpu)
        ours, theirs = path.read_text(), Path(name).read_text()
        if path.name == "information":
            assert [line.rpartition("\t")[0] for line in ours.splitlines()] == [
                line.rpartition("\t")[0] for line in theirs.splitlines()
            ]
        elif path.name == "version":
            assert ours.partition("  ")[0] == theirs.partition("  ")[0]
        else:
            assert set(ours.splitlines()) <= set(theirs.splitlines()), name
    top = simulated.path(f"{PROC}/capabilities")
    real_names = {str(path.relative_to(PROC / "capabilities")) for path in PROC.glob("cap*/**/*")}
    assert {str(path.relative_to(top)) for path in top.rglob("*")} == {
        name for name in real_names if not name.startswith(("gpu1", "gpu2"))
    }
    devices = Path("/proc/devices").read_text()
    assert sim.FIXED_MAJORS in devices
    assert {n for n in sim.DYNAMIC_DRIVERS if f" {n}\n" not in devices} == {
        "gdrdrv",
        "kfd",
        "nvidia-fs",
    }


@pytest.mark.parametrize("runtime", ["runc/systemd", "crun/systemd"], indirect=True)
def test_a_container_answers_as_the_host_does_after_an_update_and_a_reload(real, on_the_host):
    assert on_the_host == "No devices were found\n6\n999"
    container = real("1").restricted().start()
    assert container.sh(ASK) == on_the_host
    container.update({"cpu": {"quota": 900000, "period": 100000}})
    run("systemctl", "daemon-reload")
    run("systemd-run", "--quiet", "--scope", "--slice=system.slice", "true")
    assert container.sh(ASK) == on_the_host
    assert container.sh(f"ls {PROC}/gpus") == sorted(os.listdir(PROC / "gpus"))[1]


@pytest.mark.parametrize("runtime", ["crun/cgroupfs"], indirect=True)
def test_a_revoked_grant_gives_the_well_known_error_until_repair(real, on_the_host):
    container = real("1").start()
    container.update({"devices": [{"allow": False, "access": "rwm"}]})
    assert container.sh(ASK) == REVOKED
    gpuhook("repair")
    assert container.sh(ASK) == on_the_host


def test_capabilities_that_the_engine_granted_stay_visible(real):
    container = real("0")
    path = PROC / "capabilities/fabric-imex-mgmt"
    minor = int(fields(path.read_text())["DeviceFileMinor"])
    major = os.major(os.stat("/dev/nvidia-caps/nvidia-cap1").st_rdev)
    container.with_device(node := f"/dev/nvidia-caps/nvidia-cap{minor}", major, minor).start()
    assert container.sh(f"find {PROC}/capabilities -type f") == str(path)
    assert container.sh(f"probe open {node}") == "0"


def test_gdr_open_in_a_restricted_container(real, image):
    if not os.path.exists("/payload/bin/gdrdrv.ko"):
        pytest.skip("GPUHOOK_GDRCOPY names no ready-built gdrdrv")
    run("insmod", "/payload/bin/gdrdrv.ko")
    shutil.copy("/payload/bin/libgdrapi.so.2", f"{image}{LIB}")
    assert real("1", env=["NVIDIA_GDRCOPY=enabled"]).restricted().start().sh("probe gdr") == "opens"
    assert real("1").restricted().start().sh("probe gdr").endswith("fails")


def test_verify_passes_as_far_as_a_decoy_can():
    report = json.loads(gpuhook("verify", "--json", timeout=600).stdout)
    unproven = {check["check"] for check in report["checks"] if check["verdict"] != "pass"}
    assert unproven == {"opens", "NVML sees exactly it", "CUDA sees exactly it"}
    assert len(report["checks"]) == 1 + 3 * 5 and report["ok"] and not report["complete"]
    assert "verify" not in run("systemctl", "list-units", "--all").stdout

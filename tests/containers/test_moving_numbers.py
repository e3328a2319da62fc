"""A grant names a device. When a reload moves the numbers, nothing follows the number."""

import json
import os
from pathlib import Path

import pytest
from support.container import apply_cdi
from support.hosts import swap_minors
from support.programs import gpuhook, log

from gpuhook import sim
from gpuhook.apply.cgroup.group import MOUNT as CGROUPS
from gpuhook.sim import cap_minor

both_cgroups = pytest.mark.parametrize("runtime", ["runc-v1", "runc-v2"], indirect=True)


def move_uvm(host):
    """Another module takes its number."""
    old = host.majors["other-module"] = host.majors["nvidia-uvm"]
    host.majors["nvidia-uvm"] = 400
    host.publish_majors()
    return old


def status():
    result = gpuhook("status", "--json", check=False)
    (container,) = json.loads(result.stdout)["containers"]
    assert result.returncode == bool(container["lost"])
    return container


@pytest.mark.parametrize("change", [swap_minors, move_uvm])
def test_an_outdated_cdi_spec_is_refused(make, host, change):
    def by_cdi():
        container = make(stage=None)
        apply_cdi(
            container.config,
            json.loads(Path("/run/cdi/gpuhook-nvidia.json").read_text()),
            sim.uuid(0),
        )
        return container

    gpuhook("cdi", "generate")
    assert by_cdi().start().minors() == [2]
    change(host)
    assert "gpuhook cdi generate" in by_cdi().refusal()
    gpuhook("cdi", "generate")
    assert by_cdi().start().minors() == [3 if change is swap_minors else 2]


def test_a_further_gpu_from_the_engine_is_no_sign_of_that(make):
    container = make(sim.uuid(0)).with_device("/dev/nvidia2", 195, 2)
    assert container.with_device("/dev/nvidia0", 195, 0).start().minors() == [0, 2]


@both_cgroups
def test_repair_withdraws_a_minor_that_is_now_another_gpu(make, host):
    container = make(sim.uuid(0)).start()
    swap_minors(host)
    assert status()["lost"] == ["/dev/nvidia2"] and "another GPU" in status()["outdated"]
    for _ in range(2):
        assert "restart the container" in gpuhook("repair", check=False).stdout
        assert container.minors() == []
    assert [entry["event"] for entry in log()] == ["granted", "withdrawn", "outdated"]
    swap_minors(host)
    gpuhook("repair")
    assert container.minors() == [2]


@both_cgroups
def test_watch_withdraws_a_major_that_another_module_has_taken(make, host):
    container = make("0").start()
    old = move_uvm(host)
    assert "nvidia-uvm was reloaded" in status()["outdated"]
    gpuhook("watch", "--once")
    assert container.opens((old, 0), (400, 0), (195, 2), "/dev/null") == [False, False, True, True]


def test_a_privileged_container_keeps_every_device(make, host):
    container = make("0").privileged().start()
    swap_minors(host)
    gpuhook("repair", check=False)
    assert container.minors(4) == [0, 1, 2, 3]


def test_a_slice_that_was_made_again_is_not_the_old_tenants(make, host, nvml):
    nvml.add_mig(1, 0, 5, "MIG-aaaa")
    container = make("MIG-aaaa").start()
    assert status()["lost"] == []
    host.remove("/proc/driver/nvidia/capabilities/gpu3/mig/gi5")
    nvml.add_mig(1, 0, 5, "MIG-cccc")
    nvml.set("mode", "fail")
    assert status()["lost"] == []  # unknown, so nothing is taken
    nvml.set("mode", "")
    os.unlink("/run/gpuhook/nvml-mig.json")
    gpuhook("repair", check=False)
    assert container.opens((host.majors["nvidia-caps"], cap_minor(3, 5))) == [False]


def test_with_the_driver_gone_nothing_holds_and_nothing_is_taken(make, host):
    container = make("0").start()
    host.path("/proc/driver/nvidia").rename(away := host.path("/proc/driver/away"))
    assert (
        "not loaded" in status()["outdated"]
        and "holds" not in gpuhook("status", check=False).stdout
    )
    gpuhook("repair", check=False)
    away.rename(host.path("/proc/driver/nvidia"))
    assert status()["lost"] == [] and container.minors() == [2]


@pytest.mark.parametrize("runtime", ["runc"], indirect=True)
def test_repair_reaches_the_containers_own_cgroups_whatever_else_changed(make, host):
    container = make("0").start()
    top = Path(CGROUPS, "devices", container.id)
    (top / "child").mkdir()
    (top / "child/cgroup.procs").write_text(str(container.state()["pid"]))
    (top / "devices.deny").write_text("c 195:2 rwm")
    (top / "devices.allow").write_text("c 195:2 rwm")
    devices = host.path("/proc/devices")
    devices.write_text(devices.read_text().replace("195 nvidia-modeset\n", ""))
    assert status()["lost"] == ["/dev/nvidia2"] and container.minors() == []
    assert "Restored" in gpuhook("repair").stdout and container.minors() == [2]


@pytest.mark.parametrize("caps", [[(9, None), (9, 0)], [(5, None)], [(5, None), (5, 0), (9, 0)]])
def test_the_engines_nodes_of_a_slice_that_is_gone_are_no_whole_gpu(make, host, caps):
    host.add_mig_device(1, 5)
    container = make(env=["NVIDIA_DRIVER_CAPABILITIES=all"]).with_device("/dev/nvidia3", 195, 3)
    for minor in (cap_minor(3, gi, ci) for gi, ci in caps):
        container.with_device(
            f"/dev/nvidia-caps/nvidia-cap{minor}", host.majors["nvidia-caps"], minor, "r"
        )
    assert "not part of a whole MIG device" in container.refusal()

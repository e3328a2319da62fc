"""A freshly booted host: modules, the host's own nodes, and GPUs that are slow to wake."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.hosts import DRIVER
from support.images import put
from support.programs import gpuhook, log, notes, run, wait_for

from gpuhook import sim
from gpuhook.base.linux.mounts import mounted
from gpuhook.sim import cap_minor


def nodes():
    found = (path for path in Path("/dev").rglob("nvidia*") if path.is_char_device())
    return {path.name: path.stat() for path in found}


@pytest.fixture
def modprobe(host):
    """Takes the driver away. A stand-in for modprobe brings back each module that `has` a file."""
    state = Path("/run/modules")
    state.mkdir()
    shutil.move("/proc/driver/nvidia", state / "procfs")
    host.remove("/sys/module/nvidia_modeset")
    put(state, "devices", host.path("/proc/devices").read_text())
    del host.majors["nvidia-uvm"]
    host.publish_majors()
    for name, text in {"vendor": "0x10de\n", "class": "0x030200\n"}.items():
        host.write(f"/sys/bus/pci/devices/{sim.address(0)}/{name}", text)
    put(state, "nvidia", "cp -a procfs /proc/driver/nvidia")
    put(state, "nvidia-uvm", "cat devices >/proc/devices")
    put(state, "nvidia-modeset", "mkdir /sys/module/nvidia_modeset")
    script = f'#!/bin/sh\ncd {state}; test -e "$3" || {{ echo "no $3" >&2; exit 1; }}; sh "$3"'
    with mounted("tmpfs", "/usr/local/sbin", "tmpfs"):
        put(Path("/usr/local/sbin"), "modprobe", script).chmod(0o755)
        yield state


@pytest.mark.parametrize("by_env", [False, True])
def test_the_first_start_loads_the_modules_and_makes_the_hosts_nodes(make, host, modprobe, by_env):
    plugin = make(env=["NVIDIA_VISIBLE_DEVICES=all"]).privileged()
    assert (plugin if by_env else make("0")).start().opens("/dev/nvidia-uvm") == [True]
    modes = {name: info.st_mode & 0o777 for name, info in nodes().items()}
    usual = ("0", "1", "2", "3", "ctl", "-uvm", "-uvm-tools", "-modeset")
    caps = {"nvidia-cap1": 0o400, "nvidia-cap2": 0o444, "nvidia-cap4323": 0o400}
    assert modes == {f"nvidia{name}": 0o666 for name in usual} | caps


def test_a_driver_that_does_not_load_stops_only_real_requests(make, modprobe):
    (modprobe / "nvidia").unlink()
    assert "driver is not loaded" in (reason := make("0").refusal()) and "(no nvidia)" in reason
    container = make(env=["NVIDIA_VISIBLE_DEVICES=all"]).privileged().start()
    assert not container.exists("/dev/nvidiactl") and log()[-1]["event"] == "ignored"


def test_a_missing_modeset_refuses_nothing(make, modprobe):
    (modprobe / "nvidia-modeset").unlink()
    assert make("0", env=["NVIDIA_DRIVER_CAPABILITIES=all"]).start().minors() == [2]
    assert "nvidia-modeset" not in nodes()
    everything = make("0", env=["NVIDIA_DRIVER_CAPABILITIES=all"]).start()
    assert not everything.exists("/dev/nvidia-modeset")  # a plugin would offer it
    assert "modeset" not in gpuhook("cdi", "generate", "-o", "-").stdout


def test_inspect_loads_nothing_and_says_that_a_start_would(make, modprobe):
    report = json.loads(gpuhook("inspect", make("0").write_config().bundle, "--json").stdout)
    assert (report["modules"], report["refusal"]) == (["nvidia"], None)
    assert not os.path.exists("/proc/driver/nvidia")


def test_without_load_modules_the_host_is_left_alone(make, host):
    host.write("/etc/gpuhook/config.toml", "load_modules = false")
    assert make("0").start().minors() == [2] and not nodes()
    assert "device specs" in gpuhook("doctor", check=False).stdout


def test_nodes_follow_the_modules_parameters_and_numbers(make, host):
    params = host.path("/proc/driver/nvidia/params")
    params.write_text(sim.PARAMS.replace("ModifyDeviceFiles: 1", "ModifyDeviceFiles: 0"))
    make("0").start()
    assert not nodes()
    params.write_text(sim.PARAMS.replace("438", "432").replace("GID: 0", "GID: 44"))
    run("mknod", "/dev/nvidia-uvm", "c", 399, 0)
    host.add_mig_device(2, 5)
    make("0").start()
    made = nodes()
    assert (made["nvidia3"].st_mode & 0o777, made["nvidia3"].st_gid) == (0o660, 44)
    assert os.major(made["nvidia-uvm"].st_rdev) == host.majors["nvidia-uvm"]
    assert made[f"nvidia-cap{cap_minor(0, 5, 0)}"].st_mode & 0o777 == 0o444


def test_a_read_only_dev_stops_nothing(make):
    os.mkdir(f"{DRIVER}/dev")
    with mounted("tmpfs", f"{DRIVER}/dev", "tmpfs"):
        run("mount", "-o", "remount,ro", f"{DRIVER}/dev")
        assert make("0").start().minors() == [2] and "cannot make the host's" in notes()


def test_a_gpus_information_is_read_once(make, host):
    make("0").start()
    files = list(Path("/proc/driver/nvidia/gpus").glob("*/information"))
    run("mount", "-o", "remount,bind,strictatime", "/proc/driver")
    before = [path.stat().st_atime_ns for path in files]
    make(sim.uuid(2)).start()
    gpuhook("watch", "--once")
    assert [path.stat().st_atime_ns for path in files] == before
    files[0].read_text()
    assert files[0].stat().st_atime_ns != before[0]  # the control


def test_a_slow_nvml_is_left_to_finish_and_serves_the_next_start(make, nvml):
    nvml.add_mig(1, 0, 5, "MIG-aaaa")
    gpuhook("watch", "--once")
    nvml.add_mig(1, 1, 6, "MIG-bbbb")
    nvml.set("seconds", 10)
    for _ in range(2):
        gpuhook("watch", "--once")
    assert make("MIG-bbbb").start().minors() == [3]
    assert nvml.calls().count("init 0") == 2


def test_an_nvml_that_is_slower_than_a_start_may_be(make, nvml):
    nvml.add_mig(1, 0, 5, "MIG-aaaa")
    nvml.set("seconds", 23)
    assert "try again" in make("MIG-aaaa").refusal()
    wait_for(lambda: "MIG-aaaa" in Path("/run/gpuhook/nvml-mig.json").read_text(), 20)
    nvml.set("mode", "fail")
    assert make("MIG-aaaa").start().minors() == [3]

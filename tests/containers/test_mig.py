"""MIG devices, and NVML, which names them."""

import pytest
from support.programs import notes

from gpuhook import sim
from gpuhook.sim import cap_minor

CUDA_12_4 = "NVIDIA_REQUIRE_CUDA=cuda>=12.4 brand=tesla,driver>=470,driver<471"


def slices_open(container, host):
    major = host.majors["nvidia-caps"]
    caps = [(major, cap_minor(3, gi, ci)) for gi in (5, 2) for ci in (None, 0)]
    return container.opens(*caps)


@pytest.mark.parametrize(
    "name",
    ["MIG-aaaa", "mig-AAAA", "1:0", "01:00", "nvidia.com/gpu=mig1:0", f"MIG-{sim.uuid(1)}/5/0"],
)
def test_a_mig_device_brings_its_parent_and_both_caps_but_no_sibling(make, host, mig, name):
    container = make(name, env=["NVIDIA_DRIVER_CAPABILITIES=all"]).start()
    container.update({})
    assert container.minors() == [3]
    assert slices_open(container, host) == [True, True, False, False]
    assert len(container.sh("ls /dev/nvidia-caps").split()) == 2
    assert container.sh("ls /dev/dri").split() == ["by-path", "card2", "renderD129"]
    by_env = make(env=[f"NVIDIA_VISIBLE_DEVICES={name}"]).privileged().start()
    assert by_env.sh("ls /dev/nvidia-caps") == container.sh("ls /dev/nvidia-caps")


def test_a_mig_device_is_all_or_nothing(make, host, mig):
    host.path("/proc/driver/nvidia/capabilities/gpu3/mig/gi5/access").unlink()
    reason = make("MIG-aaaa").refusal()
    assert "unknown MIG device" in reason and "MIG-bbbb" in reason
    assert "unknown MIG device" in make("0:0").refusal()


def test_repartitioning_takes_effect_at_the_next_start(make, host, mig):
    make("MIG-aaaa").start()
    make("1:1").start()
    assert len(mig.calls()) == 1
    host.remove("/proc/driver/nvidia/capabilities/gpu3/mig/gi5")
    mig.add_mig(1, 0, gi=5, uuid="MIG-cccc")  # the same numbers, for another tenant
    assert "unknown MIG device" in make("MIG-aaaa").refusal()
    assert slices_open(make("MIG-cccc").start(), host) == [True, True, False, False]


def test_engine_granted_mig_nodes_gain_no_more(make, host, mig):
    container = make(env=["NVIDIA_DRIVER_CAPABILITIES=all"]).with_device("/dev/nvidia3", 195, 3)
    for minor in (cap_minor(3, 2), cap_minor(3, 2, 0)):
        container.with_device(
            f"/dev/nvidia-caps/nvidia-cap{minor}", host.majors["nvidia-caps"], minor
        )
    container.start()
    assert slices_open(container, host) == [False, False, True, True]
    assert container.sh("ls /dev/dri").split() == ["by-path", "card2", "renderD129"]
    assert container.dlopen("libcuda.so.1") != "missing"


def test_mig_management_needs_privilege_and_whole_gpus(make, host, mig):
    env = ["NVIDIA_MIG_CONFIG_DEVICES=all", "NVIDIA_MIG_MONITOR_DEVICES=all"]
    manager = make("all", env=env).privileged().start()
    for minor in (1, 2, cap_minor(3, 9)):
        assert manager.opens(f"/dev/nvidia-caps/nvidia-cap{minor}") == [True]
    assert make("1", env=env).start().opens((host.majors["nvidia-caps"], 1)) == [False]
    assert "needs a privileged container" in notes()
    assert "name whole GPUs" in make("1:0", env=env).privileged().refusal()


def test_a_plain_start_never_loads_nvml(make, nvml):
    nvml.set("mode", "hang")
    assert make(sim.uuid(0)).start().minors() == [2]
    assert nvml.calls() == []


@pytest.mark.parametrize("mode", ["fail", "crash", "hang"])
def test_a_broken_nvml_refuses_only_what_needs_it(make, mig, mode):
    mig.set("mode", mode)
    make("0", env=[CUDA_12_4]).start()
    assert "NVIDIA_REQUIRE_CUDA is not checked" in notes()
    make("0", env=[CUDA_12_4]).start()
    assert len(mig.calls()) == 1
    assert "NVML failed" in make("MIG-aaaa").refusal()
    mig.set("mode", "")
    assert make("MIG-aaaa").start().minors() == [3]


def test_a_placeholder_uuid_never_matches_and_nvml_fills_it_in(make, host, nvml):
    hidden = "GPU-????????-????-????-????-????????????"
    for index, text in ((0, hidden), (1, "")):
        file = host.path(f"/proc/driver/nvidia/gpus/{sim.address(index)}/information")
        file.write_text(file.read_text().replace(sim.uuid(index), text))
    assert make(sim.uuid(2)).start().minors() == [0] and nvml.calls() == []
    nvml.set("mode", "fail")
    assert "persistence mode" in make(hidden).refusal()
    nvml.set("mode", "")
    assert make(sim.uuid(1)).start().minors() == [3]


def test_capabilities_that_the_engine_granted_stay_in_procfs(make, host, mig):
    container = make("1").with_simulated_procfs()
    for minor, access in ((4323, "rw"), (2, "r")):
        path = f"/dev/nvidia-caps/nvidia-cap{minor}"
        container.with_device(path, host.majors["nvidia-caps"], minor, access)
    listing = container.start().sh("cd /proc/driver/nvidia/capabilities; ls . mig gpu3/mig").split()
    assert set(listing) >= {"fabric-imex-mgmt", "monitor", "gi2", "gi5"} and "config" not in listing

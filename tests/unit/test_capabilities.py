"""What a request gets beside its GPUs."""

import os

import pytest
from support.hosts import DRIVER
from support.plans import notes

from gpuhook import sim
from gpuhook.model.errors import Refusal
from gpuhook.sim.library import I386, shared_object
from gpuhook.vendors.nvidia.catalog import by_name


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="only x86 has 32-bit libraries")
def test_32_bit_libraries_come_only_with_compat32(plan_for, paper):
    twin = shared_object("libcuda.so.1", machine=I386)
    paper.write(f"{DRIVER}/usr/lib/libcuda.so.{sim.VERSION}", twin)
    assert "lib32/libcuda.so.1" not in plan_for("0").libraries
    plan = plan_for("0", env=["NVIDIA_DRIVER_CAPABILITIES=compute,compat32"])
    assert (plan.libraries["lib32/libcuda.so.1"], plan.libraries["lib/libcuda.so.1"]) == (3, 0x303)


@pytest.mark.parametrize(
    ("value", "further"),
    [
        ("", ""),
        ("utility", ""),
        ("none", ""),
        ("Video", ""),
        ("graphics ngx", "dri/card1 dri/renderD128 nvidia-modeset"),
        ("display", "dri/card1 dri/renderD128 nvidia-modeset"),
        ("ALL", "dri/card1 dri/renderD128 nvidia-modeset"),
    ],
)
def test_capabilities_decide_the_further_nodes_and_no_library(plan_for, value, further):
    plan = plan_for("0", env=[f"NVIDIA_DRIVER_CAPABILITIES={value}"])
    usual = {"nvidia2", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"}
    assert {path[5:] for path in plan.nodes} == {*usual, *further.split()}
    assert {
        f"lib/{stem}.so.{sim.VERSION}" for stem in by_name(sim.LIBRARIES)
    } <= plan.libraries.keys()


@pytest.mark.parametrize(
    ("allowed", "present", "absent"),
    [
        ("utility", "libnvidia-ml.so.1", "libcuda.so.1"),
        ("video", "libnvcuvid.so.1 libcuda.so.1", "libnvidia-ml.so.1 libEGL_nvidia.so.0"),
        ("display", "libGLX_indirect.so.0 libEGL_nvidia.so.0", "libcuda.so.1"),
        ("ngx", "libnvidia-ngx.so.1", "libcuda.so.1"),
    ],
)
def test_the_administrator_decides_the_libraries(plan_for, paper, allowed, present, absent):
    paper.write("/etc/gpuhook/config.toml", f'capabilities = ["{allowed}"]')
    plan = plan_for("0")
    brought = {path.removeprefix("lib/") for path in plan.libraries}
    assert set(present.split()) <= brought and not brought & set(absent.split())
    assert any("vulkan" in place for place in plan.texts) == (allowed == "display")


def test_unknown_and_disallowed_capabilities_are_refused(plan_for, paper):
    paper.write("/etc/gpuhook/config.toml", 'capabilities = ["compute", "utility"]')
    for value, fault in (("compote", "is unknown"), ("video", "is not allowed")):
        with pytest.raises(Refusal, match=f"{fault}.*compute, utility"):
            plan_for("0", env=[f"NVIDIA_DRIVER_CAPABILITIES={value}"])


def test_features_are_skipped_with_a_reason(plan_for, paper):
    env = ["NVIDIA_GDRCOPY=enabled"]
    assert "needs a granted GPU" in notes(plan_for("none", env=env))[0]
    del paper.majors["gdrdrv"]
    paper.publish_majors()
    plan = plan_for("0", env=env)
    assert "/dev/gdrdrv" not in plan.nodes and "gdrdrv is not loaded" in notes(plan)[0]

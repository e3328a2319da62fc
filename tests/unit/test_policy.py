"""Which request counts."""

import os

import pytest
from support.plans import minors, privileged

from gpuhook import sim
from gpuhook.core import admit
from gpuhook.diagnose import containers
from gpuhook.diagnose.containers import marker
from gpuhook.model.errors import Refusal


def test_a_void_marker_outranks_env(plan_for):
    assert not plan_for(config=privileged("NVIDIA_VISIBLE_DEVICES=all", markers=["void"])).nodes


@pytest.mark.parametrize(
    ("change", "granted"),
    [
        ({"source": "/var/lib/kubelet/pods/x/volumes/empty-dir/null"}, False),
        ({"source": "dev/null"}, False),
        ({"destination": "/var/run/nvidia-container-devices0"}, False),
        ({"destination": "/var/run/nvidia-container-devices"}, False),
        ({"destination": "/var/run/nvidia-container-devices/../0"}, False),
        ({"destination": "//var/run//nvidia-container-devices/./0/", "source": "/dev//null"}, True),
    ],
)
def test_a_marker_is_dev_null_below_the_folder(plan_for, change, granted):
    config = containers.config([], [], [])
    config["mounts"].append(marker("0") | change)
    assert minors(plan_for(config=config)) == [2] * granted


@pytest.mark.parametrize(
    ("rules", "granted"),
    [
        ([{"allow": True, "type": "c", "major": 195, "minor": 3, "access": "rw"}], True),
        ([{"allow": True, "type": "c", "major": 195, "access": "rwm"}], True),
        ([{"allow": True, "type": "c", "major": 195, "minor": 3, "access": "r"}], False),
        ([{"allow": True, "type": "b", "major": 195, "minor": 3, "access": "rw"}], False),
        ([{"allow": True, "type": "c", "major": 195, "access": "rw"}, {"allow": False}], False),
        ([], False),
    ],
)
def test_an_engine_node_counts_only_with_a_read_write_rule(plan_for, rules, granted):
    config = containers.config([], ["NVIDIA_VISIBLE_DEVICES=all"], [])
    config["linux"]["devices"] = [{"path": "/dev/anything", "type": "c", "major": 195, "minor": 3}]
    config["linux"]["resources"]["devices"] += rules
    assert minors(plan_for(config=config)) == [3] * granted


@pytest.mark.parametrize(
    ("trust", "traits", "granted"),
    [
        ("privileged", "admin open", True),
        ("privileged", "admin", False),
        ("privileged", "open", False),
        ("privileged", "admin open userns", False),
        ("sys-admin", "admin", True),
        ("sys-admin", "admin userns", False),
        ("sys-admin", "", False),
        ("always", "", True),
    ],
)
def test_whose_env_is_trusted(plan_for, paper, trust, traits, granted):
    paper.write("/etc/gpuhook/config.toml", f'trust_env = "{trust}"')
    config = privileged("NVIDIA_VISIBLE_DEVICES=0")
    if "admin" not in traits:
        config["process"]["capabilities"] = {"effective": ["CAP_SYS_ADMIN"]}
    if "open" not in traits:
        config["linux"]["resources"]["devices"].append({"allow": False, "type": "c", "major": 195})
    if "userns" in traits:
        config["linux"]["namespaces"].append({"type": "user"})
    assert minors(plan_for(config=config)) == [2] * granted


def test_a_legacy_image_asks_for_everything_but_imex(plan_for):
    plan = plan_for(config=privileged("CUDA_VERSION=8.0.61"))
    assert minors(plan) == [0, 1, 2, 3]
    assert "lib/libGLX_nvidia.so.0" in plan.driver.links
    assert not any("imex" in path for path in plan.nodes)
    assert not plan_for(env=["CUDA_VERSION=8.0.61"]).nodes


@pytest.mark.parametrize(
    ("release", "ok"),
    [("5.14.0-427.el9", True), ("6.1", True), ("5.4.0-1", False), ("4.18.0", False)],
)
def test_kernels_from_5_14_on(release, ok, monkeypatch):
    system = os.uname_result(("Linux", "", release, "", "aarch64"))
    monkeypatch.setattr(admit.posix, "uname", lambda: system)
    if ok:
        assert admit.check_kernel() is None
    else:
        with pytest.raises(Refusal, match=r"too old.*5\.14"):
            admit.check_kernel()


@pytest.mark.parametrize("name", ["DOCKER_RESOURCE_GPU", "DOCKER_RESOURCE_NVIDIA-GPU"])
def test_a_swarm_replica_gets_its_own_gpu_and_not_the_images_all(plan_for, paper, name):
    env = ["NVIDIA_VISIBLE_DEVICES=all", f"{name}={sim.uuid(1)}", "DOCKER_RESOURCE_SSD=2"]
    assert minors(plan_for(env=env)) == []
    paper.write("/etc/gpuhook/config.toml", 'trust_env = "always"')
    assert minors(plan_for(env=env)) == minors(plan_for(env=env[1:])) == [3]

"""AMD and Intel GPUs."""

import json

import pytest
from harness import gpuhook, log

from gpuhook.errors import Refusal
from gpuhook.request import marker
from gpuhook.sim import containers

NODES = "/sys/class/kfd/kfd/topology/nodes"


def add_amd(host):
    """Two GPUs, the second in two partitions, and a CPU. The topology is not in PCI order."""
    host.write(f"{NODES}/0/properties", "cpu_cores_count 64\ndrm_render_minor 0\n")
    rows = [
        ("/sys/module/amdgpu/drivers/pci:amdgpu/0000:c1:00.0", 11, 141, 0xC100, 0xBEEF00112233),
        ("/sys/devices/platform/amdgpu_xcp.0", 12, 142, 0xC101, 0xBEEF00112233),
        ("/sys/module/amdgpu/drivers/pci:amdgpu/0000:83:00.0", 10, 140, 0x8300, 0xABC),
    ]
    for node, (folder, card, render, location, unique) in enumerate(rows, 1):
        for name in (f"card{card}", f"renderD{render}"):
            host.path(f"{folder}/drm/{name}").mkdir(parents=True)
        facts = f"drm_render_minor {render}\nlocation_id {location}\ndomain 0\nunique_id {unique}\n"
        host.write(f"{NODES}/{node}/properties", facts)


def add_intel(host):
    """No card0; card and render numbers unrelated; one function that has virtual functions."""
    for address, driver, card, render, vfs in (
        ("e1", "xe", 21, 151, 0),
        ("e0", "i915", 22, 150, 0),
        ("d0", "i915", 23, 152, 4),
    ):
        device = f"/sys/bus/pci/devices/0000:{address}:00.0"
        for name, text in {"vendor": "0x8086", "device": "0x56c0", "sriov_numvfs": vfs}.items():
            host.write(f"{device}/{name}", f"{text}\n")
        host.link(f"{device}/driver", f"../../drivers/{driver}")
        for name in (f"card{card}", f"renderD{render}", "controlD65"):
            host.path(f"{device}/drm/{name}").mkdir(parents=True)
        for name in (f"card{card}", f"card{card}-DP-1"):
            host.link(
                f"/sys/class/drm/{name}/device", f"../../../bus/pci/devices/0000:{address}:00.0"
            )


def renders(plan):
    return sorted(minor for major, minor in plan.nodes.values() if major == 226 and minor >= 128)


@pytest.fixture
def by_env(paper, plan_for):
    add_amd(paper)
    add_intel(paper)
    paper.write("/etc/gpuhook/config.toml", 'trust_env = "always"')
    return lambda variable: plan_for(env=[variable])


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("AMD_VISIBLE_DEVICES=0", [140]),
        ("AMD_VISIBLE_DEVICES=1-2", [141, 142]),
        ("AMD_VISIBLE_DEVICES=ALL", [140, 141, 142]),
        ("AMD_VISIBLE_DEVICES=0xABC,2", [140, 142]),
        ("AMD_VISIBLE_DEVICES=beef00112233", [141, 142]),
        ("AMD_VISIBLE_DEVICES=0000:c1:00.0", [141, 142]),
        ("AMD_VISIBLE_DEVICES=none", []),
        ("INTEL_VISIBLE_DEVICES=all", [150, 151]),
        ("INTEL_VISIBLE_DEVICES=1", [151]),
        ("INTEL_VISIBLE_DEVICES=card22", [150]),
    ],
)
def test_ids(by_env, variable, expected):
    assert renders(by_env(variable)) == expected


@pytest.mark.parametrize("name", ["3", "1-3", "2-1", "abc", "0x1", "renderD150"])
def test_an_unknown_id_is_refused_with_the_valid_ones(by_env, name):
    with pytest.raises(Refusal, match=r"unknown amd GPU.*valid ids: 0, 0xabc"):
        by_env(f"AMD_VISIBLE_DEVICES={name}")


def test_no_index_is_guessed_past_an_unreadable_gpu(by_env, paper):
    paper.write(f"{NODES}/3/properties", "")
    assert renders(by_env("AMD_VISIBLE_DEVICES=0xbeef00112233")) == [141, 142]
    with pytest.raises(Refusal, match="unknown amd GPU"):
        by_env("AMD_VISIBLE_DEVICES=0")


def test_another_vendors_render_node_is_none_of_our_business(paper, plan_for):
    paper.write("/etc/gpuhook/config.toml", "broken")
    config = containers.config([], [], [])
    node = {"type": "c", "major": 226, "minor": 130}
    config["linux"]["devices"] = [node]
    config["linux"]["resources"]["devices"].append(node | {"allow": True, "access": "rw"})
    assert not plan_for(config=config).nodes


@pytest.mark.parametrize("runtime", ["runc-v1", "runc-v2"], indirect=True)
def test_a_mixed_host_serves_a_non_root_user(make, host):
    add_amd(host)
    add_intel(host)
    container = make("0").with_mount(marker("2", "amd")).with_mount(marker("0", "intel"))
    container.restricted().start(umask=0o077)
    granted = [
        "/dev/kfd",
        "/dev/dri/card12",
        "/dev/dri/renderD142",
        "/dev/dri/renderD150",
        "/dev/nvidia2",
    ]
    assert all(container.opens(*granted))
    assert container.sh(f"probe access {' '.join(granted)}").split() == ["1111"] * 5
    assert not any(container.opens((226, 140), (226, 141), (226, 151), (226, 11)))
    links = container.sh(
        "cd /dev/dri/by-path; for link in *; do echo $link $(readlink $link); done"
    )
    assert links.splitlines() == [
        "pci-0000:e0:00.0-card ../card22",
        "pci-0000:e0:00.0-render ../renderD150",
    ]
    listed = json.loads(gpuhook("list", "--json").stdout)["gpus"]
    assert [gpu["vendor"] for gpu in listed] == ["nvidia"] * 4 + ["amd"] * 3 + ["intel"] * 2


def test_env_is_ignored_for_an_unprivileged_container(make, host):
    add_amd(host)
    container = make(env=["AMD_VISIBLE_DEVICES=all"]).start()
    assert container.opens((226, 140), (host.majors["kfd"], 0)) == [False, False]


def test_an_engines_node_becomes_usable_and_gains_no_other(make, host):
    add_amd(host)
    container = make().with_device("/dev/dri/renderD140", 226, 140, fileMode=0o660, gid=106)
    container.restricted().start()
    assert container.opens("/dev/dri/renderD140", (226, 10), (host.majors["kfd"], 0)) == [
        True,
        False,
        False,
    ]


def test_one_vendors_node_from_the_engine_does_not_cancel_anothers_request(make, host):
    add_amd(host)
    add_intel(host)
    env = ["AMD_VISIBLE_DEVICES=0"]
    for minor in (150, 199):  # Intel's, and one of no vendor that we know
        make(env=env).with_device(f"/dev/dri/renderD{minor}", 226, minor).start()
        assert "AMD_VISIBLE_DEVICES" in str(log()[-1]) and "not privileged" in str(log()[-1])
    host.write("/etc/gpuhook/config.toml", 'trust_env = "always"')
    container = make(env=env).with_device("/dev/dri/renderD150", 226, 150).start()
    assert container.opens((226, 140), (226, 150), (226, 141)) == [True, True, False]


def test_a_partition_has_an_id_that_is_no_number_of_the_kernels(by_env):
    assert renders(by_env("AMD_VISIBLE_DEVICES=0000:c1:00.0/1")) == [142]

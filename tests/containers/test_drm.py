"""AMD and Intel GPUs in containers."""

import json

import pytest
from support.hosts import add_amd, add_intel
from support.programs import gpuhook, log

from gpuhook.diagnose.containers import marker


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

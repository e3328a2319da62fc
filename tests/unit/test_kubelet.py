"""Requests from the kubelet's record. tests/cluster has a real kubelet write it."""

import json
import socket
from pathlib import Path

import pytest
from support import kubelet
from support.container import volume
from support.kubelet import UID, answer
from support.plans import minors, privileged
from support.programs import TESTS

from gpuhook import sim
from gpuhook.diagnose import containers
from gpuhook.host import Host
from gpuhook.host.kubelet import PLUGINS, RECORD, replicas
from gpuhook.host.store import Store
from gpuhook.model.errors import Refusal

OTHER = "11111111-2222-3333-4444-555555555555"


def pod(value, name="app", root="/var/lib/kubelet", make=containers.config):
    env = [f"NVIDIA_VISIBLE_DEVICES={value}"]
    config = privileged(*env) if make is privileged else make([], env, [])
    config["mounts"].append(kubelet.termination_log(name, root))
    return config


@pytest.fixture
def record(paper):
    allocated = [(UID, "app", answer(sim.uuid(1))), (OTHER, "app", answer(sim.uuid(2)))]
    return kubelet.write_record(paper, *allocated)


@pytest.mark.parametrize("value", [sim.uuid(1), sim.uuid(2), "all", "none", "void", ""])
@pytest.mark.parametrize("make", [containers.config, privileged])
def test_a_container_gets_what_was_allocated_whatever_it_says(plan_for, record, value, make):
    assert minors(plan_for(config=pod(value, make=make))) == [3]


def test_a_sidecar_gets_nothing_and_a_daemon_all(plan_for, record):
    assert minors(plan_for(config=pod(sim.uuid(1), "sidecar"))) == []
    assert minors(plan_for(config=pod("all", "sidecar", make=privileged))) == [0, 1, 2, 3]


def test_a_real_bundle(plan_for, paper):
    config = json.loads((TESTS / "bundles/crio-envvar-one-gpu/config.json").read_text())
    assert minors(plan_for(config=config)) == []
    kubelet.write_record(paper, ("6b0b40ece123090ce23202f13a8fc47b", "app", answer(sim.uuid(1))))
    assert minors(plan_for(config=config)) == [3]


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([answer("0"), answer("2,3")], [0, 1, 2]),
        ([answer("void")], []),
        ([answer("/var/run/nvidia-container-devices")], []),
        ([b""], []),
        ([answer("0", PAD="x" * 128)], [2]),  # a length whose first byte is 128
        ([b"\x30\x7f" + answer("0")], [2]),  # a number, which is no length
        ([b"\x30\x81\x01" + answer("0", PAD="x" * 300)], [2]),
    ],
)
def test_what_plugins_answer(plan_for, paper, answers, expected):
    kubelet.write_record(paper, *((UID, "app", one) for one in answers))
    assert minors(plan_for(config=pod("all"))) == expected


def test_an_imex_channel_counts_only_from_the_record(plan_for, paper):
    config = pod("0")
    config["process"]["env"].append("NVIDIA_IMEX_CHANNELS=1")
    kubelet.write_record(paper, (UID, "app", answer("0", NVIDIA_IMEX_CHANNELS="0")))
    assert [path[-8:] for path in plan_for(config=config).nodes if "imex" in path] == ["channel0"]


def test_a_marker_comes_first(plan_for, record):
    config = pod("all")
    config["mounts"].append(containers.marker("0"))
    record.write_text("{")
    assert minors(plan_for(config=config)) == [2]


@pytest.mark.parametrize(
    "source",
    [
        # The subPath of an image volume, which is the pod's to choose.
        f"/run/containerd/image-volumes/a/b/pods/{OTHER}/containers/app/1",
        f"/run/containerd/image-volumes/a/b/var/lib/kubelet/pods/{OTHER}/containers/app/1",
        f"/var/lib/kubelet/pods/{UID}/volumes/kubernetes.io~csi/pods/{OTHER}/containers/app/1",
        f"/var/lib/kubelet/pods/{UID}/volume-subpaths/containers/app/1",
    ],
)
@pytest.mark.parametrize("has_own_log", [True, False])
def test_no_volume_passes_for_another_pods_log(plan_for, paper, record, source, has_own_log):
    paper.write(source.rpartition("/pods/")[0] + "/pod-resources/kubelet.sock", "")
    config = pod(sim.uuid(2), "sidecar")
    config["mounts"] = [*config["mounts"][: None if has_own_log else -1], volume(source, "/x")]
    assert minors(plan_for(config=config)) == []


def test_a_host_path_to_a_second_log_names_no_one(plan_for, record):
    config = pod("all")
    config["mounts"].append(volume(f"/var/lib/kubelet/pods/{OTHER}/containers/app/1", "/x"))
    assert minors(plan_for(config=config)) == []


def test_a_kubelet_in_another_folder(plan_for, paper, record, monkeypatch, scratch):
    config = pod("all", root="/data/kubelet")
    assert minors(plan_for(config=config)) == []
    paper.mkdir("/data/kubelet/pod-resources")
    monkeypatch.chdir(paper.path("/data/kubelet/pod-resources"))
    with socket.create_server("kubelet.sock", family=socket.AF_UNIX):
        assert minors(plan_for(config=config)) == [3]
        # An image can hold a link to that socket.
        paper.link("/run/image/pod-resources/kubelet.sock", str(Path.cwd() / "kubelet.sock"))
        assert minors(plan_for(config=pod("all", root="/run/image"))) == []


def test_a_node_that_never_had_a_device_plugin_has_no_record(plan_for, paper):
    paper.write(f"{PLUGINS}/kubelet.sock", "")
    paper.write(f"{PLUGINS}/notes", "")
    assert minors(plan_for(config=pod("0"))) == []


def test_time_slices_are_counted(paper):
    host = Host(Store(str(paper.path("/run/gpuhook"))), prefix=str(paper.root))
    assert replicas(host) == []
    paper.write(RECORD, json.dumps({"Data": {"RegisteredDevices": {"gpu": ["a::0", "a::1", "b"]}}}))
    assert replicas(host) == ["a", "a"]


@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "other shape", "no protobuf"])
def test_without_a_usable_record_only_who_names_a_gpu_waits(plan_for, paper, record, damage):
    paper.write(f"{PLUGINS}/nvidia-gpu.sock", "")
    texts = {"empty": "", "cut": record.read_text()[:30], "other shape": f'["{UID}"]'}
    if damage == "no protobuf":
        kubelet.write_record(paper, (UID, "app", answer("0")[:-1]))
    else:
        record.write_text(texts[damage]) if damage in texts else record.unlink()
    with pytest.raises(Refusal, match=f"{RECORD}.*restart the device plugin"):
        plan_for(config=pod(sim.uuid(1)))
    assert minors(plan_for(config=pod("all"))) == []
    assert minors(plan_for(config=pod("0", make=privileged))) == [2]

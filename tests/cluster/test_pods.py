"""What pods get from a real kubelet and a device plugin, on each way in."""

import json

import pytest
from support import pods
from support.container import verdicts
from support.cri import Cri
from support.pods import ONE_GPU

STRATEGIES = ("markers", "specs")
RESTRICTED = {
    "runAsUser": 1000,
    "readOnlyRootFilesystem": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
}
GDRCOPY = {"env": [{"name": "NVIDIA_GDRCOPY", "value": "enabled"}]}
PODS = {
    "one": ONE_GPU,
    "two": {"resources": {"limits": {"nvidia.com/gpu": 2}}},
    "restricted": ONE_GPU | GDRCOPY | {"securityContext": RESTRICTED},
    "mig": {"resources": {"limits": {"nvidia.com/mig-1g": 1}}},
}


def test_pods_start_under_each_strategy(node, cluster):
    for strategy in reversed(STRATEGIES):
        node.order("allocate_by", strategy)
        pods.start(cluster, {f"{strategy}-{name}": pod for name, pod in PODS.items()})
    pods.start(cluster, {"none": {}})
    assert set(pods.restarts(cluster).values()) == {0}


def test_pods_get_disjoint_gpus_whatever_their_image_says(node):
    sets = [node.minors(f"{strategy}-{name}") for strategy in STRATEGIES for name in ("one", "two")]
    assert [len(found) for found in sets] == [1, 2, 1, 2]
    assert len({minor for found in sets for minor in found}) == 6
    assert node.minors("none") == []
    names = ("markers-one", "specs-one", "none")
    libraries = [node.execute(pod, "probe dlopen libcuda.so.1") for pod in names]
    assert ["gpuhook" in path for path in libraries] == [True, True, False]
    assert node.execute("markers-one", "probe cuda libcuda.so.1").split() == ["12040", "1"]


def test_a_restricted_pod_opens_gdrdrv(node):
    for strategy in STRATEGIES:
        assert verdicts(node.execute(f"{strategy}-restricted", "probe open /dev/gdrdrv")) == [True]


def test_grants_outlast_an_update(node, cluster):
    listed = json.loads(pods.gpuhook(node, "status", "--json"))["containers"]
    engine = Cri(f"/proc/{node.pid()}/root/run/{node.name}/{node.name}.sock")
    for entry in listed:  # as the kubelet's CPU manager does
        engine.update(entry["container"])
    assert len(listed) == 8 and "holds" in pods.gpuhook(node, "status")
    for entry in listed:
        pod = entry["pod"].removeprefix("default/")
        assert all(verdicts(node.execute(pod, "probe open " + " ".join(entry["devices"])))), pod
    caps = [set(node.execute(f"{s}-mig", "ls /dev/nvidia-caps").split()) for s in STRATEGIES]
    assert [len(names) for names in caps] == [2, 2] and not caps[0] & caps[1]
    assert "repaired" not in node.sh("cat /var/log/gpuhook.log")
    pods.delete(cluster, *(f"{s}-{n}" for s in STRATEGIES for n in list(PODS)[1:]))


def test_the_owner_sees_why_a_pod_is_refused(cluster):
    wish = {"env": [{"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "sound"}]}
    cluster.apply(pods.pod("refused", ONE_GPU | wish))
    line = pods.await_event(cluster, "kubelet", "'sound' is unknown", about=["refused"])
    assert "choose from" in line


@pytest.mark.ways("package")
def test_a_pod_can_ask_for_the_runtime_named_nvidia(node, cluster):
    named = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    cluster.apply(named | {"metadata": {"name": "nvidia"}})
    pods.start(cluster, {"named": ONE_GPU}, runtimeClassName="nvidia")
    assert len(node.minors("named")) == 1


@pytest.mark.ways("containerd1")
def test_where_nri_is_off_the_chart_is_not_ready_and_says_why(node, cluster):
    node.load("*.oci.tar")
    pods.install(cluster)
    pods.await_event(cluster, "NRIUnavailable", "disable = false", about=["--namespace=gpuhook"])
    pods.await_event(cluster, "Readiness probe failed", "503", about=["--namespace=gpuhook"])
    assert not pods.ours(cluster)[0]["status"]["containerStatuses"][0]["ready"]

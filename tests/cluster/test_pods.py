"""What pods get from a real kubelet and a device plugin, on each way in."""

import json

import pytest
from support import pods
from support.container import open_minors, verdicts
from support.cri import Cri
from support.node import PROBE
from support.pods import ONE_GPU
from support.programs import wait_for

from gpuhook import sim

STRATEGIES = ("markers", "specs", "env")
RESTRICTED = {
    "runAsUser": 1000,
    "readOnlyRootFilesystem": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
}
GDRCOPY = {"env": [{"name": "NVIDIA_GDRCOPY", "value": "enabled"}]}
PODS = {
    "one": ONE_GPU,
    "two": {"resources": {"limits": {"nvidia.com/gpu": 2}}}
    | GDRCOPY
    | {"securityContext": RESTRICTED},
    "mig": {"resources": {"limits": {"nvidia.com/mig-1g": 1}}},
}


def test_pods_start_under_each_strategy(node, cluster):
    for strategy in STRATEGIES:
        node.order("allocate_by", strategy)
        names = list(PODS)[: 2 if strategy == "specs" else 3]  # there are two MIG devices
        pods.start(cluster, {f"{strategy}-{name}": PODS[name] for name in names})
    pods.start(cluster, {"none": {}})
    assert set(pods.restarts(cluster).values()) == {0}


def test_pods_get_disjoint_gpus_whatever_their_image_says(node):
    sets = [node.minors(f"{strategy}-{name}") for strategy in STRATEGIES for name in ("one", "two")]
    assert [len(found) for found in sets] == [1, 2] * 3
    assert len({minor for found in sets for minor in found}) == 9
    assert node.minors("none") == []
    names = ("markers-one", "specs-one", "env-one", "none")
    libraries = [node.execute(pod, "probe dlopen libcuda.so.1") for pod in names]
    assert ["gpuhook" in path for path in libraries] == [True, True, True, False]
    assert node.execute("markers-one", "probe cuda libcuda.so.1").split() == ["12040", "1"]


def test_a_restricted_pod_opens_gdrdrv(node):
    for strategy in STRATEGIES:
        assert verdicts(node.execute(f"{strategy}-two", "probe open /dev/gdrdrv")) == [True]


def test_grants_outlast_an_update(node, cluster):
    listed = json.loads(pods.gpuhook(node, "status", "--json"))["containers"]
    engine = Cri(f"/proc/{node.pid()}/root/run/{node.name}/{node.name}.sock")
    for entry in listed:  # as the kubelet's CPU manager does
        engine.update(entry["container"])
    assert len(listed) == 8 and "holds" in pods.gpuhook(node, "status")
    for entry in listed:
        pod = entry["pod"].removeprefix("default/")
        assert all(verdicts(node.execute(pod, "probe open " + " ".join(entry["devices"])))), pod
    caps = [
        set(node.execute(f"{s}-mig", "ls /dev/nvidia-caps").split()) for s in ("markers", "env")
    ]
    assert [len(names) for names in caps] == [2, 2] and not caps[0] & caps[1]
    assert "repaired" not in node.sh("cat /var/log/gpuhook.log")
    pods.delete(cluster, *(f"{s}-two" for s in STRATEGIES), "markers-mig", "env-mig")


def with_env(value, name="NVIDIA_VISIBLE_DEVICES"):
    return {"env": [{"name": name, "value": value}]}


def test_a_pods_own_variable_counts_for_nothing(node, cluster):
    node.order("allocate_by", "env")
    for number, value in enumerate(("all", "void", sim.uuid(10))):
        found = pods.run_job(cluster, f"widens-{number}", ONE_GPU | with_env(value))
        assert found == (node.order("allocated", None), True)
    assert pods.run_job(cluster, "by-hand", with_env(sim.uuid(9))) == ([], False)


def test_a_restricted_pod_cannot_pass_for_another(node, cluster):
    uid = cluster.get("pod", "env-one")["metadata"]["uid"]
    theirs = f"/var/lib/kubelet/pods/{uid}/containers/app/0a1b2c3d"
    mounts = [
        {"name": "pods", "mountPath": "/dev/termination-log", "subPath": theirs[1:]},
        {
            "name": "containers",
            "mountPath": f"{theirs}0",
            "subPath": f"pods/{uid}/containers/app/1",
        },
    ]
    container = {"securityContext": RESTRICTED, "terminationMessagePath": theirs}
    container |= with_env(
        node.execute("env-one", "sh -c env").partition("VISIBLE_DEVICES=")[2].split()[0]
    )
    volumes = [{"name": name, "emptyDir": {}} for name in ("pods", "containers")]
    forger = pods.pod("forger", container | {"volumeMounts": mounts}, volumes=volumes)
    forger["spec"]["containers"][0]["securityContext"] = RESTRICTED | {
        "readOnlyRootFilesystem": False
    }
    claims = {"io.kubernetes.pod.uid": uid, "io.kubernetes.cri.sandbox-uid": uid}
    claims |= {"io.kubernetes.pod.name": "env-one", "kubernetes.io/config.hash": uid}
    forger["metadata"] |= {"annotations": claims, "labels": claims}
    cluster.apply(forger)
    cluster.kubectl("wait", "--for=condition=Ready", "--timeout=60s", "pod", "forger")
    assert node.minors("forger") == []
    pods.delete(cluster, "forger")


def test_init_containers_sidecars_restarts_and_time_slices(node, cluster):
    first = {"name": "first", "command": ["sh", "-c", PROBE]} | ONE_GPU
    whole = pods.pod(
        "whole", ONE_GPU | {"command": ["sh", "-c", "until rm /tmp/end; do sleep 1; done"]}
    )
    (app,) = whole["spec"]["containers"]
    whole["spec"]["initContainers"] = [app | first]
    whole["spec"]["containers"].append(app | {"name": "sidecar", "resources": {}})
    cluster.apply(whole)
    shared = {"resources": {"limits": {"nvidia.com/gpu.shared": 1}}}
    pods.start(cluster, {"slice-a": shared, "slice-b": shared})
    cluster.kubectl("wait", "--for=condition=Ready", "--timeout=60s", "pod", "whole")
    own = node.order("allocated", None)
    assert open_minors(cluster.kubectl("logs", "whole", "--container=first").stdout) == own
    in_sidecar = cluster.kubectl("exec", "whole", "--container=sidecar", "--", *PROBE.split())
    assert node.minors("whole") == own and open_minors(in_sidecar.stdout) == []
    node.execute("whole", "touch /tmp/end")
    wait_for(lambda: pods.restarts(cluster)["whole"] == 1)
    wait_for(lambda: open_minors(node.execute("whole", PROBE, check=False)) == own)
    assert node.minors("slice-a") == node.minors("slice-b") == [10]
    assert "time-sliced" in pods.gpuhook(node, "status")
    pods.delete(cluster, "whole", "slice-a", "slice-b")


def test_under_the_plugins_cdi_spec(node, cluster):
    if node.engine == "containerd1":
        pytest.skip("Debian 12's containerd 1.6 has no CDI")
    node.order("allocate_by", "cdi")
    pods.start(cluster, {"by-cdi": ONE_GPU | GDRCOPY})
    assert node.minors("by-cdi") == node.order("allocated", None)
    assert verdicts(node.execute("by-cdi", "probe open /dev/gdrdrv")) == [True]
    assert "default/by-cdi" in pods.gpuhook(node, "status")
    pods.delete(cluster, "by-cdi")
    node.order("allocate_by", "markers")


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


@pytest.mark.ways("containerd1-runc-chart")
def test_where_nri_is_off_the_engines_hook_is_enough(node, cluster):
    pods.await_event(cluster, "NRIUnavailable", "disable = false", about=["--namespace=gpuhook"])
    assert pods.ours(cluster)[0]["status"]["containerStatuses"][0]["ready"]

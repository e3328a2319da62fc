"""The chart's life on a node that nothing else has touched. These go on from test_pods.py."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import pods
from support.container import open_minors
from support.node import PROBE
from support.pods import ONE_GPU
from support.programs import wait_for

pytestmark = pytest.mark.ways("chart")
FOLDER = "/var/lib/gpuhook/pods"
CTK = "/usr/bin/nvidia-ctk"
BYSTANDERS = ("markers-one", "specs-one", "none")
PLUGIN = "$(pgrep --oldest --full 'bin/gpuhook nr[i]')"
BY_ENV = {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "10"}]}


def has_a_gpu(node, pod):
    return len(open_minors(node.execute(pod, PROBE, check=False))) == 1


def assert_bystanders_are_undisturbed(node):
    assert [pods.restarts(node.cluster)[name] for name in BYSTANDERS] == [0, 0, 0]
    assert [len(node.minors(name)) for name in BYSTANDERS] == [1, 1, 0]


def test_events_tell_what_happened(node, cluster):
    pods.await_event(cluster, "GPURefused", "app: ", "choose from", about=["refused"])
    gds = {"env": [{"name": "NVIDIA_GDS", "value": "enabled"}]}
    pods.start(cluster, {"by-env": BY_ENV, "gds": ONE_GPU | gds})
    pods.await_event(cluster, "GPURequestIgnored", "is not privileged", about=["by-env"])
    pods.await_event(cluster, "GPUFeatureSkipped", "shared_devices", about=["gds"])
    events = [
        e for e in cluster.get("events")["items"] if e["source"].get("component") == "gpuhook"
    ]
    assert sorted(e["involvedObject"]["name"] for e in events) == ["by-env", "gds", "refused"]
    pods.delete(cluster, "refused", "by-env", "gds")


def memory(node):
    ours = "pgrep -f 'bin/gpuhook (nri|pod)'"
    text = node.sh(f"{ours} | xargs -I PID grep ^Pss: /proc/PID/smaps_rollup", check=False)
    return [int(line.split()[1]) for line in text.splitlines() if "kB" in line]


def test_metrics_memory_and_rights(node, cluster):
    (ours,) = pods.ours(cluster)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{ours['status']['podIP']}:9464/metrics"
    ) as reply:
        assert 'pod="default/markers-one"' in reply.read().decode()
    wait_for(lambda: sum(memory(node)) < 96 << 10)  # once no event is being sent
    print(f"PSS in KiB: {(sizes := memory(node))}")
    assert len(sizes) >= 4
    who = "--as=system:serviceaccount:gpuhook:gpuhook"
    assert cluster.kubectl("auth", "can-i", "get", "pods", who, check=False).stdout == "no\n"
    findings = json.loads(pods.gpuhook(node, "doctor", "--json", check=False))["findings"]
    assert [finding for finding in findings if finding["verdict"] == "fail"] == []


@pytest.mark.ways("containerd2-runc")  # CRI-O would need a range of ids, and crun a newer release
def test_a_marker_works_in_a_pod_with_its_own_user_namespace(node, cluster):
    pods.start(cluster, {"users": ONE_GPU}, hostUsers=False, hostNetwork=False)
    assert node.execute("users", "cat /proc/self/uid_map").split()[1] != "0"
    assert "gpuhook" in node.execute("users", "probe dlopen libcuda.so.1")
    pods.delete(cluster, "users")


def test_a_pod_that_starts_while_the_plugin_is_dead_is_restarted(node, cluster):
    node.sh(f"kill -STOP {PLUGIN}")  # else the kubelet would be quicker than this pod
    pods.start(cluster, {"meanwhile": ONE_GPU})
    node.sh(f"kill -KILL {PLUGIN}")
    pods.await_event(cluster, "GPUMissing", "restartPolicy", about=["meanwhile"])
    wait_for(lambda: has_a_gpu(node, "meanwhile"), 200)
    assert_bystanders_are_undisturbed(node)
    pods.delete(cluster, "meanwhile")


def test_a_restart_of_the_engine(node, cluster):
    node.sh("kill $(cat /run/engine.pid)")
    pods.start(cluster, {"afterwards": ONE_GPU})
    wait_for(lambda: has_a_gpu(node, "afterwards"), 200)
    assert_bystanders_are_undisturbed(node)
    pods.delete(cluster, "afterwards")


def test_an_upgrade_breaks_no_start_and_brings_new_settings(node, cluster):
    pods.await_rollout(cluster)
    before = node.sh(f"ls {FOLDER}")
    pods.install(cluster, f"--set=settings.trusted_namespaces={{default}},cdiHookPaths={{{CTK}}}")
    with ThreadPoolExecutor() as pool:
        done = pool.submit(wait_for, lambda: before not in node.sh(f"ls {FOLDER}"), 400)
        count = 0
        while not done.done():
            pods.start(cluster, {(name := f"during-{(count := count + 1)}"): ONE_GPU})
            assert has_a_gpu(node, name) and pods.restarts(cluster)[name] == 0
            pods.delete(cluster, name)
        assert done.result() and count > 1
    assert not [
        e for e in cluster.get("events")["items"] if "during" in str(e) and e["type"] != "Normal"
    ]
    pods.start(cluster, {"monitor": BY_ENV})
    assert node.minors("monitor") == [10]
    assert "unknown hook" in node.sh(f"PATH=/nowhere {CTK} hook odd")
    assert_bystanders_are_undisturbed(node)
    pods.delete(cluster, "monitor")


@pytest.mark.ways("runc", "crio")  # it is slow, and the runtime has no part in it
def test_a_reboot_with_gpu_pods(node, cluster):
    # The kubelet may fail a GPU pod for good if it is up before the device plugin.
    template = {"metadata": {"labels": {"app": "kept"}}, "spec": pods.pod("", ONE_GPU)["spec"]}
    spec = {"replicas": 2, "selector": {"matchLabels": {"app": "kept"}}, "template": template}
    pods.delete(cluster, *BYSTANDERS)
    cluster.apply(
        {"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": "kept"}, "spec": spec}
    )

    def served():
        names = [
            p["metadata"]["name"]
            for p in cluster.get("pods")["items"]
            if p["status"]["phase"] == "Running"
        ]
        return len(names) == 2 and all(has_a_gpu(node, name) for name in names)

    wait_for(served, 200)
    node.reboot()
    wait_for(served, 400)
    wait_for(lambda: len(node.sh(f"ls {FOLDER}").split()) == 1, 100)


def test_an_uninstall_leaves_a_working_node_and_no_files(node, cluster):
    pods.start(cluster, {"stays": ONE_GPU})
    cluster.helm("uninstall", *pods.RELEASE)
    pods.start(cluster, {"plain": {}})
    wait_for(lambda: not pods.ours(cluster), 200)
    assert node.sh(f"ls -A {FOLDER}; ls /etc/gpuhook {CTK} 2>/dev/null", check=False) == ""
    assert has_a_gpu(node, "stays") and pods.restarts(cluster)["stays"] == 0
    pods.start(cluster, {"later": {}})

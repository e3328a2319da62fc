"""The chart's life on a node that nothing else has touched. These go on from test_pods.py."""

import itertools
import json
import urllib.request
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest
from support import pods, real_files
from support.container import open_minors
from support.node import CTK, PROBE
from support.pods import ONE_GPU
from support.programs import wait_for

pytestmark = pytest.mark.ways("2-runc-chart", "crun-chart")
FOLDER = "/var/lib/gpuhook/pods"
BYSTANDERS = ("markers-one", "specs-one", "env-one", "none")
PLUGIN = "$(pgrep --oldest --full 'bin/gpuhook nr[i]')"
STRATEGIES = ("markers", "specs", "env", "cdi")
BY_ENV = {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "10"}]}


def has_a_gpu(node, pod):
    return len(open_minors(node.execute(pod, PROBE, check=False))) == 1


def assert_bystanders_are_undisturbed(node):
    assert [pods.restarts(node.cluster)[name] for name in BYSTANDERS] == [0] * 4
    assert [len(node.minors(name)) for name in BYSTANDERS] == [1, 1, 1, 0]


def test_events_tell_what_happened(node, cluster):
    pods.await_event(cluster, "GPURefused", "app: ", "choose from", about=["refused"])
    gds = {"env": [{"name": "NVIDIA_GDS", "value": "enabled"}]}
    pods.start(cluster, {"by-env": BY_ENV, "gds": ONE_GPU | gds})
    pods.await_event(cluster, "GPURequestIgnored", "is not privileged", about=["by-env"])
    pods.await_event(cluster, "GPUFeatureSkipped", "shared_devices", about=["gds"])
    events = [
        e for e in cluster.get("events")["items"] if e["source"].get("component") == "gpuhook"
    ]
    told = sorted(e["involvedObject"]["name"] for e in events if e["reason"] != "GPURequestIgnored")
    assert told == ["gds", "refused"]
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
    wait_for(lambda: sum(memory(node)) < 110 << 10)  # once no event is being sent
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


def patch(cluster, selector):
    change = {"spec": {"template": {"spec": {"nodeSelector": {"away": selector}}}}}
    cluster.kubectl("--namespace=gpuhook", "patch", "ds/gpuhook", "--patch", json.dumps(change))


@contextmanager
def our_pod_is(state, node, cluster):
    supervisor = "$(pgrep --oldest --full 'bin/gpuhook po[d]')"
    if state == "frozen":
        node.sh(f"kill -STOP {PLUGIN}")
    elif state == "killed":  # and with its container held, the kubelet does not start it again
        node.sh(f"kill -STOP {supervisor}; kill -KILL {PLUGIN}")
    elif state == "deleted":
        patch(cluster, "yes")
        wait_for(lambda: not pods.ours(cluster))
    yield
    if state == "deleted":
        patch(cluster, None)
    elif state != "running":
        node.sh(f"kill -CONT {supervisor} {PLUGIN}", check=False)
    wait_for(lambda: "through NRI" in pods.gpuhook(node, "doctor", check=False))
    pods.await_rollout(cluster)


def assert_each_job_has_exactly_its_gpu(node, name, strategies=STRATEGIES):
    for strategy in strategies:
        node.order("allocate_by", strategy)
        found = pods.run_job(node.cluster, f"{name}-{strategy}", ONE_GPU)
        assert found == (node.order("allocated", None), True), strategy
    assert pods.run_job(node.cluster, f"{name}-plain", {}) == ([], False)


@pytest.mark.parametrize("state", ["running", "frozen", "killed", "deleted"])
def test_no_start_depends_on_our_pod(node, cluster, state):
    with our_pod_is(state, node, cluster):
        assert_each_job_has_exactly_its_gpu(node, state)
    assert_bystanders_are_undisturbed(node)


def test_a_restart_of_the_engine(node, cluster):
    node.sh("kill $(cat /run/engine.pid)")
    pods.start(cluster, {"afterwards": ONE_GPU})
    wait_for(lambda: has_a_gpu(node, "afterwards"), 200)
    assert_bystanders_are_undisturbed(node)
    pods.delete(cluster, "afterwards")


def test_a_mistyped_driver_root_stops_the_rollout_and_harms_nothing(node, cluster):
    pods.install(cluster, "--set=settings.driver_root=/run/nvidia/drivr")
    pods.await_event(cluster, "NodeNotServed", "nvidia/drivr", about=["--namespace=gpuhook"])
    assert_each_job_has_exactly_its_gpu(node, "mistyped", ["env"])
    ready = [pod["status"]["containerStatuses"][0]["ready"] for pod in pods.ours(cluster)]
    assert sorted(ready) == [False, True]
    cluster.helm("rollback", *pods.RELEASE)
    wait_for(lambda: len(pods.ours(cluster)) == 1)


def test_an_upgrade_and_a_rollback_break_no_start(node, cluster):
    def copies():
        return node.sh(f"ls {FOLDER} | grep copy-").split()

    before = copies()
    pods.install(cluster, "--set=settings.trusted_namespaces={kube-public}")
    for count in itertools.count():  # until the old pod and its copy have gone
        assert_each_job_has_exactly_its_gpu(node, f"upgraded{count}")
        if not set(before) & set(copies()):
            break
        assert count < 9
    monitor = {"namespace": "kube-public", "container": BY_ENV}
    assert pods.run_job(cluster, "monitor", **monitor) == ([10], True)
    cluster.helm("rollback", *pods.RELEASE)
    assert_each_job_has_exactly_its_gpu(node, "rolled-back")
    pods.await_rollout(cluster)
    assert pods.run_job(cluster, "no-monitor", **monitor) == ([], False)
    assert "unknown hook" in node.sh(f"PATH=/nowhere {CTK} hook odd")
    assert_bystanders_are_undisturbed(node)
    assert node.sh("cat /var/log/restarts", check=False).count("\n") == 1 or node.name == "crio"


@pytest.mark.ways("2-runc")
def test_a_canary_and_then_a_paced_rollout(node, cluster):
    def trusts_monitors(name):
        return pods.run_job(cluster, name, BY_ENV, "kube-public") == ([10], True)

    def await_pod(instance):
        def ready():
            found = pods.ours(cluster)
            names = [pod["metadata"]["labels"]["app.kubernetes.io/instance"] for pod in found]
            return names == [instance] and "through NRI" in doctor(found[0]["metadata"]["name"])

        wait_for(ready, 100)

    def doctor(pod):
        words = ["--namespace=gpuhook", "exec", pod, "--", "gpuhook", "doctor"]
        return cluster.kubectl(*words, check=False).stdout

    pods.install(cluster, "--set=canary.settings.trusted_namespaces={kube-public}")
    assert not trusts_monitors("before-canary")
    cluster.kubectl("label", "node", "node", "gpuhook/canary=true")
    assert_each_job_has_exactly_its_gpu(node, "to-canary", ["env"])
    await_pod("gpuhook-canary")
    assert trusts_monitors("on-canary")
    cluster.kubectl("label", "node", "node", "gpuhook/canary-")
    await_pod("gpuhook")
    paced = ["--set=maxUnavailable=1,minReadySeconds=10,settings.trusted_namespaces={kube-public}"]
    pods.install(cluster, *paced)
    assert_each_job_has_exactly_its_gpu(node, "paced", ["env", "cdi"])
    pods.await_rollout(cluster)
    (ready,) = (c for c in pods.ours(cluster)[0]["status"]["conditions"] if c["type"] == "Ready")
    since = datetime.now(UTC) - datetime.fromisoformat(ready["lastTransitionTime"])
    assert since.total_seconds() >= 10 and trusts_monitors("after-paced")
    cluster.helm("rollback", *pods.RELEASE)
    pods.await_rollout(cluster)
    await_pod("gpuhook")
    assert not trusts_monitors("paced-back")
    assert_bystanders_are_undisturbed(node)


@pytest.mark.ways("runc", "crio")  # the runtime has no part in it
def test_the_hook_outlasts_a_power_cut_without_our_pod(node, cluster):
    pods.delete(cluster, *BYSTANDERS)
    with our_pod_is("deleted", node, cluster):
        node.reboot()
        assert_each_job_has_exactly_its_gpu(node, "rebooted")
    wait_for(lambda: len(node.sh(f"ls {FOLDER} | grep copy-").split()) == 1)


def test_an_uninstall_leaves_a_working_node_as_it_was(node, cluster):
    node.order("allocate_by", "env")
    pods.start(cluster, {"stays": ONE_GPU})
    assert node.settings() != node.settings_at_first
    cluster.helm("uninstall", *pods.RELEASE)
    assert pods.run_job(cluster, "plain", {}) == ([], False)
    wait_for(lambda: not pods.ours(cluster), 100)
    assert node.settings() == node.settings_at_first
    assert (
        node.sh(f"ls -A {FOLDER}; ls {CTK} /var/lib/gpuhook/undo* 2>/dev/null", check=False) == ""
    )
    assert has_a_gpu(node, "stays") and pods.restarts(cluster)["stays"] == 0
    assert pods.run_job(cluster, "later", {}) == ([], False)


@pytest.mark.ways("2-runc")
def test_an_upgrade_from_the_chart_of_the_second_release(node, cluster):
    pods.delete(cluster, "stays")
    node.load("earlier.tar")
    earlier = real_files.release("0.2.0") / "charts/gpuhook"
    values = "--set=settings.cuda_compat=never"
    cluster.helm("install", *pods.RELEASE, earlier, values)
    pods.await_rollout(cluster)
    node.order("allocate_by", "markers")
    pods.start(cluster, {"earlier": ONE_GPU})
    assert has_a_gpu(node, "earlier")
    cluster.helm("upgrade", *pods.RELEASE, pods.CHART, "--reuse-values")
    pods.await_rollout(cluster)
    wait_for(lambda: len(pods.ours(cluster)) == 1, 100)
    assert has_a_gpu(node, "earlier") and pods.restarts(cluster)["earlier"] == 0
    assert "default/earlier" in pods.gpuhook(node, "status") and "never" in pods.gpuhook(
        node, "config"
    )
    assert_each_job_has_exactly_its_gpu(node, "from-earlier", ["markers", "env"])
    pods.delete(cluster, "earlier")
    cluster.helm("uninstall", *pods.RELEASE)
    wait_for(lambda: not pods.ours(cluster), 100)


@pytest.mark.ways("2-runc")
def test_a_node_whose_engine_cannot_take_our_settings_says_so(node, cluster):
    about = ["--namespace=gpuhook"]
    node.sh("mkdir -p /etc/containerd/conf.d; mount -o bind,ro /etc/containerd /etc/containerd")
    pods.install(cluster)
    pods.await_event(cluster, "NodeNotServed", "Read-only", "allocate by CDI", about=about)
    assert not pods.ours(cluster)[0]["status"]["containerStatuses"][0]["ready"]
    # This engine fails to start for as long as our drop-in is there.
    picky = "test ! -e /etc/containerd/conf.d/zz-gpuhook.toml || exit 1"
    node.sh(f"sed -i '2i [ $1 != restart ] || {picky}' /usr/local/bin/systemctl")
    node.sh("umount /etc/containerd")
    pods.await_event(cluster, "NodeNotServed", "did not come back", "undone", about=about)
    assert node.settings() == node.settings_at_first
    assert pods.run_job(cluster, "after-undo", {}) == ([], False)

    pods.install(cluster, "--set=engineHook=false")
    pods.await_rollout(cluster)
    assert_each_job_has_exactly_its_gpu(node, "by-nri")
    with our_pod_is("deleted", node, cluster):
        assert_each_job_has_exactly_its_gpu(node, "by-cdi-alone", ["cdi"])
        node.order("allocate_by", "env")
        pods.start(cluster, {"missed": ONE_GPU})
    pods.await_event(cluster, "GPUMissing", "kernel denies", about=["missed"])
    wait_for(lambda: has_a_gpu(node, "missed"))

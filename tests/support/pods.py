"""Pods of the tests' image, and gpuhook's chart, on a real cluster."""

from .container import open_minors
from .cri import IMAGE
from .node import CTK, PROBE
from .programs import PROJECT, wait_for

CHART = PROJECT / "charts/gpuhook"
RELEASE = ["--namespace=gpuhook", "gpuhook"]
ONE_GPU = {"resources": {"limits": {"nvidia.com/gpu": 1}}}


def pod(name, container, **more):
    container = {"name": "app", "image": IMAGE, "imagePullPolicy": "Never"} | container
    spec = {"hostNetwork": True, "terminationGracePeriodSeconds": 0, "containers": [container]}
    spec |= {"automountServiceAccountToken": False, "dnsPolicy": "Default"} | more
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def start(cluster, pods, **more):
    cluster.apply(*(pod(name, container, **more) for name, container in pods.items()))
    cluster.kubectl("wait", "--for=condition=Ready", "--timeout=120s", "pod", *pods)


def run_job(cluster, name, container, namespace="default"):
    """What it could open, and which libcuda it found. A Job that fails is not tried again."""
    script = f"{PROBE}; probe dlopen libcuda.so.1"
    template = pod("", container | {"command": ["sh", "-c", script]}, restartPolicy="Never")
    spec = {"backoffLimit": 0, "template": {"spec": template["spec"]}}
    about = {"name": name, "namespace": namespace}
    cluster.apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": about, "spec": spec})

    def phase():
        found = cluster.get("pods", "-n", namespace, f"--selector=job-name={name}")["items"]
        return found and found[0]["status"]["phase"] in ("Succeeded", "Failed") and found[0]

    status = wait_for(phase, 60)["status"]
    assert status["phase"] == "Succeeded", status
    *opened, library = cluster.kubectl("logs", "-n", namespace, f"job/{name}").stdout.splitlines()
    return open_minors(" ".join(opened)), library != "missing"


def delete(cluster, *names):
    cluster.kubectl("delete", "pod", "--grace-period=1", *names)


def restarts(cluster):
    """By pod, for those of the default namespace."""
    statuses = {p["metadata"]["name"]: p["status"] for p in cluster.get("pods")["items"]}
    return {
        name: s.get("containerStatuses", [{}])[0].get("restartCount")
        for name, s in statuses.items()
    }


def await_event(cluster, *words, about):
    """The line of `kubectl describe` that has all the words."""

    def line():
        lines = cluster.kubectl("describe", "pod", *about).stdout.splitlines()
        return next((line for line in lines if all(word in line for word in words)), None)

    return wait_for(line, 60)


def install(cluster, *options):
    options = (f"--set=cdiHookPaths={{{CTK}}}", *options)
    cluster.helm("upgrade", "--install", "--create-namespace", *RELEASE, CHART, *options)


def ours(cluster):
    return cluster.get("--namespace=gpuhook", "pods")["items"]


def await_rollout(cluster):
    cluster.kubectl("--namespace=gpuhook", "rollout", "status", "ds/gpuhook", "--timeout=120s")


def gpuhook(node, *words, check=True):
    """As each way in runs it on the node."""
    if not node.has_chart:
        return node.sh(" ".join(["gpuhook", *words]), check)
    words = ["--namespace=gpuhook", "exec", "ds/gpuhook", "--", "gpuhook", *words]
    return node.cluster.kubectl(*words, check=check).stdout

"""A real node: a kubelet with static pods and the static CPU policy, and a device plugin."""

import json
import os
import shutil
import ssl
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from device_plugin import FOLDER, Plugin
from support.container import open_minors, verdicts
from support.hosts import Nvml
from support.images import put
from support.programs import gpuhook, run, wait_for

from gpuhook import sim

IMAGE = "localhost/cuda:1"
PODS = Path("/etc/pods")
ROOT = Path("/")
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "systemd",
    "cpuCFSQuota": False,  # a first quota can panic an emulated kernel with two CPUs
    "cpuManagerPolicy": "static",
    "cpuManagerReconcilePeriod": "3s",
    "reservedSystemCPUs": "0",
    "staticPodPath": str(PODS),
    "makeIPTablesUtilChains": False,
    "evictionHard": {"memory.available": "1Mi"},
}
CONTAINERD_1 = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
SystemdCgroup = true
BinaryName = "{runtime}"
"""
CONTAINERD_2 = """version = 3
imports = ["/etc/containerd/conf.d/*.toml"]
[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = "{image}"
[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc.options]
SystemdCgroup = true
BinaryName = "{runtime}"
"""
CRIO = f"""[crio.image]
pause_image = "{IMAGE}"
pause_command = ""
[crio.runtime]
disable_hostport_mapping = true
pinns_path = "/payload/bin/pinns"
default_runtime = "crun"
[crio.runtime.runtimes.crun]
runtime_path = "/usr/bin/crun"
"""
ENGINES = {
    "containerd 1.7, runc, hook": ("/usr/bin/containerd", CONTAINERD_1, "runc"),
    "containerd 2, crun, shim": ("/opt/newer/usr/bin/containerd", CONTAINERD_2, "/usr/bin/crun"),
    "CRI-O, crun, hooks.d": ("/payload/bin/crio", CRIO, ""),
}


def daemon(name, *command):
    path = f"PATH={os.path.dirname(command[0])}:{os.environ['PATH']}"
    properties = [f"--property={p}" for p in ("Type=notify", "Delegate=yes", "TimeoutStartSec=200")]
    start = ["systemd-run", "--collect", f"--unit={name}", *properties, "-E", path, *command]
    failed = run(*start, timeout=200, check=False).returncode
    assert not failed, run("journalctl", "-u", name, "-n", "9", "-o", "cat").stdout


def start_engine(name, archive):
    program, config, runtime = ENGINES[name]
    if run("sh", "-c", f"{program} --version", check=False).returncode:
        pytest.skip(
            "set GPUHOOK_CRIO to a CRI-O binary" if "crio" in program else f"{program} does not run"
        )
    if "crio" in program:
        put(ROOT, "/etc/crio/crio.conf.d/10-test.conf", config)
        assert "nothing to change" in gpuhook("setup", "crio").stdout
        daemon("engine", program)
        return "/run/crio/crio.sock"
    put(ROOT, "/etc/containerd/config.toml", config.format(image=IMAGE, runtime=runtime))
    gpuhook("setup", "containerd")
    daemon("engine", program)
    run("ctr", "-n", "k8s.io", "images", "import", archive)
    return "/run/containerd/containerd.sock"


@pytest.fixture(scope="module")
def slices(host, host_nodes, nvml_library):
    """Two MIG devices on the last GPU, and their nodes."""
    nvml = Nvml(host, nvml_library)
    run("ip", "address", "add", "192.0.2.1/32", "dev", "lo")  # a node must have an address
    Path("/dev/nvidia-caps").mkdir()
    devices = {}
    for place, gi in enumerate((1, 2)):
        nvml.add_mig(11, place, gi, f"MIG-{gi}")
        devices[f"MIG-{gi}"] = ["/dev/nvidia11"]
        for minor in (sim.cap_minor(11, gi), sim.cap_minor(11, gi, 0)):
            devices[f"MIG-{gi}"].append(node := f"/dev/nvidia-caps/nvidia-cap{minor}")
            run("mknod", "-m", "666", node, "c", host.majors["nvidia-caps"], minor)
    return devices


@pytest.fixture(scope="module", params=ENGINES)
def node(request, host, archive, slices):
    """Starts the pods under each strategy, and yields nothing: the kubelet has the answers."""
    if not os.path.exists("/payload/bin/kubelet"):
        pytest.skip("the kubelet comes from conda-forge, and micromamba is not installed")
    socket = start_engine(request.param, archive)
    PODS.mkdir(exist_ok=True)
    put(
        ROOT,
        "/etc/kubelet.json",
        json.dumps(KUBELET | {"containerRuntimeEndpoint": f"unix://{socket}"}),
    )
    plugins = []
    try:
        # Not "kubelet": our units name that one, so systemd would keep it loaded.
        daemon("agent", "/payload/bin/kubelet", "--config=/etc/kubelet.json", "--node-ip=192.0.2.1")
        wait_for(lambda: os.path.exists(f"{FOLDER}/kubelet.sock"), 120)
        whole = {
            sim.uuid(index): [f"/dev/nvidia{minor}"] for index, minor in enumerate(host.minors[:11])
        }
        plugins += [Plugin("nvidia.com/gpu", whole), Plugin("nvidia.com/mig-1g", slices)]
        wait_for(
            lambda: (
                "MIG-2" in run("cat", f"{FOLDER}/kubelet_internal_checkpoint", check=False).stdout
            )
        )
        for strategy in ("markers", "specs"):
            for plugin in plugins:
                plugin.strategy = strategy
            start_pods(pods_of(strategy))
        for plugin in plugins:
            plugin.strategy = "markers"
        yield
    finally:
        print(run("journalctl", "-u", "agent", "-u", "engine", "-n", "25", "-o", "cat").stdout)
        shutil.rmtree(PODS)
        run("systemctl", "stop", "agent", "engine", "kubepods.slice", check=False, timeout=300)
        for plugin in plugins:
            plugin.stop()
        gpuhook("setup", "containerd", "--undo")
        run(
            "sh",
            "-c",
            "findmnt -lno TARGET | grep -E '^/(run/containerd|var/lib/kubelet)' | sort -r | "
            "xargs -r umount -l",
        )
        run("rm", "-rf", "/var/lib/kubelet", "/var/lib/containerd", "/run/containerd")


def pods_of(strategy):
    restricted = {
        "runAsUser": 1000,
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }
    pods = {
        "one": {"resources": {"limits": {"nvidia.com/gpu": 1}}},
        "two": {"resources": {"limits": {"nvidia.com/gpu": 2}}},
        "restricted": {
            "resources": {"limits": {"nvidia.com/gpu": 1}},
            "env": [{"name": "NVIDIA_GDRCOPY", "value": "enabled"}],
            "securityContext": restricted,
        },
        "mig": {"resources": {"limits": {"nvidia.com/mig-1g": 1}}},
    }
    return {f"{strategy}-{name}": pod for name, pod in pods.items()} | {"none": {}}


def kubelet(path, data=None):
    context = ssl.create_default_context(cafile="/var/lib/kubelet/pki/kubelet.crt")
    context.check_hostname, context.verify_flags = False, ssl.VERIFY_DEFAULT
    with urllib.request.urlopen(
        f"https://127.0.0.1:10250{path}", data, 120, context=context
    ) as reply:
        return reply.read().decode()


def start_pods(pods):
    for name, fields in pods.items():
        container = {"name": "app", "image": IMAGE, "imagePullPolicy": "Never"} | fields
        spec = {"hostNetwork": True, "terminationGracePeriodSeconds": 0, "containers": [container]}
        put(
            PODS,
            ".new",
            json.dumps(
                {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
            ),
        )
        os.rename(PODS / ".new", PODS / f"{name}.json")

    def running():
        listed = json.loads(kubelet("/pods"))["items"] or []
        assert not [pod["status"] for pod in listed if pod["status"]["phase"] == "Failed"]
        return sum(pod["status"]["phase"] == "Running" for pod in listed) == len(
            list(PODS.glob("*.json"))
        )

    wait_for(running, 400)


def execute(pod, command):
    return kubelet(f"/run/default/{pod}-guest/app?" + urllib.parse.urlencode({"cmd": command}), b"")


def minors(pod):
    return open_minors(
        execute(pod, "probe open " + " ".join(f"/probe/{minor:02}" for minor in range(12)))
    )


def test_pods_get_disjoint_gpus_whatever_their_image_says(node):
    sets = [
        minors(f"{strategy}-{name}") for strategy in ("markers", "specs") for name in ("one", "two")
    ]
    assert [len(found) for found in sets] == [1, 2, 1, 2]
    assert len({minor for found in sets for minor in found}) == 6
    assert minors("none") == []
    libraries = [
        execute(pod, "probe dlopen libcuda.so.1") for pod in ("markers-one", "specs-one", "none")
    ]
    assert ["gpuhook" in path for path in libraries] == [True, True, False]


def test_a_restricted_pod_opens_gdrdrv(node):
    for strategy in ("markers", "specs"):
        assert verdicts(execute(f"{strategy}-restricted", "probe open /dev/gdrdrv")) == [True]


def test_grants_outlast_the_cpu_manager_and_a_reload(node):
    def cpus(pod):
        return execute(pod, "grep Cpus_allowed_list /proc/self/status").split()[-1]

    assert cpus("markers-mig") == "0-1"
    start_pods(
        {
            "guaranteed": {
                "resources": {"limits": {"cpu": 1, "memory": "200Mi", "nvidia.com/gpu": 1}}
            }
        }
    )
    wait_for(
        lambda: (
            [cpus(pod) for pod in ("guaranteed", "markers-mig", "specs-mig")] == ["1", "0", "0"]
        ),
        200,
    )
    run("systemctl", "daemon-reload")
    listed = json.loads(gpuhook("status", "--json").stdout)["containers"]
    for entry in listed:  # a sibling in each pod's slice, for the reload to take effect
        path = Path(f"/proc/{entry['pid']}/cgroup").read_text().strip().split("/")
        run(
            "systemd-run",
            "--quiet",
            "--scope",
            f"--slice={[p for p in path if p.endswith('.slice')][-1]}",
            "true",
        )
    assert len(listed) == 9 and "holds" in gpuhook("status").stdout
    for entry in listed:
        pod = entry["pod"].removeprefix("default/").removesuffix("-guest")
        assert all(verdicts(execute(pod, "probe open " + " ".join(entry["devices"])))), pod
    assert len(minors("guaranteed")) == 1
    caps = [
        set(execute(f"{strategy}-mig", "ls /dev/nvidia-caps").split())
        for strategy in ("markers", "specs")
    ]
    assert [len(names) for names in caps] == [2, 2] and not caps[0] & caps[1]

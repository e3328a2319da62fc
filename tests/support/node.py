"""A QEMU guest as the node of a cluster: systemd, an engine, and a kubelet."""

import json
import os
import shlex
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from . import control_plane, guests
from .container import open_minors
from .control_plane import NODE, OURS, PODS, TAP
from .cri import IMAGE
from .packages import dist
from .programs import PROJECT, TESTS, wait_for

AGENTS_PORT = 7000
PLUGINS_SOCKET = "/var/lib/kubelet/device-plugins/kubelet.sock"
BOOT = f"""set -e
device=$(ls /sys/class/net | grep ^e)
ip address add {NODE}/24 dev $device
ip link set $device up
ip route add default via {OURS}
sysctl -qw net.ipv4.ip_forward=1
modprobe -a overlay veth
echo >/proc/sys/kernel/modprobe # else each open() of a node without a driver runs it
PYTHONPATH=/payload/tests:/payload/src HOME=/root python3 /payload/tests/guest/agent.py
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "systemd",
    "cpuCFSQuota": False,  # a first quota can panic an emulated kernel with two CPUs
    "cpuManagerPolicy": "static",
    "cpuManagerReconcilePeriod": "3s",
    "crashLoopBackOff": {"maxContainerRestartPeriod": "10s"},
    "featureGates": {"KubeletCrashLoopBackOffMax": True},
    "reservedSystemCPUs": "0",
    "makeIPTablesUtilChains": False,
    "evictionHard": {"memory.available": "1Mi"},
}
ADDRESSES = {"type": "host-local", "subnet": PODS, "routes": [{"dst": "0.0.0.0/0"}]}
NETWORK = {"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ADDRESSES}]}
RUNTIME = """
[plugins."{plugin}".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."{plugin}".containerd.runtimes.runc.options]
SystemdCgroup = true
BinaryName = "{{runtime}}"
"""
CONTAINERD_1 = f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
""" + RUNTIME.format(plugin="io.containerd.grpc.v1.cri")
CONTAINERD_2 = f"""version = 3
imports = ["/etc/containerd/conf.d/*.toml"]
[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = "{IMAGE}"
""" + RUNTIME.format(plugin="io.containerd.cri.v1.runtime")
CRIO = f"""[crio.image]
pause_image = "{IMAGE}"
pause_command = ""
[crio.runtime]
disable_hostport_mapping = true
pinns_path = "/payload/pinns"
default_runtime = "crun"
[crio.runtime.runtimes.crun]
runtime_path = "{{runtime}}"
"""
ENGINES = {
    "containerd1": ("/usr/bin/containerd", "/etc/containerd/config.toml", CONTAINERD_1),
    "containerd2": ("/opt/newer/usr/bin/containerd", "/etc/containerd/config.toml", CONTAINERD_2),
    "crio": ("/payload/crio", "/etc/crio/crio.conf.d/10-test.conf", CRIO),
}
RUNTIMES = {
    "runc": "/usr/sbin/runc",
    "newrunc": "/opt/newer/usr/sbin/runc",
    "crun": "/usr/bin/crun",
}
PROBE = "probe open " + " ".join(f"/probe/{minor}" for minor in range(12))


def gather_payload(payload, archive, nvml_library):
    for source in (TESTS, PROJECT / "src"):
        shutil.copytree(source, payload / source.name, ignore=shutil.ignore_patterns("__pycache__"))
    files = [archive, nvml_library, control_plane.kubernetes() / "kubelet"]
    files += [*dist().glob("*.oci.tar"), *dist().glob("*.deb")]
    if crio := os.environ.get("GPUHOOK_CRIO"):
        files += [crio, Path(crio).with_name("pinns")]
    for path in files:
        shutil.copy(path, payload)


class Node:
    latest = None  # for the report of a failure

    def __init__(self, cluster, engine, runtime):
        self.cluster, self.engine, self.runtime = cluster, engine, runtime
        self.program = ENGINES[engine][0]
        self.has_chart = False
        Node.latest = self

    def order(self, name, argument):
        with socket.create_connection((NODE, AGENTS_PORT), 3) as agent:
            agent.settimeout(400)
            agent.sendall(json.dumps([name, argument]).encode() + b"\n")
            return json.loads(agent.makefile().read())

    def sh(self, script, check=True):
        status, output = self.order("sh", script)
        assert not (check and status), f"{script}: {output}"
        return output

    def put(self, path, text):
        self.sh(f"mkdir -p {os.path.dirname(path)}; printf %s {shlex.quote(text)} >{path}")

    def boot_id(self):
        try:
            return self.sh("cat /proc/sys/kernel/random/boot_id")
        except OSError, ValueError:
            return None

    def configure(self):
        _, path, text = ENGINES[self.engine]
        self.put(path, text.format(runtime=RUNTIMES[self.runtime]))
        self.put("/etc/cni/net.d/00-pods.conflist", json.dumps(NETWORK))
        self.sh("mkdir -p /opt/cni; ln -s /usr/lib/cni /opt/cni/bin")
        name = "crio" if self.engine == "crio" else "containerd"
        endpoint = {"containerRuntimeEndpoint": f"unix:///run/{name}/{name}.sock"}
        self.put("/etc/kubelet.json", json.dumps(KUBELET | endpoint))
        self.put("/etc/kubeconfig", self.cluster.kubeconfig("system:node:guest"))

    def daemon(self, name, *command):
        traits = "Type=notify Delegate=yes TimeoutStartSec=200 KillMode=process Restart=always"
        options = " ".join(f"-p {trait}" for trait in traits.split())
        path = f"PATH={os.path.dirname(command[0])}:$PATH"
        start = f"systemd-run --collect --unit={name} {options} -E {path} {shlex.join(command)}"
        self.sh(f"{start} || ! journalctl -u {name} -n 9 -o cat")

    def load(self, pattern):
        load = "podman load -i" if self.engine == "crio" else "ctr -n k8s.io images import"
        self.sh(f"{load} /payload/{pattern}")

    def start_kubelet(self):
        # Not "kubelet": our units name that one, so systemd would keep it loaded.
        files = ["--config=/etc/kubelet.json", "--kubeconfig=/etc/kubeconfig"]
        self.sh(f"rm -f {PLUGINS_SOCKET}")
        self.daemon("agent", "/payload/kubelet", *files, f"--node-ip={NODE}")

    def start_plugins(self):
        """Not before the kubelet has cleared their folder."""
        self.sh(f"until [ -e {PLUGINS_SOCKET} ]; do sleep 1; done")
        self.order("allocate_by", "markers")
        wait_for(lambda: "nvidia.com/mig-1g" in str(self.cluster.get("nodes")), 120)

    def reboot(self):
        """As by a power cut, once the disks are written."""
        before = self.boot_id()
        self.sh("sync; systemd-run --on-active=1 --timer-property=AccuracySec=1ms reboot -ff")
        wait_for(lambda: self.boot_id() not in (None, before), 300)
        self.daemon("engine", self.program)
        self.start_kubelet()
        self.start_plugins()

    def execute(self, pod, command, check=True):
        words = ["exec", pod, "--", *command.split()]
        return self.cluster.kubectl(*words, check=check).stdout

    def minors(self, pod):
        return open_minors(self.execute(pod, PROBE))

    def troubles(self):
        events = self.cluster.kubectl("get", "events", "-A", "--field-selector=type=Warning").stdout
        pods = self.cluster.kubectl("get", "pods", "-A").stdout
        logs = "journalctl -u agent -u engine -n 12 -o cat; tail -n 12 /var/log/gpuhook.log"
        return f"{pods}{events[-4000:]}{self.sh(f'({logs}) | cut -c-400', check=False)}"


@contextmanager
def booted(cluster, engine, runtime, disk):
    vmlinuz = max((guests.image() / "root/boot").glob("vmlinuz-6.12.*"))
    command = guests.qemu("node", vmlinuz, "selinux=0", [guests.image() / "root.img", disk], 2)
    command += ["-nic", f"tap,ifname={TAP},script=no,downscript=no,model=virtio-net-pci"]
    with (
        guests.console("agent").open("w") as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log) as qemu,
    ):
        try:
            node = Node(cluster, engine, runtime)
            wait_for(node.boot_id, 300)
            yield node
        finally:
            qemu.kill()

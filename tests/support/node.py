"""The node of a cluster: an engine and a kubelet, in namespaces of their own on this machine."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from gpuhook.apply.cgroup.group import MOUNT as CGROUPS
from gpuhook.apply.cgroup.group import is_unified

from . import control_plane, cri, real_files
from .container import open_minors
from .control_plane import OURS, PODS
from .cri import IMAGE
from .packages import dist, one, second_release
from .programs import PROJECT, TESTS, children, wait_for

AGENT = ("127.0.0.1", 7000)
CTK = "/usr/bin/nvidia-ctk"
PLUGINS_SOCKET = "/var/lib/kubelet/device-plugins/kubelet.sock"
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "crashLoopBackOff": {"maxContainerRestartPeriod": "2s"},
    "featureGates": {"KubeletCrashLoopBackOffMax": True},
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
    "failSwapOn": False,
    # These keep it from changing the machine.
    "protectKernelDefaults": True,
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
}
ADDRESSES = {"type": "host-local", "subnet": PODS, "routes": [{"dst": "0.0.0.0/0"}]}
NETWORK = {"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ADDRESSES}]}
RUNTIME = """[{0}.containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[{0}.containerd.runtimes.runc.options]
BinaryName = "{{runtime}}"
"""
V2 = 'plugins."io.containerd.grpc.v1.cri"'
CONTAINERD_1 = f'version = 2\n[{V2}]\nsandbox_image = "{IMAGE}"\n{cri.PLAIN}{RUNTIME.format(V2)}'
CONTAINERD_2 = f"""version = 3
imports = ["/etc/containerd/conf.d/*.toml"]
{cri.CRI_3}{RUNTIME.format(cri.V3)}"""
CRIO = f"""[crio.image]
pause_image = "{IMAGE}"
pause_command = ""
[crio.runtime]
cgroup_manager = "cgroupfs"
conmon_cgroup = "pod"
apparmor_profile = "unconfined"
disable_hostport_mapping = true
pinns_path = "/payload/pinns"
default_runtime = "{{name}}"
[crio.runtime.runtimes.{{name}}]
runtime_path = "{{runtime}}"
monitor_cgroup = "pod"
"""
ENGINES = {
    "containerd1": ("/usr/bin/containerd", "/etc/containerd/config.toml", CONTAINERD_1),
    "containerd2": ("/payload/newer/containerd", "/etc/containerd/config.toml", CONTAINERD_2),
    "crio": ("/payload/crio", "/etc/crio/crio.conf.d/10-test.conf", CRIO),
}
# Takes from each config.json what a sandboxed machine or Debian 12's crun would refuse.
WRAPPER = """#!/bin/sh
for word; do
    case $last in
    --bundle | -b) {python} -IS /payload/tame.py "$word/config.json" ;;
    --process) sed -i 's/"CAP_SYS_RESOURCE",//g' "$word" ;;
    esac
    last=$word
done
exec {runtime} "$@"
"""
TAME = """import json, sys
config = json.load(open(sys.argv[1])) | {"ociVersion": "1.0.2"}
config["process"].pop("oomScoreAdj", None)
for key in ("hugepageLimits", "pids"):
    config["linux"].get("resources", {}).pop(key, None)
for names in config["process"].get("capabilities", {}).values():
    names[:] = [name for name in names if name != "CAP_SYS_RESOURCE"]
json.dump(config, open(sys.argv[1], "w"))
"""
# As a service manager would, it starts the daemon again whenever that ends.
KEEP = 'while :; do "$@" & echo $! >/run/$0.pid; wait $!; sleep 1; done >>/var/log/$0.log 2>&1'
# The two calls that restart the engine. guest/test_engines.py has the real systemd answer them.
SYSTEMCTL = """#!/bin/sh
case $1 in
show) echo process ;;
restart) echo >>/var/log/restarts; kill $(cat /run/engine.pid); sleep 3; pgrep -x containerd ;;
esac
"""
PROBE = "probe open " + " ".join(f"/probe/{minor}" for minor in range(12))


def gather_payload(payload, archive, nvml_library):
    files = [archive, nvml_library, *dist().glob("*.oci.tar"), *dist().glob("*.deb")]
    if crio := os.environ.get("GPUHOOK_CRIO"):
        files += [crio, Path(crio).with_name("pinns")]
    for path in files:
        shutil.copy(path, payload)
    shutil.copy(one(second_release(), "*.oci.tar"), payload / "earlier.tar")
    (payload / "kubelet").symlink_to(control_plane.kubernetes() / "kubelet")
    (payload / "newer").symlink_to(real_files.need("engines") / "usr/bin")
    (payload / "tame.py").write_text(TAME)
    newer_runc = control_plane.programs("runc", "runc", "libseccomp") / "runc"
    for name, runtime in {"runc": newer_runc, "crun": shutil.which("crun")}.items():
        (payload / name).write_text(WRAPPER.format(python=sys.executable, runtime=runtime))
        (payload / name).chmod(0o755)


class Node:
    latest = None  # for the report of a failure

    def __init__(self, cluster, engine, runtime, payload):
        self.cluster, self.engine, self.runtime = cluster, engine, runtime
        self.name = engine.rstrip("12")
        self.folder = cluster.folder / "node"
        shutil.copytree(payload, self.folder / "upper/payload", symlinks=True)
        self.has_chart = False
        # As on OpenShift with kubens.service, and with a kubelet's --root-dir.
        self.is_unusual = (engine, runtime) == ("containerd2", "crun")
        self.enter = []
        Node.latest = self

    def boot(self):
        tops = [Path(CGROUPS)] if is_unified() else Path(CGROUPS).glob("*")
        self.cgroups = {top.resolve() / f"gpuhook-node-{os.getpid()}" for top in tops}
        for group in self.cgroups:
            group.mkdir()
            for name in ("cpuset.cpus", "cpuset.mems"):
                if (group / name).exists() and (group.parent / name).exists():
                    (group / name).write_text((group.parent / name).read_text())
        # On v2 only the node's own process 1 may stay there, so the outer `unshare` does not join.
        join = "".join(f"echo 0 >{group}/cgroup.procs; " for group in self.cgroups)
        shared = [PROJECT, real_files.CACHE, os.path.realpath(sys.base_prefix)]
        init = [TESTS / "cluster/boot-node", self.folder, sys.executable, *shared]
        apart = ["unshare", "--pid", "--kill-child", "sh", "-c"]
        apart += [f'{join}exec unshare --mount --uts --ipc --cgroup "$@"', "-"]
        self.init = subprocess.Popen([*apart, *init], stdin=subprocess.DEVNULL)
        wait_for(lambda: self.init.poll() is not None or self.is_up(), 30)
        assert self.init.poll() is None, "the node did not boot"

    def pid(self):
        (pid,) = children(self.init.pid)
        return pid

    def cut_power(self):
        self.init.kill()
        self.init.wait()

        def removed():
            for group in self.cgroups:
                for folder, _, _ in os.walk(group, topdown=False):
                    try:
                        os.rmdir(folder)
                    except OSError:
                        return False
            return True

        wait_for(removed, 30)

    def order(self, name, argument):
        with socket.create_connection(AGENT, 3) as agent:
            agent.settimeout(400)
            agent.sendall(json.dumps([name, argument]).encode() + b"\n")
            return json.loads(agent.makefile().read())

    def sh(self, script, check=True):
        status, output = self.order("sh", script)
        assert not (check and status), f"{script}: {output}"
        return output

    def put(self, path, text):
        self.sh(f"mkdir -p {os.path.dirname(path)}; printf %s {shlex.quote(text)} >{path}")

    def is_up(self):
        try:
            return self.sh("echo up")
        except OSError, ValueError:
            return None

    def configure(self):
        _, path, text = ENGINES[self.engine]
        self.put(path, text.format(name=self.runtime, runtime=f"/payload/{self.runtime}"))
        self.put("/etc/cni/net.d/00-pods.conflist", json.dumps(NETWORK))
        self.sh("mkdir -p /opt/cni; ln -sfn /usr/lib/cni /opt/cni/bin")
        endpoint = {"containerRuntimeEndpoint": f"unix:///run/{self.name}/{self.name}.sock"}
        self.put("/etc/kubelet.json", json.dumps(KUBELET | endpoint))
        self.put("/usr/local/bin/systemctl", SYSTEMCTL)
        self.sh("chmod +x /usr/local/bin/systemctl")
        self.put("/etc/kubeconfig", self.cluster.kubeconfig("system:node:node"))

    def settings(self):
        folders = "/etc/containerd /etc/crio /etc/containers/oci /usr/share/containers/oci"
        return self.sh(f"find {folders} -type f -exec md5sum {{}} + 2>/dev/null | sort")

    def daemon(self, name, *command):
        kept = shlex.join([*self.enter, "sh", "-c", KEEP, name, *command])
        self.sh(f"PATH={os.path.dirname(command[0])}:$PATH setsid {kept} >&- 2>&- &")

    def start_engine(self):
        if self.is_unusual and self.has_chart:  # the driver's mount is only among the engine's
            keeper = "unshare --mount sh -c 'mount --make-rshared /; exec sleep inf' >&- 2>&- &"
            pid = self.sh(f"{keeper} echo $!; sleep 1; umount /run/nvidia/driver").strip()
            self.enter = ["nsenter", "--mount", f"--target={pid}"]
        self.daemon("engine", ENGINES[self.engine][0])
        wait_for(lambda: not self.order("sh", f"test -S /run/{self.name}/{self.name}.sock")[0], 30)

    def load(self, pattern):
        load = "podman load -i" if self.engine == "crio" else "ctr -n k8s.io images import"
        self.sh(f"{load} /payload/{pattern}")

    def start_kubelet(self):
        files = ["--config=/etc/kubelet.json", "--kubeconfig=/etc/kubeconfig"]
        files += ["--root-dir=/var/lib/cni/elsewhere"] * self.is_unusual
        self.sh(f"rm -f {PLUGINS_SOCKET}")
        self.daemon("kubelet", "/payload/kubelet", *files, f"--node-ip={OURS}")

    def start_plugins(self):
        """Not before the kubelet has cleared their folder."""
        wait_for(lambda: not self.order("sh", f"test -S {PLUGINS_SOCKET}")[0], 40)
        self.order("allocate_by", "markers")
        wait_for(lambda: "nvidia.com/gpu.shared" in str(self.cluster.get("nodes")), 60)

    def reboot(self):
        self.cut_power()
        self.boot()
        self.start_engine()
        self.start_kubelet()
        self.start_plugins()

    def execute(self, pod, command, check=True):
        words = ["exec", pod, "--", *command.split()]
        return self.cluster.kubectl(*words, check=check).stdout

    def minors(self, pod):
        return open_minors(self.execute(pod, PROBE))

    def troubles(self):
        events = self.cluster.kubectl("get", "events", "-A", "--field-selector=type=Warning").stdout
        pods = self.cluster.kubectl(
            "get", "pods", "-A", "--field-selector=status.phase!=Succeeded"
        ).stdout
        logs = (
            "cd /var/log; tail -n 4 engine.log kubelet.log; tail -n 5 gpuhook.log pods/gpuhook*/*/*"
        )
        return f"{pods}{events[-2500:]}{self.sh(f'({logs}) | cut -c-400', check=False)}"

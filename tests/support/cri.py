"""Real engines in this mount namespace, and just enough of a CRI client to act as their kubelet."""

import hashlib
import io
import itertools
import json
import os
import subprocess
import tarfile
from contextlib import contextmanager
from pathlib import Path

import grpc

from support.container import open_minors
from support.programs import run, wait_for

IMAGE = "localhost/cuda:1"
MARKERS = "/var/run/nvidia-container-devices"
PROBE = ["probe", "open", *(f"/probe/{minor}" for minor in range(4))]
CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
V3 = 'plugins."io.containerd.cri.v1.runtime"'
# What this machine needs. The plugin `opt` would write to /opt.
TOP = 'disabled_plugins = ["io.containerd.internal.v1.opt"]\n'
PLAIN = (
    "restrict_oom_score_adj = true\ndisable_apparmor = true\ndisable_hugetlb_controller = true\n"
)
CRI_3 = f'[plugins."io.containerd.cri.v1.images".pinned_images]\nsandbox = "{IMAGE}"\n'
CRI_3 += f"[{V3}]\n{PLAIN}"
_numbers = itertools.count()


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, *parts):
    """One protobuf field: a number, or else text and messages."""
    if parts and isinstance(parts[0], int):
        return varint(number << 3) + varint(parts[0])
    body = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    return varint(number << 3 | 2) + varint(len(body)) + body


MAPPING = field(1, 1000000) + field(3, 65536)


def namespace_options(users, host_pid):
    return field(2, 1 + host_pid) + (
        field(5, field(2, MAPPING), field(3, MAPPING)) if users else field(1, 2)
    )


def fields(message):
    """A message's values by field number."""
    found, stream = {}, io.BytesIO(message)

    def number():
        byte = stream.read(1)[0]
        return byte if byte < 128 else byte - 128 + (number() << 7)

    while stream.tell() < len(message):
        key, value = number(), number()
        found.setdefault(key >> 3, []).append(stream.read(value) if key & 7 == 2 else value)
    return found


def write_archive(rootfs, path, wish="all"):
    """The image as `docker save` would write it, with a node for each GPU, and asking for all."""
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        tar.add(rootfs, ".")
        for minor in range(12):
            node = tarfile.TarInfo(f"probe/{minor}")
            node.type, node.mode, node.devmajor, node.devminor = tarfile.CHRTYPE, 0o666, 195, minor
            tar.addfile(node)
    settings = {
        "Env": ["PATH=/usr/bin", *[f"NVIDIA_VISIBLE_DEVICES={wish}"] * bool(wish)],
        "Cmd": ["sleep", "9999"],
    }
    digest = "sha256:" + hashlib.sha256(layer.getvalue()).hexdigest()
    machine = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    config = {"architecture": machine, "os": "linux", "config": settings}
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    with tarfile.open(path, "w") as tar:
        for name, data in {
            "layer.tar": layer.getvalue(),
            "config.json": json.dumps(
                config | {"rootfs": {"type": "layers", "diff_ids": [digest]}}
            ).encode(),
            "manifest.json": json.dumps(manifest).encode(),
        }.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


@contextmanager
def daemon(command, is_ready, programs=()):
    """`programs` are folders that come first on its PATH."""
    env = os.environ | {"PATH": ":".join([*map(str, programs), os.environ["PATH"]])}
    log = Path(f"/run/{Path(command[0]).name}.log")
    with (
        log.open("a") as output,
        subprocess.Popen(command, env=env, stdout=output, stderr=output) as process,
    ):
        try:
            wait_for(lambda: process.poll() is not None or is_ready(), 20)
            assert process.poll() is None, log.read_text()[-2000:]
            yield process
        finally:
            process.terminate()


class Cri:
    def __init__(self, socket=CONTAINERD_SOCKET):
        self.socket = socket
        self.channel = None
        self.pods = []

    def call(self, name, *parts):
        self.channel = self.channel or grpc.insecure_channel(f"unix://{self.socket}")
        method = self.channel.unary_unary(f"/runtime.v1.RuntimeService/{name}")
        return fields(method(b"".join(parts), timeout=60))

    def answers(self):
        try:
            return os.path.exists(self.socket) and self.call("ListPodSandbox") is not None
        except grpc.RpcError:
            self.channel = self.channel.close()
            return False

    def pod(
        self,
        namespace="default",
        handler="",
        privileged=False,
        parent="/",
        users=False,
        host_pid=False,
    ):
        """On the host's network, unless it has `users` of its own. Returns its id and config."""
        name = f"pod-{os.getpid()}-{next(_numbers)}"
        security = field(1, namespace_options(users, host_pid)) + field(6, int(privileged))
        config = field(1, field(1, name), field(2, name), field(3, namespace))
        config += field(8, field(1, parent), field(2, security))
        (pod,) = self.call("RunPodSandbox", field(1, config), field(2, handler))[1]
        self.pods.append(pod)
        return pod, config

    def create(
        self,
        *markers,
        pod=None,
        env=(),
        devices=(),
        privileged=False,
        more=b"",
        users=False,
        host_pid=False,
    ):
        pod, pod_config = pod or self.pod(privileged=privileged)
        config = field(1, field(1, f"app-{next(_numbers)}")) + field(2, field(1, IMAGE)) + more
        for entry in env:
            config += field(6, *map(field, (1, 2), entry.split("=", 1)))
        mapped = field(6, MAPPING) + field(7, MAPPING) if users else b""  # as the kubelet has it
        for name in markers:
            config += field(7, field(1, f"{MARKERS}/{name}"), field(2, "/dev/null"), mapped)
        for path in devices:
            config += field(8, field(1, path), field(2, path), field(3, "rw"))
        masked = b"" if privileged else field(13, "/proc/kcore")
        namespaces = field(3, namespace_options(users, host_pid))
        config += field(15, field(1), field(2, field(2, int(privileged)), namespaces, masked))
        return self.call("CreateContainer", field(1, pod), field(2, config), field(3, pod_config))[
            1
        ][0]

    def start(self, *markers, **traits):
        container = self.create(*markers, **traits)
        self.call("StartContainer", field(1, container))
        return container

    def execute(self, container, *command):
        answer = self.call("ExecSync", field(1, container), *(field(2, w) for w in command))
        return b"".join(answer.get(1, []) + answer.get(2, [])).decode().strip()

    def minors(self, container):
        return open_minors(self.execute(container, *PROBE))

    def update(self, container):
        self.call("UpdateContainerResources", field(1, container), field(2, field(3, 512)))

    def remove_pod(self):
        """The latest."""
        for verb in ("Stop", "Remove"):
            self.call(f"{verb}PodSandbox", field(1, self.pods[-1]))
        self.pods.pop()

    def remove_pods(self):
        while self.pods:
            self.remove_pod()


@contextmanager
def containerd(folder, archive, *options, own_network=False, socket=CONTAINERD_SOCKET):
    """The containerd in `folder`, with the image in its store."""
    cri, ctr = Cri(socket), [f"{folder}/ctr", f"--address={socket}", "--namespace=k8s.io", "images"]
    with daemon(
        [
            *["unshare", "--net"] * own_network,
            f"{folder}/containerd",
            "--root=/run/containerd-root",
            *options,
        ],
        cri.answers,
        [folder],
    ) as cri.process:
        run(*ctr, "import", archive)
        run(*ctr, "label", IMAGE, "seen=yes")
        try:
            yield cri
        finally:
            cri.remove_pods()


@contextmanager
def dockerd(folder, archive, *options, program=None):
    """Yields a function that runs the docker command."""

    def docker(*words, **more):
        return run(folder / "bin/docker", *words, env={"DOCKER_CONFIG": "/run/docker-cli"}, **more)

    plain = ["--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"]
    plain += ["--cgroup-parent=/", "--storage-driver=vfs", "--userland-proxy-path=/bin/true"]
    # With a containerd of our own: the one that dockerd would start writes to /opt.
    settings = Path("/run/for-docker.toml")
    off = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
    settings.write_text(f'version = 2\nroot = "/run/containerd-root"\ndisabled_plugins = {off}')
    plain.append(f"--containerd={CONTAINERD_SOCKET}")
    with (
        daemon(["containerd", "--config", settings], Path(CONTAINERD_SOCKET).exists),
        daemon(
            ["unshare", "--net", program or folder / "sbin/dockerd", *plain, *options],
            lambda: not docker("info", check=False).returncode,
        ),
    ):
        docker("load", "-i", archive)
        try:
            yield docker
        finally:
            docker("kill", *docker("ps", "-q").stdout.split(), check=False)

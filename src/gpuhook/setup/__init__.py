"""Container engines: how each is told of gpuhook, and whether it has been."""

import errno
import socket
from pathlib import Path

from ..base.programs import which
from . import containerd, docker, hooks_d
from .documents import Root
from .facts import Survey, running

PROGRAMS = {"crio": "crio", "podman": "podman", "containerd": "containerd", "docker": "dockerd"}
# For a daemon in a mount namespace of its own. To connect to Docker's would start it.
SOCKETS = {
    "crio": ["/run/crio/crio.sock"],
    "containerd": ["/run/containerd/containerd.sock", "/run/k3s/containerd/containerd.sock"],
    "docker": ["/run/docker/metrics.sock"],
}
AFTERWARDS = {
    "crio": "Restart CRI-O: systemctl restart crio",
    "podman": "Nothing needs a restart, except a running podman.service.",
    "containerd": "Restart containerd: systemctl restart containerd (or k3s, or rke2)",
    "docker": "Restart Docker: systemctl restart docker",
}
SETTINGS = (
    "etc/crio/**/*.conf",
    "etc/containers/containers.conf*",
    "etc/containers/containers.conf.d/*.conf",
    "etc/containers/oci/hooks.d/*.json",
    "etc/containerd/**/*.toml",
    "etc/containerd/*.json",
    "var/lib/rancher/*/agent/etc/containerd/**/*.toml*",
    "etc/docker/daemon.json",
    "etc/cdi/*",
    "run/cdi/*",
)


def installed() -> list[str]:
    found = [engine for engine, program in PROGRAMS.items() if which(program) or running(program)]
    embedded = any(Path(path).exists() for path in containerd.GENERATED)
    return list(dict.fromkeys(found + ["containerd"] * embedded))


def is_in_use(engine: str) -> bool:
    if engine == "podman":  # it has no daemon, but each container has a monitor
        return any("libpod" in " ".join(words) for words in running("conmon"))
    return bool(running(PROGRAMS[engine])) or any(map(_answers, SOCKETS.get(engine, ())))


def _answers(path: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        return probe.connect_ex(path) in (0, errno.EAGAIN, errno.EACCES)


def settings_naming(word: str, root: Path) -> list[Path]:
    paths = {path for pattern in SETTINGS for path in root.glob(pattern) if path.is_file()}
    return sorted(path for path in paths if word.encode() in path.read_bytes())


def survey(engine: str, root: Root) -> Survey | None:
    """None for a containerd that serves only Docker."""
    if engine in hooks_d.LAYOUTS:
        return hooks_d.survey(engine, root)
    return containerd.survey(root) if engine == "containerd" else docker.survey(root)

"""Container engines: how each is told of gpuhook, and whether it has been."""

from pathlib import Path

from ...base.programs import which
from . import containerd, docker, hooks_d
from .documents import Root
from .facts import Survey

PROGRAMS = {"crio": "crio", "podman": "podman", "containerd": "containerd", "docker": "dockerd"}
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
    found = [engine for engine, program in PROGRAMS.items() if which(program)]
    embedded = any(Path(path).exists() for path in containerd.GENERATED)
    return list(dict.fromkeys(found + ["containerd"] * embedded))


def settings_naming(word: str, root: Path) -> list[Path]:
    paths = {path for pattern in SETTINGS for path in root.glob(pattern) if path.is_file()}
    return sorted(path for path in paths if word.encode() in path.read_bytes())


def survey(engine: str, root: Root) -> Survey | None:
    """None for a containerd that serves only Docker."""
    if engine in hooks_d.LAYOUTS:
        return hooks_d.survey(engine, root)
    return containerd.survey(root) if engine == "containerd" else docker.survey(root)

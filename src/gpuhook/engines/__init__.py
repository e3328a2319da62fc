"""Container engines: how each is told of gpuhook, and whether it has been."""

from pathlib import Path

from ..installation import which

PROGRAMS = {"crio": "crio", "podman": "podman", "containerd": "containerd", "docker": "dockerd"}
AFTERWARDS = {
    "crio": "Restart CRI-O: systemctl restart crio",
    "podman": "Nothing needs a restart, except a running podman.service.",
    "containerd": "Restart containerd: systemctl restart containerd",
    "docker": "Restart Docker: systemctl restart docker",
}
SETTINGS = (
    "etc/crio/**/*.conf",
    "etc/containers/containers.conf*",
    "etc/containers/containers.conf.d/*.conf",
    "etc/containers/oci/hooks.d/*.json",
    "etc/containerd/**/*.toml",
    "etc/containerd/*.json",
    "etc/docker/daemon.json",
    "etc/cdi/*",
    "run/cdi/*",
)


def installed() -> list[str]:
    return [engine for engine, program in PROGRAMS.items() if which(program)]


def settings_naming(word: str, root: Path) -> list[Path]:
    paths = {path for pattern in SETTINGS for path in root.glob(pattern) if path.is_file()}
    return sorted(path for path in paths if word.encode() in path.read_bytes())

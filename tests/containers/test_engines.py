"""Real engines call the hook. The guest has more of them, under systemd."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.container import open_minors
from support.hosts import add_amd
from support.images import put
from support.programs import HOOK, SHIM, gpuhook, log, run, wait_for

from gpuhook.base.linux.mounts import mounted

MARKER = "/var/run/nvidia-container-devices"
PODMAN_SETTINGS = """[containers]
pids_limit = 0
[engine]
lock_type = "file"
events_logger = "none"
hooks_dir = ["/run/hooks.d"]
[network]
network_config_dir = "/run/p/net"
"""


@pytest.fixture
def subject(make):
    """A rootfs, and a command that prints what it can open."""
    container = make()
    nodes = [container.node(195, minor) for minor in range(4)]
    return container, ["/bin/probe", "open", *nodes]


@pytest.fixture
def podman(host, subject):
    if not shutil.which("podman"):
        pytest.skip("podman is not installed")
    container, probe = subject
    state = ["--root=/run/p/root", "--runroot=/run/p/run", "--tmpdir=/run/p/tmp"]
    plain = ["--storage-driver=vfs", "--cgroup-manager=cgroupfs", "--runtime=runc"]
    # Podman's default limits need controllers and a capability that test machines may lack.
    limits = ["--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024", "--cgroups=no-conmon"]
    host.path("/run/hooks.d").mkdir()

    def podman(*options, command=probe):
        words = [*state, *plain, "run", "--rm", "--network=none", "--cgroup-parent=/", *limits]
        return run("podman", *words, *options, "--rootfs", container.rootfs, *command).stdout

    with ExitStack() as stack:
        for folder in ("/etc/containers", "/var/lib"):
            stack.enter_context(mounted("tmpfs", folder, "tmpfs"))
        Path("/etc/containers/containers.conf").write_text(PODMAN_SETTINGS)
        yield podman


def test_podman_after_setup_and_after_undo(podman):
    gpuhook("setup", "podman")
    assert open_minors(podman(f"--volume=/dev/null:{MARKER}/1")) == [3]
    gpuhook("setup", "podman", "--undo")
    assert open_minors(podman(f"--volume=/dev/null:{MARKER}/1")) == []


@pytest.mark.parametrize("stage", ["createRuntime", "prestart", "createContainer"])
def test_podman_through_hooks_d(podman, host, stage):
    host.write("/run/hooks.d/nvidia-gpu.json", gpuhook("hook-config", "--stage", stage).stdout)
    assert open_minors(podman(f"--volume=/dev/null:{MARKER}/1")) == [3]
    assert open_minors(podman("--env=NVIDIA_VISIBLE_DEVICES=all")) == []


def test_podman_through_our_cdi_specs(podman, host):
    add_amd(host)
    gpuhook("cdi", "generate")
    assert open_minors(podman("--device=nvidia.com/gpu=1")) == [3]
    listing = podman("--device=amd.com/gpu=0", command=["sh", "-c", "ls /dev/kfd /dev/dri/render*"])
    assert listing.split() == ["/dev/dri/renderD140", "/dev/kfd"]


@pytest.mark.parametrize("runtime", ["runc"], indirect=True)
@pytest.mark.parametrize("through", ["hook", "shim"])
def test_containerd(host, subject, through):
    if not shutil.which("containerd"):
        pytest.skip("containerd is not installed")
    container, probe = subject
    config = put(
        host.root,
        "/run/containerd.toml",
        'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", '
        '"io.containerd.internal.v1.opt"]',
    )
    container.config["root"]["path"] = str(container.rootfs)
    container.config["process"]["args"] = probe
    container.config["mounts"].append(
        {"destination": f"{MARKER}/1", "type": "bind", "source": "/dev/null", "options": ["rbind"]}
    )
    options = []
    if through == "shim":
        container.config["hooks"], options = {}, ["--runc-binary", SHIM]
    spec = put(host.root, "/run/spec.json", json.dumps(container.config))
    with subprocess.Popen(
        ["containerd", "--config", config, "--root=/run/containerd-root"], stderr=subprocess.DEVNULL
    ) as daemon:
        try:
            wait_for(host.path("/run/containerd/containerd.sock").exists, 20)
            assert open_minors(
                run("ctr", "run", "--rm", *options, "--config", spec, container.id).stdout
            ) == [3]
        finally:
            daemon.terminate()
    assert log()[-1]["container"] == container.id


def test_podman_with_a_leftover_hooks_file_of_the_toolkits_grants_nothing(podman, host):
    hook = {"path": HOOK, "args": ["nvidia-container-runtime-hook", "prestart"]}
    entry = {"version": "1.0.0", "hook": hook, "when": {"always": True}, "stages": ["prestart"]}
    host.write("/run/hooks.d/oci-nvidia-hook.json", json.dumps(entry))
    assert open_minors(podman("--env=NVIDIA_VISIBLE_DEVICES=all")) == []
    assert log()[-1]["event"] == "ignored"


def test_podmans_names(podman, host):
    gpuhook("setup", "podman")
    script = "until test -e /dev/nvidia2; do sleep 0.1; done"
    podman("--detach", "--name=dev", f"--volume=/dev/null:{MARKER}/1", command=["sh", "-c", script])
    state = [
        "--root=/run/p/root",
        "--runroot=/run/p/run",
        "--tmpdir=/run/p/tmp",
        "--storage-driver=vfs",
    ]
    run("podman", *state, "exec", "--detach", "dev", "sleep", "60")  # it has a monitor of its own
    try:
        assert " dev " in gpuhook("status").stdout and "1 GPU" in gpuhook("inspect", "dev").stdout
    finally:
        gpuhook("attach", "dev", "0")
    wait_for(lambda: not os.listdir("/run/p/root/vfs-containers")[2:])

"""podman and Docker with the installed package, on a hardened kernel."""

import json
from pathlib import Path

import pytest
from support.container import open_minors
from support.programs import gpuhook, run

from gpuhook import sim
from gpuhook.model.errors import Refusal
from gpuhook.setup import restart

PROBE = ["localhost/cuda:1", "sh", "-c", "probe dlopen libcuda.so.1; probe open /probe/*"]
PODMAN_RUN = ["run", "--rm", "--network=none"]


def marker(name):
    return f"--volume=/dev/null:/var/run/nvidia-container-devices/{name}"


def served(*command):
    library, _, rest = run(*command, *PROBE).stdout.partition("\n")
    return open_minors(rest) if library != "missing" else open_minors(rest) or None


def test_the_kernel_is_hardened():
    assert run(
        "sysctl", "-n", "net.core.bpf_jit_harden", "kernel.kptr_restrict"
    ).stdout.split() == ["2", "2"]


@pytest.mark.parametrize("program", ["runc", "crun", "/usr/bin/gpuhook-runc"])
def test_podman_needs_no_change(host, archive, program):
    podman = ["podman", "--runtime", program, *PODMAN_RUN]
    assert served(*podman, marker(0)) == [2]
    assert served(*podman) is None


def test_podman_with_crun_a_user_namespace_and_a_device(host, archive):
    podman = [
        "podman",
        "--runtime=crun",
        *PODMAN_RUN,
        "--uidmap=0:100000:65536",
        "--device=/dev/zero:/dev/other",
    ]
    command = ["localhost/cuda:1", "sh", "-c", "ls /dev"]
    assert "nvidia" not in run(*podman, *command).stdout
    assert "nvidia2" in run(*podman, marker(0), *command).stdout


def test_after_setup_podmans_updates_revoke_nothing_under_crun(host, archive):
    def start(name):
        run(
            "podman", "run", "-d", "--network=none", f"--name={name}", marker(0), "localhost/cuda:1"
        )

    def minors_after_an_update(name):
        run("podman", "update", "--restart=on-failure", "--cpu-shares=512", name)
        return open_minors(run("podman", "exec", name, "sh", "-c", "probe open /probe/*").stdout)

    try:
        start("before")
        assert "make crun revoke" in gpuhook("doctor", check=False).stdout
        gpuhook("setup", "podman", umask=0o077)
        start("after")
        assert minors_after_an_update("before") == minors_after_an_update("after") == [2]
        gpuhook("setup", "podman", "--undo")
        assert minors_after_an_update("after") == []  # the control
    finally:
        run("podman", "rm", "--force", "--time=0", "before", "after", check=False)


@pytest.mark.parametrize("hooks", [[], ["--hooks-dir=/var/empty"]], ids=["with hooks.d", "alone"])
def test_podman_runs_containers_from_our_cdi_spec(host, archive, hooks):
    Path("/var/empty").mkdir(exist_ok=True)
    gpuhook("cdi", "generate")
    podman = ["podman", *hooks, *PODMAN_RUN]
    assert served(
        *podman, "--device=nvidia.com/gpu=0", f"--device=nvidia.com/gpu={sim.uuid(1)}"
    ) == [2, 3]
    assert served(*podman, "--device=nvidia.com/gpu=all") == list(range(12))
    output = run(
        *podman, "--privileged", "--device=nvidia.com/gpu=0", "localhost/cuda:1", "nvidia-smi"
    ).stdout
    assert "/dev/nvidia2" in output


@pytest.mark.parametrize("options", [[], ["--userns=keep-id"]], ids=["default", "keep-id"])
def test_rootless_podman(host, host_nodes, image, options):
    run("install", "-d", "-o", "tenant", "-m", "700", "/run/user/1000")
    run(
        "sh",
        "-c",
        f"test -e /home/tenant/rootfs || (cp -a {image} /home/tenant/rootfs && chown -hR "
        "tenant: /home/tenant/rootfs)",
    )
    podman = [
        "runuser",
        "-u",
        "tenant",
        "--",
        "env",
        "XDG_RUNTIME_DIR=/run/user/1000",
        "podman",
        "--cgroup-manager=cgroupfs",
    ]
    podman += [
        *PODMAN_RUN,
        *options,
        marker(1),
        "--rootfs",
        "/home/tenant/rootfs:O",
    ]
    script = (
        "probe dlopen libcuda.so.1; ls /dev/nvidia[0-9]*; probe open /dev/nvidia3 /dev/nvidia-uvm"
    )
    output = run(*podman, "sh", "-c", script, cwd="/").stdout.split()
    assert output == ["/usr/lib/gpuhook/lib/libcuda.so.1", "/dev/nvidia3", "6", "6"]
    if not options:  # the user sees it, by its name
        at = podman.index("run")
        run(
            *podman[: at + 1], "--detach", "--name=mine", *podman[at + 1 :], "sleep", "999", cwd="/"
        )
        said = [
            run(*podman[:4], "gpuhook", *w, cwd="/").stdout
            for w in (["status"], ["inspect", "mine"])
        ]
        run(*podman[:at], "kill", "mine", cwd="/")
        assert " mine " in said[0] and "started with 1 GPU" in said[1]
    assert (
        json.loads(Path("/run/user/1000/gpuhook.log").read_text().splitlines()[-1])["source"]
        == "marker"
    )
    by_env = [*podman[:-3], "--env=NVIDIA_VISIBLE_DEVICES=1"]
    for privilege, found in (("--cap-add=SYS_ADMIN", "missing"), ("--privileged", output[0])):
        command = [privilege, *podman[-2:], "probe", "dlopen", "libcuda.so.1"]
        assert run(*by_env, *command, cwd="/").stdout.strip() == found


def test_docker_by_the_shim_and_by_its_flag(host, archive):
    Path("/etc/docker").mkdir(exist_ok=True)
    theirs = '{"bridge": "none", "iptables": false}\n'
    Path("/etc/docker/daemon.json").write_text(theirs)
    assert "restart docker" in gpuhook("setup", "docker").stdout
    run("systemctl", "start", "docker")
    run("docker", "load", "-i", archive)
    docker = ["docker", "run", "--rm", "--network=none"]
    assert served(*docker, marker(0)) == [2]
    assert served(*docker) is None
    gpuhook("setup", "docker", "--undo")
    assert Path("/etc/docker/daemon.json").read_text() == theirs
    try:  # as the README has it, with the one package
        run("systemctl", "restart", "docker")
        assert served(*docker, "--gpus", "device=1") == [3]
        assert served(*docker, "--env=NVIDIA_VISIBLE_DEVICES=1") is None
    finally:
        run("systemctl", "stop", "docker.socket", "docker", "containerd")


def test_the_charts_restart_of_containerd_under_real_systemd(archive):
    address, config = "/run/containerd/containerd.sock", Path("/etc/containerd/config.toml")
    before = config.read_text()
    run("systemctl", "start", "containerd")
    try:
        run("ctr", "images", "import", archive)
        run("ctr", "run", "-d", "--null-io", "localhost/cuda:1", "kept")
        tasks, first = run("ctr", "tasks", "list").stdout, restart.process_at(address)
        assert (unit := restart.unit_of(first[0])) == "containerd.service"
        assert restart.restart(unit, address) == "" and restart.process_at(address) != first
        config.write_text("version = [")
        assert "systemctl restart containerd.service" in restart.restart(unit, address)
        config.write_text(before)
        assert restart.restart(unit, address) == ""
        assert "RUNNING" in tasks and run("ctr", "tasks", "list").stdout == tasks
    finally:
        config.write_text(before)
        run("ctr", "tasks", "delete", "--force", "kept", check=False)
        run("systemctl", "stop", "containerd")


def test_a_unit_whose_restart_would_end_pods_is_left_alone():
    run("systemd-run", "--unit=other-engine", "--service-type=exec", "sleep", "100")
    pid = run("systemctl", "show", "--value", "-p", "MainPID", "other-engine").stdout
    with pytest.raises(Refusal, match=r"other-engine\.service is no unit with KillMode=process"):
        restart.unit_of(int(pid))
    run("systemctl", "stop", "other-engine")

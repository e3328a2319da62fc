"""Each of doctor's checks, provoked. Others are in test_repair.py and test_bad_day.py."""

import json
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.hosts import DRIVER
from support.images import put
from support.programs import BIN, gpuhook, hook_entry, run

from gpuhook import setup
from gpuhook.base.linux.mounts import mounted

ROOT = Path("/")
RUNC_TABLE = 'plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc'


@pytest.fixture
def doctor(host):
    """A healthy node with every engine installed and set up."""
    with ExitStack() as stack:
        for folder in (
            "/etc/crio",
            "/etc/containers",
            "/etc/containerd",
            "/etc/docker",
            "/etc/cdi",
            "/usr/local/sbin",
            "/var/lib",
            "/sys/fs",
        ):
            if folder.startswith("/etc"):
                os.makedirs(folder, exist_ok=True)  # in this namespace's copy of /etc
            stack.enter_context(mounted("tmpfs", folder, "tmpfs"))
        for name, output in {
            **dict.fromkeys(setup.PROGRAMS.values(), ""),
            "runc": "runc version 1.2.5",
            "crun": "crun version 1.21",
        }.items():
            program(name, output)
        for name in ("0", "1", "2", "3", "ctl", "-uvm"):
            host.write(f"{DRIVER}/dev/nvidia{name}", "")
        put(ROOT, "/etc/containers/oci/hooks.d/nvidia-gpu.json", gpuhook("hook-config").stdout)
        for path, table in (
            ("/etc/crio/crio.conf", "crio.runtime"),
            ("/etc/containers/containers.conf", "engine"),
        ):
            put(ROOT, path, f'[{table}]\nhooks_dir = ["/etc/containers/oci/hooks.d"]')
        set_containerd_binary("gpuhook-runc")
        put(ROOT, "/etc/docker/daemon.json", '{"default-runtime": "gpuhook-runc"}')

        def doctor():
            result = gpuhook("doctor", "--json", check=False)
            found = [f for f in json.loads(result.stdout)["findings"] if f["verdict"] != "ok"]
            assert result.returncode == any(finding["verdict"] == "fail" for finding in found)
            assert all(finding["remedy"] for finding in found)
            return "\n".join("{verdict} {message}: {remedy}".format(**finding) for finding in found)

        yield doctor


def program(name, output):
    put(ROOT, f"/usr/local/sbin/{name}", f"#!/bin/sh\necho {output}").chmod(0o755)


def set_containerd_binary(name):
    put(
        ROOT,
        "/etc/containerd/config.toml",
        f'version = 2\n[{RUNC_TABLE}.options]\nBinaryName = "{name}"',
    )


def test_a_healthy_node(doctor):
    assert doctor() == ""
    assert "ok    drivers" in gpuhook("doctor").stdout


def test_the_driver(doctor, host):
    host.load_driver("570.1")
    assert "fail driver/library version mismatch" in doctor()
    host.remove("/proc/driver/nvidia")
    assert "fail the NVIDIA driver is not loaded" in doctor()


def test_the_kernel(doctor):
    result = run("setarch", "--uname-2.6", BIN / "gpuhook", "doctor", check=False)
    assert result.returncode == 1 and "too old" in result.stdout


def test_modules_and_nodes(doctor, host):
    del host.majors["nvidia-uvm"]
    host.publish_majors()
    host.write("/etc/gpuhook/config.toml", 'device_root = "/nowhere"')
    found = doctor()
    assert "modprobe nvidia-uvm" in found and "lacks /dev/nvidiactl" in found


@pytest.mark.parametrize(
    ("engine", "file"),
    [
        ("crio", "crio/crio.conf"),
        ("podman", "containers/containers.conf"),
        ("containerd", "containerd/config.toml"),
        ("docker", "docker/daemon.json"),
    ],
)
def test_an_engine_that_does_not_call_us(doctor, engine, file):
    os.unlink(f"/etc/{file}")
    assert f"{engine} does not call gpuhook: run: gpuhook setup {engine}" in doctor()


def test_nvidias_hook_runtime_and_spec(doctor):
    hook = {"hook": {"path": "/usr/bin/nvidia-container-runtime-hook"}}
    put(ROOT, "/etc/containers/oci/hooks.d/oci-nvidia-hook.json", json.dumps(hook))
    set_containerd_binary("/usr/local/nvidia/toolkit/nvidia-container-runtime")
    put(ROOT, "/etc/cdi/nvidia.yaml", "kind: nvidia.com/gpu")
    found = doctor()
    assert "/etc/containers/oci/hooks.d/oci-nvidia-hook.json runs" in found
    assert "containerd's default runtime runs" in found and "nvidia.yaml hands out" in found


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("/etc/containerd/config.toml", f'\n[{RUNC_TABLE[:-4]}gpu.options]\nBinaryName = "%s"'),
        ("/etc/crio/crio.conf", '\n[crio.runtime.runtimes.gpu]\nruntime_path = "%s"'),
        ("/etc/containers/containers.conf", '\n[engine.runtimes]\ngpu = ["/nowhere", "%s"]'),
        ("/etc/docker/daemon.json", ', "runtimes": {"gpu": {"path": "%s"}}}'),
    ],
)
def test_nvidias_runtime_beside_the_default(doctor, path, text):
    program("nvidia-container-runtime.cdi", "")
    os.symlink("nvidia-container-runtime.cdi", "/usr/local/sbin/innocent")
    Path(path).write_text(Path(path).read_text().rstrip("}") + text % "/usr/local/sbin/innocent")
    assert "'s runtime gpu runs" in doctor()


def test_every_kind_of_cdi_spec_in_every_folder(doctor):
    put(ROOT, "/run/cdi/a.yaml", "# kind: x\n'kind': management.nvidia.com/gpu")
    edits = {"deviceNodes": [{"path": "/dev/nvidia0"}]}
    put(ROOT, "/run/odd/b.json", json.dumps({"kind": "a.b/c", "containerEdits": edits}))
    put(ROOT, "/run/cdi/c.yaml", "kind: other.com/fpga # not kind: nvidia.com/gpu")
    put(ROOT, "/etc/crio/crio.conf.d/1", '[crio.runtime]\ncdi_spec_dirs = ["/run/odd"]')
    found = doctor()
    assert "a.yaml hands out" in found and "b.json hands out" in found and "c.yaml" not in found


@pytest.mark.parametrize(
    ("name", "version", "remedy"),
    [
        ("runc", "1.0.0-rc93", "1.0.0-rc94"),
        ("runc", "1.0.0~rc94+ds1", ""),
        ("runc", "1.0.0", ""),
        ("runc", "1.1.5+ds1", "1.1.7"),
        ("crun", "1.8.1", "1.19"),
        ("crun", "1.28", "CAP_MKNOD"),
    ],
)
def test_runtimes_with_known_faults(doctor, name, version, remedy):
    program(name, f"{name} version {version}")
    found = doctor()
    assert remedy in found and bool(found) == bool(remedy)


def test_selinux(doctor):
    put(ROOT, "/sys/fs/selinux/enforce", "1")
    put(ROOT, "/sys/fs/selinux/booleans/container_use_devices", "1 1")
    assert "setsebool -P container_use_devices off" in doctor()


def test_bad_settings(doctor, host):
    host.write("/etc/gpuhook/config.toml", "debug = 1")
    assert "fail /etc/gpuhook/config.toml: debug cannot be 1" in doctor()
    host.write("/etc/gpuhook/config.toml", 'log_file = "/run/missing/log"')
    assert "mkdir -p /run/missing" in doctor()


def test_containerd_with_crun_and_the_hook_alone(doctor):
    put(ROOT, "/etc/containerd/base.json", json.dumps({"hooks": {"createRuntime": [hook_entry()]}}))
    set_containerd_binary("/usr/local/sbin/crun")
    with open("/etc/containerd/config.toml", "a") as file:
        file.write(f'\n[{RUNC_TABLE}]\nbase_runtime_spec = "/etc/containerd/base.json"')
    assert "setup containerd --via shim" in doctor()


def test_recent_denials_and_gdrdrv(make, host):
    del host.majors["gdrdrv"]
    host.publish_majors()
    make(env=["NVIDIA_VISIBLE_DEVICES=all"]).start()
    assert "none in the last hour" in gpuhook("doctor", check=False).stdout
    make(env=["NVIDIA_VISIBLE_DEVICES=0"]).start()
    make(env=["NVIDIA_VISIBLE_DEVICES=all"]).with_capabilities("SYS_ADMIN").start()
    make("0", env=["NVIDIA_GDRCOPY=enabled"]).start()
    found = gpuhook("doctor", check=False).stdout
    assert all(
        remedy in found for remedy in ("nvidia.com/gpu", "privileged=true", "modprobe gdrdrv")
    )
    run("sed", "-i", 's/"timestamp":"20/"timestamp":"19/', "/var/log/gpuhook.log")
    assert "none in the last hour" in gpuhook("doctor", check=False).stdout


def test_a_runtimes_banner_need_not_be_text(doctor):
    program("runc", "$(printf 'runc version 1.3.0 \\377')")
    assert doctor() == ""

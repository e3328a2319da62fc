"""Our CDI spec names what it mounts, so tools that know only the spec can work with it."""

import json
import os
import stat
import subprocess
from pathlib import Path

import pytest
from support.container import apply_cdi, open_minors, volume
from support.hosts import swap_minors
from support.images import put, snapshot
from support.programs import gpuhook, log


@pytest.fixture
def by_cdi(make):
    spec = json.loads(gpuhook("cdi", "generate", "-o", "-").stdout)

    def by_cdi(*mounts, **how):
        container = make(stage=None, **how)
        container.config["mounts"] += mounts
        apply_cdi(container.config, spec, "1")
        return container

    return by_cdi


@pytest.mark.parametrize("mode", ["ro", "rw"])
def test_beside_a_bind_of_var_run_it_leaves_no_file_there(by_cdi, host, mode):
    folder = put(host.root, "its-run/socket", "").parent
    before = snapshot(folder)
    container = by_cdi(volume(folder, "/var/run", mode)).start()
    assert container.minors() == [3] and container.dlopen("libcuda.so.1") != "missing"
    assert snapshot(folder) == before and not os.listdir(container.rootfs / "usr/lib/gpuhook-cdi")


@pytest.mark.parametrize("runtime", ["runc"], indirect=True)
def test_gvisor_gets_the_driver(by_cdi, newer):
    runsc = [newer / "bin/runsc", "--network=none", "--ignore-cgroups", "--root=/run/runsc"]
    container = by_cdi(runtime=runsc)
    del container.config["linux"]["devices"]  # it would want a real driver behind them
    script = "probe dlopen libcuda.so.1 libnvidia-ml.so; nvidia-smi && cat /etc/OpenCL/vendors/*"
    container.config["process"]["args"] = ["sh", "-c", script]
    for _ in range(10):  # on some kernels runsc itself crashes now and then, with any bundle
        result = container.write_config().call(
            "run", "--bundle", container.bundle, container.id, check=False
        )
        if result.returncode != 2:
            break
    said = result.stdout
    assert "missing" not in said and said.split()[2:] == ["libnvidia-opencl.so.1"]


@pytest.mark.parametrize("runtime", ["runc"], indirect=True)
@pytest.mark.parametrize("is_busy", [False, True])
def test_criu_checkpoints_and_restores_it(by_cdi, newer, host, is_busy):
    folder = newer.parent / "criu"
    (loader,) = folder.glob("ld-*")
    criu = put(
        host.root, "criu", f'#!/bin/sh\nexec {loader} --library-path {folder} {folder}/criu "$@"'
    )
    criu.chmod(0o755)
    container = by_cdi(runtime=["runc", f"--criu={criu}"])
    probe = ["probe", "open", *(container.node(195, minor) for minor in range(4))]
    container.config["process"]["args"] = ["sleep", "600"]
    if is_busy:  # with a daemon's socket, and with procfs
        host.mkdir("/run/nvidia-persistenced")
        os.mknod("/run/nvidia-persistenced/socket", stat.S_IFSOCK)
        settings = put(host.root, "criu.conf", "external mnt[]\n")
        container.with_simulated_procfs().config["annotations"] = {"org.criu.config": str(settings)}
        entry = container.config["hooks"]["prestart"][0]  # a restore has no procfs by then
        container.config["hooks"]["prestart"] = [
            entry | {"args": [*entry["args"][:2], f"({entry['args'][2]}) || true"]}
        ]
    container.write_config().cleanup.callback(container.delete_only)
    where = [f"--image-path={container.bundle}/dump", f"--work-path={container.bundle}/work2"]

    def detached(*words):
        command = [*container.runtime, *words, "--detach", "--bundle", container.bundle]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        return subprocess.run([*command, container.id], **quiet).returncode

    def faults():
        logs = "".join(path.read_text() for path in Path(container.bundle).glob("work2/*.log"))
        return [line for line in logs.splitlines() if "Error" in line]

    assert detached("run") == 0
    assert not container.call("checkpoint", *where, container.id, check=False).returncode, faults()
    assert detached("restore", *where) == 0, faults()
    assert open_minors(container.call("exec", container.id, *probe).stdout) == [3]
    assert (
        "gpuhook" in container.call("exec", container.id, "probe", "dlopen", "libcuda.so.1").stdout
    )
    (entry,) = json.loads(gpuhook("status", "--json").stdout)["containers"]
    assert entry["pid"] == container.state()["pid"]
    container.delete_only()
    swap_minors(host)  # the checkpoint's numbers are now another GPU's
    assert detached("restore", *where) and log()[-1]["code"] == "stale-numbers"

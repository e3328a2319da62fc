"""The tarball from wherever it lies, and the image in real engines."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import cri, nri
from support.container import with_hooks
from support.hosts import install_cuda
from support.images import put, snapshot
from support.packages import dist, need, one
from support.programs import log, run, wait_for

from gpuhook import __version__

IMAGE = f"localhost/gpuhook:{__version__}"


@pytest.fixture
def folder(scratch):
    (folder := scratch / "an odd 'place'").mkdir()
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def archive_of_ours():
    return one(dist(), "*.oci.tar")


def test_the_tarball_serves_containers_from_anywhere(folder, make, host, nvml):
    run("tar", "-C", folder, "--strip-components=1", "-xf", one(dist(), "*.tar.gz"))
    (folder / "linked").symlink_to("bin/gpuhook")
    before = sorted(folder.rglob("*"))
    hostile = {"PYTHONPATH": "/nowhere", "PYTHONHOME": "/nowhere", "PATH": "/usr/sbin:/usr/bin"}
    entry = json.loads(run(folder / "linked", "hook-config", env=hostile).stdout)["hook"]
    host.write("/etc/gpuhook/config.toml", "debug = true")
    nvml.add_mig(1, 0, 1, "MIG-a")
    by_hook, by_shim = (
        make("0", "MIG-a"),
        make("2", stage=None, runtime=[folder / "bin/gpuhook-runc"]),
    )
    by_hook.config["hooks"] = {"createRuntime": [entry]}
    assert by_hook.start().minors() == [2, 3] and by_shim.start().minors() == [0]
    for words in ("status", "cdi generate", "watch --once", "setup crio --dry-run", "config"):
        run("bin/gpuhook", *words.split(), cwd=folder)
    with nri.plugin(connected=False, program=folder / "bin/gpuhook"):
        wait_for(lambda: nri.events("disconnected"), 20)
    assert json.loads(run(folder / "linked", "doctor", "--json", check=False).stdout)
    assert "pass      every GPU is denied" in run(folder / "linked", "verify", check=False).stdout
    assert "loads" in run(folder / "bin/gpuhook", "demo").stdout
    assert sorted(folder.rglob("*")) == before


def test_the_hook_serves_a_container_on_glibc_2_28(folder, make):
    run("tar", "-C", folder, "-xf", one(dist(), "*.oci.tar"))
    (layer,) = json.loads((folder / "manifest.json").read_text())[0]["Layers"]
    run("tar", "-C", folder, "-xf", folder / layer)
    loader = [one(folder, "lib*/ld-linux*"), "--inhibit-cache", "--library-path", folder / "lib64"]
    python = [str(word) for word in (*loader, folder / "opt/gpuhook/python/bin/python3", "-IS")]
    assert (
        "2.28" in run(*python, "-c", "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))").stdout
    )
    container = make("0")
    arguments = [*python, f"{folder}/usr/bin/gpuhook-hook", "createRuntime"]
    container.config["hooks"]["createRuntime"][0] |= {"path": python[0], "args": arguments}
    assert container.start().minors() == [2] and log()[-1]["event"] == "granted"


@pytest.mark.parametrize("runtime", ["runc"], indirect=True)
def test_podman_loads_and_runs_the_image(host, runtime):
    need("podman")
    podman = ["podman", "--root=/run/p/root", "--runroot=/run/p/run", "--tmpdir=/run/p/tmp"]
    podman += ["--storage-driver=vfs", "--cgroup-manager=cgroupfs", "--runtime=runc"]
    assert IMAGE in run(*podman, "load", "--input", one(dist(), "*.oci.tar")).stdout
    limits = ["--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024", "--cgroup-parent=/"]
    start = [*podman, "run", "--rm", "--network=none", *limits, IMAGE]
    assert len(json.loads(run(*start, "list", "--simulate", "--json").stdout)["gpus"]) == 8
    assert "trust_env" in run(*start, "config", "schema").stdout


@pytest.mark.parametrize("runtime", ["runc"], indirect=True)
def test_docker_and_containerd_load_the_image(archive_of_ours, engine_files, runtime, newer):
    with cri.dockerd(newer, archive_of_ours) as docker:
        assert __version__ in docker("run", "--rm", "--network=none", IMAGE, "--version").stdout
        run("ctr", "images", "import", archive_of_ours)
        assert IMAGE in run("ctr", "images", "list", "--quiet").stdout


TORCH = """import ctypes, os, sys
cuda = sys.modules[__name__]
__version__, device_count = "0", lambda: 1
get_device_name = lambda: os.listdir("/dev").count("nvidia2")
class ones:
    def __init__(self, *shape, device): ctypes.CDLL("libcuda.so.1")
    __matmul__ = sum = lambda self, *_: self
    item = lambda _: 256**3
"""


@pytest.mark.parametrize("runtime", ["runc-v1", "runc-v2"], indirect=True)
def test_the_one_file_that_checks_a_machine(host, runtime, folder):
    def table():
        result = run(file, "--python=/usr/bin/python3", env=env, check=False)
        rows = {row[:17].strip(): row[18:].split(None, 1) for row in result.stdout.splitlines()}
        return result.returncode, rows

    file = one(dist("check", name="check"), "*.check")
    put(folder, "torch/__init__.py", TORCH)
    env = os.environ | {"PYTHONPATH": str(folder)}
    install_cuda("!access(path, R_OK)")
    before = [snapshot(Path(top)) for top in ("/dev", "/var/log", "/etc/gpuhook")]
    status, rows = table()
    for name in ("doctor", "isolation", "an update", "a repair"):
        assert rows[name][0] == "pass", rows
    assert (
        rows["PyTorch"] == ["pass", "PyTorch 0 on 1"] and "ms with a GPU" in rows["start time"][1]
    )
    assert rows["verify --compute"][0] == "unproven"  # no driver stands behind a simulated node
    assert status == 0 and file.stat().st_size < 55 << 20
    assert before == [snapshot(Path(top)) for top in ("/dev", "/var/log", "/etc/gpuhook")]
    assert not list(Path("/run").glob("gpuhook*"))
    install_cuda("!access(path, R_OK)", result="0")
    status, rows = table()
    assert status == 1 and "its result is wrong" in rows["verify --compute"][1]


def test_the_tarballs_cdi_hook_trusts_neither_a_path_nor_an_outer_container(folder, make, host):
    run("tar", "-C", folder, "--strip-components=1", "-xf", one(dist(), "*.tar.gz"))
    (hook := folder / "nvidia-cdi-hook").symlink_to("bin/gpuhook-cdi-hook")
    outer = with_hooks(make(stage=None), "create-symlinks --link a::/b", path=str(hook))
    del outer.config["hooks"]["createContainer"][0]["env"]
    assert outer.start().sh("readlink /b") == "a"
    (inner := folder / "inner/dev").mkdir(parents=True)
    (inner / ".gpuhook-cdi").symlink_to(outer.sh("readlink /dev/.gpuhook-cdi"))
    assert "usage" in run(hook, "--help", cwd=inner.parent, env={"PATH": "/nowhere"}).stdout
    shutil.copytree(inner, outer.rootfs / "dev", symlinks=True, dirs_exist_ok=True)
    assert run(hook, "--help", cwd=outer.rootfs).stdout == ""

"""`docker run --gpus` under default settings, with a real dockerd."""

import json
import os
from functools import partial
from pathlib import Path

import pytest
from support import cri
from support.container import open_minors
from support.hosts import add_amd
from support.programs import BIN, CDI_HOOK, gpuhook, log

from gpuhook import sim

pytestmark = pytest.mark.parametrize("runtime", ["runc"], indirect=True)
GPUS = {
    "all": [0, 1, 2, 3],
    "2": [2, 3],
    "count=1": [2],
    "device=1": [3],
    f"device={sim.uuid(2)}": [0],
    '"device=0,2"': [0, 2],
    "all,capabilities=utility": [0, 1, 2, 3],
    'device=3,"capabilities=compute,utility"': [1],
    "driver=nvidia,device=1": [3],
}


@pytest.fixture(params=["debian", "latest"])
def dockerd(request, engine_files, runtime, newer, archive):
    """As the package leaves the host."""
    Path("/usr/local/sbin/nvidia-container-runtime-hook").symlink_to(BIN / "gpuhook-hook")
    if request.param == "debian":
        return partial(cri.dockerd, newer, archive)
    if not (program := os.environ.get("GPUHOOK_DOCKERD")):
        pytest.skip("GPUHOOK_DOCKERD names no ready-built dockerd of 29.2 or later")
    for_old_runc = "--feature=time-namespaces=false"
    return partial(cri.dockerd, newer, archive, for_old_runc, program=program)


def gets(docker, *options):
    said = docker("run", "--rm", "--network=none", *options, cri.IMAGE, *cri.PROBE).stdout
    return open_minors(said)


def test_the_flag_is_trusted_and_no_variable_is(dockerd):
    with dockerd() as docker:
        assert {spelling: gets(docker, "--gpus", spelling) for spelling in GPUS} == GPUS
        assert log()[-1]["source"] == "docker"
        assert gets(docker, "--gpus=all", "--device=/dev/nvidia0") == [0, 1, 2, 3]
        for forged in ("NVIDIA_VISIBLE_DEVICES=all", f"DOCKER_RESOURCE_GPU={sim.uuid(0)}"):
            assert gets(docker, f"--env={forged}") == []
            assert gets(docker, f"--env={forged}", "--gpus=0") == []
            assert gets(docker, f"--env={forged}", "--gpus=device=1") == [3]
        said = docker("run", "--network=none", "--gpus=device=9", cri.IMAGE, check=False).stderr
        assert "unknown GPU '9'" in said
        assert "docker calls gpuhook" in gpuhook("doctor", check=False).stdout


def test_where_docker_tries_cdi_first(dockerd, request):
    Path("/usr/local/sbin/nvidia-cdi-hook").symlink_to(CDI_HOOK)
    gpuhook("cdi", "generate")
    with dockerd() as docker:
        assert {spelling: gets(docker, "--gpus", spelling) for spelling in GPUS} == GPUS
        assert log()[-1]["source"] == ("marker" if "latest" in request.node.name else "docker")
        assert gets(docker, "--gpus=device=1", "--volume=/run:/var/run:ro") == [3]


def test_on_a_host_with_only_amds_gpus(dockerd, host):
    host.remove("/proc/driver/nvidia")
    add_amd(host)
    with dockerd() as docker:
        command = ["--rm", "--network=none", "--gpus=1", cri.IMAGE, "ls", "/dev/dri"]
        assert docker("run", *command).stdout.split() == ["by-path", "card10", "renderD140"]


def test_names_serve_status_inspect_attach_and_detach(dockerd):
    with dockerd() as docker:
        for name, options in {"trainer": ["--gpus=device=1"], "notebook": []}.items():
            docker("run", "--detach", "--network=none", f"--name={name}", *options, cri.IMAGE)
        (entry,) = json.loads(gpuhook("status", "--json").stdout)["containers"]
        assert entry["name"] == "trainer" and sim.uuid(1) in gpuhook("inspect", "trainer").stdout
        assert "no GPU" in gpuhook("inspect", "notebook").stdout
        gpuhook("attach", "notebook", "0")
        gpuhook("detach", "trainer")
        docker("update", "--cpu-shares=100", "notebook", "trainer")

        def minors():
            return [
                open_minors(docker("exec", n, *cri.PROBE).stdout) for n in ("trainer", "notebook")
            ]

        assert minors() == [[], [2]] and sim.uuid(0) in gpuhook("inspect", "notebook").stdout
        docker("restart", "--time=0", "notebook", "trainer")
        assert minors() == [[3], []]

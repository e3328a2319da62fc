"""After `setup`, and after `--undo`, the real dockerd starts containers."""

import json
from functools import partial
from pathlib import Path

import pytest
from support import cri
from support.container import open_minors
from support.images import put
from support.programs import gpuhook

ROOT = Path("/")
DAEMON = "/etc/docker/daemon.json"
RUN = ["run", "--network=none", f"--volume=/dev/null:{cri.MARKERS}/1"]
RECORDER = "/usr/local/sbin/recorder"
CASES = {
    "containerd's name for runc": {"default-runtime": "io.containerd.runc.v2"},
    "arguments": {"path": RECORDER, "runtimeArgs": ["--debug"]},
    "a runtimeType": {"runtimeType": "io.containerd.runc.v2", "options": {"BinaryName": RECORDER}},
    "AMD's wrapper, uninstalled": {"path": "amd-container-runtime", "runtimeArgs": ["--its-own"]},
}

pytestmark = pytest.mark.parametrize("runtime", ["runc"], indirect=True)


@pytest.fixture
def dockerd(engine_files, runtime, newer, archive):
    put(ROOT, RECORDER, '#!/bin/sh\necho "$@" >>/run/recorded; exec runc "$@"').chmod(0o755)
    return partial(cri.dockerd, newer, archive)


@pytest.mark.parametrize("case", CASES)
def test_the_default_runtime_goes_on_as_it_was(dockerd, case):
    entry = CASES[case]
    theirs = (
        entry if "default-runtime" in entry else {"default-runtime": "x", "runtimes": {"x": entry}}
    )
    put(ROOT, DAEMON, json.dumps(theirs))
    gpuhook("setup", "docker")
    with dockerd() as docker:
        assert open_minors(docker(*RUN, "--rm", cri.IMAGE, *cri.PROBE).stdout) == [3]
    if RECORDER in str(entry):
        created = [
            line for line in Path("/run/recorded").read_text().splitlines() if " create " in line
        ]
        assert created and ("--debug" in created[0]) == ("runtimeArgs" in entry)


def test_containers_made_meanwhile_still_start_after_undo(dockerd):
    gpuhook("setup", "docker")
    with dockerd() as docker:
        docker(*RUN, "--name=old", cri.IMAGE, "true")
    assert "1 containers" in gpuhook("setup", "docker", "--undo").stdout
    with dockerd() as docker:
        docker("start", "--attach", "old")
        assert open_minors(docker(*RUN, "--rm", cri.IMAGE, *cri.PROBE).stdout) == []


def test_a_default_among_dockerds_flags_is_refused(dockerd):
    with dockerd("--default-runtime=runc"):
        assert "--default-runtime" in gpuhook("setup", "docker", check=False).stderr
    put(ROOT, "/etc/default/docker", 'OPTS="--debug --default-runtime runc"')
    unit = "[Service]\nEnvironmentFile=-/etc/default/docker\nExecStart=/usr/bin/dockerd \\\n  $OPTS"
    put(ROOT, "/etc/systemd/system/docker.service", unit)
    assert "--default-runtime" in gpuhook("setup", "docker", check=False).stderr
    assert not Path(DAEMON).exists()
    put(ROOT, "/etc/default/docker", "OPTS=--config-file=/run/other.json")
    assert "Wrote /run/other.json" in gpuhook("setup", "docker").stdout


def test_a_default_that_is_no_oci_runtime_is_refused(engine_files, runtime):
    put(ROOT, DAEMON, '{"default-runtime": "io.containerd.kata.v2"}')
    assert "containerd shim" in gpuhook("setup", "docker", check=False).stderr

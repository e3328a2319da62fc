"""gpuhook-runc, in front of real runtimes and of a recorder."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.container import USER_MAP
from support.images import put
from support.programs import SHIM, gpuhook, hook_entry, log, run

from gpuhook.diagnose import containers
from gpuhook.oci import arguments

everywhere = pytest.mark.parametrize("runtime", ["runc-v1", "runc-v2", "crun"], indirect=True)


@pytest.fixture
def shimmed(make, host, runtime):
    host.write("/etc/gpuhook/conf.d/runtime.toml", f'runtime = "{runtime[0]}"')
    return lambda *markers, **options: make(
        *markers, **{"stage": None, "runtime": [SHIM]} | options
    )


def written(container):
    return json.loads((container.bundle / "config.json").read_text())


@everywhere
def test_shim_and_hook_together_equal_either_alone(make, shimmed):
    env = ["NVIDIA_GDRCOPY=enabled"]
    trio = [make("1", env=env), shimmed("1", env=env), shimmed("1", env=env, stage="createRuntime")]
    for container in trio:
        container.start()
        assert container.minors() == [3] and container.opens("/dev/gdrdrv") == [True]
        assert len(written(container)["hooks"]["createRuntime"]) == 1
    assert (
        len(
            {
                c.sh("ls /dev/nv* /dev/gdr* /usr/lib/gpuhook/*; md5sum /etc/ld.so.cache")
                for c in trio
            }
        )
        == 1
    )
    assert [entry["event"] for entry in log()] == ["granted"] * 3


@everywhere
def test_an_update_that_carries_devices_revokes_nothing(shimmed):
    container = shimmed("0").start()
    container.update({"devices": [{"allow": False, "access": "rwm"}]})
    assert container.minors() == [2] and container.opens("/dev/nvidia-uvm") == [True]


def test_rules_of_an_earlier_run_do_not_linger(shimmed):
    container = shimmed("0").start()
    container.delete()
    container.config = json.loads(json.dumps(written(container)).replace("devices/0", "devices/1"))
    assert container.start().minors() == [3]
    assert len(written(container)["hooks"]["createRuntime"]) == 1


def test_markers_lose_their_id_mapping(shimmed):
    container = shimmed("0").in_user_namespace()
    container.config["mounts"][-1] |= {
        "uidMappings": USER_MAP,
        "gidMappings": USER_MAP,
        "options": ["rbind", "idmap"],
    }
    assert container.start().minors() == [2]
    assert written(container)["mounts"][-1] == containers.marker("0")


@pytest.fixture
def recorder(host):
    script = f"""#!{sys.executable} -IS
import json, os, sys
fds = os.listdir("/proc/self/fd")
print(json.dumps({{"args": sys.argv[1:], "fds": fds, "pid": os.getpid()}}))
sys.exit(42)
"""
    host.write("/run/recorder", script, 0o755)
    host.write("/etc/gpuhook/config.toml", 'runtime = "/run/recorder"')
    bundle = host.path("/run/bundle")
    config = containers.config(["sh"], [], ["0"]) | {
        "hooks": None,
        "x": {"big": 2**64 - 1, "f": 0.1, "é": [None]},
    }
    host.write("/run/bundle/config.json", json.dumps(config), 0o640)
    os.chown(bundle / "config.json", 12, 34)
    return bundle


@pytest.mark.parametrize(
    "words",
    [
        "create --bundle B id",
        "create --bundle=B id",
        "create -bundle B id",
        "create -bundle=B id",
        "create -b B id",
        "create -b=B id",
        "create -bB id",
        "run -db B id",
        "run -d --bund B id",
        "create id --bundle B",
        "--root create --log run --log-format json --systemd-cgroup create --pid-file -b -b B id",
        "--cgroup-manager systemd --log-level=debug --rootless true run --no-pivot -b B -- id",
        "create -f B/config.json id",
        "create --config config.json -b B id",
    ],
)
def test_every_spelling_finds_the_bundle(recorder, words):
    words = words.replace("B", str(recorder)).split()
    before = json.loads((recorder / "config.json").read_text())
    result = run(SHIM, *words, check=False)
    assert (result.returncode, json.loads(result.stdout)["args"], result.stderr) == (42, words, "")
    after = json.loads((recorder / "config.json").read_text())
    assert (
        after["x"] == before["x"]
        and after["hooks"]["createRuntime"][0]["args"][-1] == "createRuntime"
    )
    assert after["hooks"]["createRuntime"][0]["env"] == hook_entry()["env"]
    info = (recorder / "config.json").stat()
    assert (info.st_mode & 0o777, info.st_uid, info.st_gid) == (0o640, 12, 34)
    assert os.listdir(recorder) == ["config.json"]
    assert arguments.parse(words).container == "id"


@pytest.mark.parametrize(
    "words",
    ["", "--version", "state create", "exec id run -b x", "--root run list", "create --help"],
)
def test_other_calls_go_straight_to_exec(recorder, host, words):
    host.remove("/proc/driver/nvidia")
    before = (recorder / "config.json").stat()
    assert (
        json.loads(run(SHIM, *words.split(), cwd=recorder, check=False).stdout)["args"]
        == words.split()
    )
    assert (recorder / "config.json").stat().st_ino == before.st_ino


def test_descriptors_signals_and_environment_pass_unchanged(recorder, host):
    with (
        open("/dev/null") as extra,
        subprocess.Popen(
            [SHIM, "create", "id"], cwd=recorder, stdout=subprocess.PIPE, pass_fds=[extra.fileno()]
        ) as shim,
    ):
        seen = json.load(shim.stdout)
        assert seen["pid"] == shim.pid and set(seen["fds"]) == {
            "0",
            "1",
            "2",
            "3",
            str(extra.fileno()),
        }
    host.write("/etc/gpuhook/config.toml", 'runtime = "cat"')
    for name in ("environ", "status"):
        direct, through = (
            run(p, f"/proc/self/{name}", env={"A": "b"}).stdout for p in (shutil.which("cat"), SHIM)
        )
        pattern = r"(?m)^(?:A=|SigIgn|SigBlk).*"
        assert re.findall(pattern, direct) == re.findall(pattern, through) != []
    host.write("/etc/gpuhook/config.toml", 'runtime = "sh"')
    assert run(SHIM, "-c", "kill $$", check=False).returncode == -signal.SIGTERM


@pytest.mark.parametrize("disguise", ["link", "copy", "wrapper"])
def test_it_never_execs_itself(host, disguise):
    fake = host.write("/run/bin/runc", f'#!/bin/sh\nexec {SHIM} "$@"', 0o755)
    if disguise == "link":
        host.link("/run/bin/runc", SHIM)
    elif disguise == "copy":
        shutil.copy(SHIM, fake)
    for caller in (SHIM, fake):
        result = run(
            caller, "--version", env={"PATH": f"/run/bin:{os.environ['PATH']}"}, timeout=10
        )
        assert result.stdout.startswith("runc version")
    host.write("/etc/gpuhook/config.toml", 'runtime = "/run/bin/runc"')
    assert "other than gpuhook-runc itself" in run(SHIM, "list", check=False, timeout=10).stderr


def test_a_refusal_reaches_the_runtimes_log(recorder, host):
    host.remove("/proc/driver/nvidia")
    result = run(
        SHIM,
        "--log",
        "/run/log.json",
        "--log-format",
        "json",
        "create",
        "id",
        cwd=recorder,
        check=False,
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert json.loads(host.path("/run/log.json").read_text())["msg"] == result.stderr.strip()
    assert log()[-1]["container"] == "id"


@pytest.mark.parametrize("mistake", ["trust_env = 1", "not toml"])
def test_broken_settings_do_not_change_the_runtime(recorder, host, mistake):
    run(SHIM, "list", check=False)
    host.write("/etc/gpuhook/config.toml", f'runtime = "/run/recorder"\n{mistake}')
    assert run(SHIM, "list", check=False).returncode == 42


crun = pytest.mark.parametrize("runtime", ["crun"], indirect=True)
DENY_ALL = {"devices": [{"allow": False, "access": "rwm"}]}


@crun
@pytest.mark.parametrize("stage", [None, "createRuntime"], ids=["shim", "hook"])
@pytest.mark.parametrize("trouble", ["true", "rm -r /run/gpuhook", "echo {} >config.json"])
def test_an_update_keeps_the_grant_whatever_became_of_the_files(make, shimmed, stage, trouble):
    container = (make("0") if stage else shimmed("0")).start().write_config()  # as podman does
    run("sh", "-c", trouble, cwd=container.bundle)
    container.runtime = [SHIM]
    container.update(DENY_ALL)
    assert container.minors() == [2]


@crun
def test_an_update_that_would_revoke_for_want_of_state_is_refused(shimmed, host):
    script = '#!/bin/sh\ntest "$1" != state && exec crun --root=/run/odd "$@"'
    host.write(
        "/etc/gpuhook/conf.d/runtime.toml", f'runtime = "{host.write("/run/w", script, 0o755)}"'
    )
    shimmed().start().update(DENY_ALL)
    container = shimmed("0").start()
    with pytest.raises(AssertionError, match="would revoke the GPUs"):
        container.update(DENY_ALL)
    assert container.minors() == [2] and log()[-1]["event"] == "refused"


@crun
@pytest.mark.parametrize("root", [[], ["--root", "/run/shared-by-both"]])
@pytest.mark.parametrize("setting", ["", "runc", "crun"])
def test_it_reaches_the_runtime_that_owns_the_container(make, host, root, setting):
    host.write("/etc/gpuhook/config.toml", f'runtime = "{setting}"')
    for owner in ("runc", "crun"):
        container = make(runtime=[owner, *root]).start()
        container.runtime = [SHIM, *root]
        assert container.state()["status"] == "running"
        assert container.call("exec", "--cwd", "/", container.id, "echo", "x").stdout == "x\n"
        container.call("delete", "--force", container.id)
        assert run(owner, *root, "state", container.id, check=False).returncode


def test_two_engines_keep_their_own_runtimes_also_after_undo(engine_files):
    table = '[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]'
    main = put(
        Path("/"), "/etc/containerd/config.toml", f'version = 2\n{table}\nBinaryName = "crun"'
    )
    for engine in ("containerd", "docker"):
        gpuhook("setup", engine)
    texts = (main.read_text(), Path("/etc/docker/daemon.json").read_text())
    shims = [re.search(r'/etc/gpuhook/[^"]*', text)[0] for text in texts]
    for _ in range(2):
        assert [run(shim, "--version").stdout[:4] for shim in shims] == ["crun", "runc"]
        gpuhook("setup", "containerd", "--undo")

"""The standby that does the hook's work for the shim and for the NRI plugin."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from support import cri
from support.container import Refused, is_whole
from support.hosts import INFORMATION
from support.images import put
from support.nri import both, events, one, plugin
from support.programs import BIN, SHIM, children, hook_entry, log, run, wait_for

from gpuhook import sim
from gpuhook.base.linux.mounts import mounted


def doors():
    return list(Path("/run/gpuhook").glob("standby-*"))


def wrapper(host, script):
    """The shim's runtime. A busy machine must not let the hook overtake its standby."""
    wait = 'case $1 in create) until ls /run/gpuhook | grep -qx "standby-[0-9-]*"; do :; done; esac'
    path = host.write("/run/w", f"#!/bin/sh\n{wait}\n{script}", 0o755)
    host.write("/etc/gpuhook/config.toml", f'runtime = "{path}"')


@pytest.fixture
def shimmed(make, host, runtime):
    wrapper(host, f'exec {runtime[0]} "$@"')
    return lambda *markers: make(*markers, stage=None, runtime=[SHIM])


@both
@pytest.mark.parametrize("shell", ["dash", "bash", "busybox"])
def test_each_shell_hands_over_and_nothing_is_left(shimmed, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    with mounted(shutil.which(shell), os.path.realpath("/bin/sh")):
        container = shimmed("0").start()
        assert is_whole(container) and log()[-1]["standby"] and not doors()

        # The config that the shim wrote still serves without it.
        container.delete()
        container.config = json.loads((container.bundle / "config.json").read_text())
        container.runtime = ["runc"]
        assert is_whole(container.start()) and not log()[-1]["standby"]


def test_a_second_start_changes_nothing_in_the_config(shimmed):
    container = shimmed("0").start()
    container.delete()
    container.config = json.loads((container.bundle / "config.json").read_text())
    assert is_whole(container.start()) and log()[-1]["standby"]
    assert json.loads((container.bundle / "config.json").read_text()) == container.config


@both
def test_its_refusal_reaches_the_owner(shimmed):
    container = shimmed("0")
    os.truncate(container.rootfs / "etc/ld.so.cache", 1 << 30)
    with pytest.raises(Refused, match=r"gpuhook: the image.*larger than 16 MiB"):
        container.start()


def test_it_leaves_a_runtime_with_other_mounts_to_the_hook(shimmed, host):
    wrapper(host, 'exec unshare --mount runc "$@"')
    assert is_whole(shimmed("0").start()) and not log()[-1]["standby"]


@pytest.mark.parametrize("oddity", ["LC_ALL=C PYTHONUTF8=0 PYTHONCOERCECLOCALE=0", "<&-"])
def test_a_shim_that_was_started_oddly_leaves_none(shimmed, host, oddity):
    host.write("/etc/gpuhook/config.toml", 'runtime = "true"')
    bundle = shimmed("0").write_config().bundle
    run("sh", "-c", f"{oddity} {SHIM} create -b {bundle} x")
    assert json.loads((bundle / "config.json").read_text())["hooks"]["createRuntime"] == [
        hook_entry()
    ]


def test_it_ends_with_a_runtime_that_never_calls_the_hook(shimmed, host):
    wrapper(host, "exit 3")
    container = shimmed("0").write_config()
    assert run(SHIM, "create", "-b", container.bundle, "x", check=False, timeout=20).returncode == 3
    wait_for(lambda: not doors(), 10)


def test_starts_of_one_bundle_at_once_are_each_served(shimmed, host):
    host.write("/etc/gpuhook/config.toml", 'runtime = "runc"')
    container = shimmed("0")
    del container.config["linux"]["cgroupsPath"]
    container.config["process"]["args"] = ["sh", "-c", "ls /dev/nvidia2 && nvidia-smi"]
    container.write_config()
    with ThreadPoolExecutor(12) as pool:
        names = [f"{container.id}-{number}" for number in range(12)]
        results = pool.map(lambda name: run(SHIM, "run", "-b", container.bundle, name), names)
        assert all("simulated GPU" in result.stdout for result in results)
    assert sorted(entry["container"] for entry in events("granted")) == sorted(names)


def nursery_of(process):
    def found():
        tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
        pids = [int(pid) for task in tasks for pid in task.read_text().split()]
        return [pid for pid in pids if b"nursery" in Path(f"/proc/{pid}/cmdline").read_bytes()]

    return wait_for(found, 20)[0]


def create_and_await_door(engine, marker):
    container = engine.create(marker)
    wait_for(lambda: [door for door in doors() if "." not in door.name], 20)
    return container


@both
def test_the_plugins_standby_is_charged_to_the_engine(engine):
    own = Path(f"/sys/fs/cgroup/memory/gpuhook-test-plugin-{os.getpid()}")
    script = f'#!/bin/sh\necho 0 >{own}/cgroup.procs && exec {BIN}/gpuhook "$@"'
    (program := put(Path("/run"), "confined", script)).chmod(0o755)
    own.mkdir()
    try:
        with plugin(program=program) as process:
            container = create_and_await_door(engine, "1")
            engine.call("StartContainer", cri.field(1, container))
            pids = (process.pid, nursery_of(process), engine.process.pid)
            plugins, nurserys, engines = (Path(f"/proc/{n}/cgroup").read_text() for n in pids)
    finally:
        wait_for(lambda: not (own / "cgroup.procs").read_text(), 20)
        own.rmdir()
    assert plugins != nurserys == engines
    assert engine.minors(container) == [3] and events("granted")[0]["standby"]


@one
def test_a_start_does_without_a_nursery_that_was_killed_and_a_new_one_comes(engine):
    with plugin() as process:
        container = create_and_await_door(engine, "1")
        os.kill(nursery_of(process), signal.SIGKILL)
        engine.call("StartContainer", cri.field(1, container))
        assert engine.minors(container) == [3] and not events("granted")[0]["standby"]
        wait_for(lambda: engine.start("0") and events("granted")[-1]["standby"], 20)


@one
@pytest.mark.parametrize("victim", ["the standby", "the plugin"])
def test_a_kill_in_the_middle_of_its_work(engine, host, victim):
    information = host.path(INFORMATION.format(sim.address(0)))
    text = information.read_text()
    with plugin() as process, ThreadPoolExecutor() as pool:
        wait_for(Path("/run/gpuhook/watch.json").exists)
        os.kill(*children(process.pid), signal.SIGSTOP)  # the watcher must not be the one to read
        container, nursery = create_and_await_door(engine, "1"), nursery_of(process)
        information.unlink()
        os.mkfifo(information)
        start = pool.submit(engine.call, "StartContainer", cri.field(1, container))
        with information.open("w") as held:  # once the standby reads it
            information.unlink()
            information.write_text(text)
            if victim == "the standby":
                os.kill(*children(nursery), signal.SIGKILL)
                with pytest.raises(grpc.RpcError, match="served this start was killed"):
                    start.result()
                return
            process.kill()
            process.wait()
            held.write(text)
        start.result()
    assert engine.minors(container) == [3] and events("granted")[0]["standby"]


@one
def test_it_says_why_there_is_none(engine):
    script = f'#!/bin/sh\nexec unshare --mount {BIN}/gpuhook "$@"'
    (program := put(Path("/run"), "apart", script)).chmod(0o755)
    with plugin(program=program):
        assert "namespaces" in wait_for(lambda: events("no standbys"), 20)[0]["reason"]
        assert engine.minors(engine.start("1")) == [3] and not doors()

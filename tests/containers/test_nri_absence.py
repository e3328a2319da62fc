"""What happens when the NRI plugin has been away, on an engine with no hook of ours."""

import os
import shutil
import signal
import stat
from pathlib import Path

import pytest
from support import cri, nri
from support.hosts import DRIVER, INFORMATION, LIBS, add_amd
from support.images import put
from support.nri import both, events, is_running, one, plugin
from support.packages import dist
from support.programs import SHIM, children, run, wait_for

from gpuhook import sim
from gpuhook.base import linux


@both
def test_who_started_without_its_gpu_is_ended_and_no_one_else(engine):
    with plugin():
        served = engine.start("0")
    unserved, created = engine.start("1"), engine.create("2")
    bystanders = [served, engine.start(), engine.start(privileged=True), engine.start("void")]
    assert engine.minors(unserved) == []
    run("rm", "-r", "/run/gpuhook")
    with plugin():
        wait_for(lambda: not is_running(engine, unserved), 20)
        engine.call("StartContainer", cri.field(1, created))
        wait_for(lambda: len(events("ended")) == 2 and not is_running(engine, created), 20)
    assert all(is_running(engine, container) for container in bystanders)
    assert [e["container"] for e in events("ended")] == [unserved.decode(), created.decode()]


@one
def test_what_the_shim_served_is_not_ended(containerd):
    nri.configure(SHIM)
    with containerd() as engine:
        served = engine.start("0")
        run("rm", "-r", "/run/gpuhook")
        with plugin():
            assert engine.minors(engine.start("1")) == [3]
        assert is_running(engine, served) and not events("ended")


@one
def test_it_waits_for_the_engine_and_comes_back_after_being_dropped(containerd):
    with plugin(connected=False) as process:
        assert "enable_nri" in wait_for(lambda: events("disconnected"))[0]["reason"]
        for count in (1, 2):
            with containerd() as engine:
                nri.await_connection(count)
                assert engine.minors(engine.start("0")) == [2]
        with containerd() as engine:
            nri.await_connection(3)
            process.send_signal(signal.SIGSTOP)
            unserved = engine.start("0")
            process.send_signal(signal.SIGCONT)
            wait_for(lambda: not is_running(engine, unserved), 20)
            assert engine.minors(engine.start("0")) == [2]


def mount(source, destination):
    return cri.field(7, cri.field(1, destination), cri.field(2, str(source)))


@one
def test_only_the_kernels_denial_ends_a_container(engine, host):
    add_amd(host)
    os.mknod("/dev/nvidia2", stat.S_IFCHR | 0o666, os.makedev(195, 2))
    library, folder = put(Path("/run"), "own/libcuda.so.1", "x"), LIBS.removeprefix(DRIVER)
    in_debians_folder = mount(library, f"{folder}/nvidia/current/libcuda.so.550.1")
    drops = b"".join(cri.field(3, word) for word in ("probe", "without-sys-admin"))
    working = [
        engine.start(devices=["/dev/nvidia2"], more=in_debians_folder),
        engine.start(devices=["/dev/nvidia2"], more=mount(library, f"{folder}/libGLX_nvidia.so.0")),
        engine.start(more=mount("/dev/null", "/var/run/amd-container-devices/none")),
        engine.start("none"),
        engine.start(privileged=True, more=drops),
        engine.start("0", privileged=True),
        engine.start(
            "0", more=in_debians_folder
        ),  # its tool's grant is lost, but it has the GPU open
        # Its image may have the driver, and no one has allocated it the nodes for graphics.
        engine.start(devices=["/dev/nvidia2"], env=["NVIDIA_DRIVER_CAPABILITIES=all"]),
        engine.start("9"),
    ]
    denied = engine.start("0")
    with plugin():
        wait_for(lambda: not is_running(engine, denied) and len(events("unserved")) == 3, 20)
    assert all(is_running(engine, container) for container in working)
    assert {e["container"].encode() for e in events("unserved")} == {working[5], *working[7:]}
    assert ["195:2" in entry["reason"] for entry in events("ended")] == [True]


def test_it_fails_when_its_watcher_is_killed(host):
    with plugin(connected=False) as process:
        os.kill(*wait_for(lambda: children(process.pid), 20), signal.SIGKILL)
        assert process.wait(20) == 1


def test_a_check_of_the_node_ends_with_the_plugin(host):
    information = host.path(INFORMATION.format(sim.address(0)))
    information.unlink()
    os.mkfifo(information)  # the check hangs there
    with plugin(connected=False) as process:
        (watcher,) = wait_for(lambda: children(process.pid), 20)
        (check,) = wait_for(lambda: children(watcher), 20)
    wait_for(lambda: not linux.started(check), 5)


@pytest.fixture
def folder(scratch):
    (folder := scratch / "tree").mkdir()
    run("tar", "-C", folder, "--strip-components=1", "-xf", *dist().glob("*.tar.gz"))
    return folder


@one
def test_it_steps_aside_when_its_files_are_removed(folder, engine):
    with plugin(program=folder / "bin/gpuhook") as process:
        assert engine.minors(engine.start("0")) == [2]
        shutil.rmtree(folder)
        assert is_running(engine, engine.start(privileged=True)) and process.wait(20) == 1

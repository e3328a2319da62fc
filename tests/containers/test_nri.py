"""The NRI plugin, under the real containerd 2."""

import json
import os
import socket
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import cri, nri
from support.container import verdicts
from support.hosts import INFORMATION, swap_minors
from support.images import put
from support.nri import both, events, one, plugin
from support.programs import SHIM, gpuhook, log, run, wait_for

from gpuhook import sim
from gpuhook.base.linux.mounts import mounted

NETWORK_SETTINGS = f'[{cri.V3}.cni]\nbin_dirs = ["/usr/lib/cni"]\n'
ADDRESSES = {"type": "host-local", "subnet": "192.0.2.0/24"}
NETWORK = {"cniVersion": "1.0.0", "name": "test", "plugins": [{"type": "ptp", "ipam": ADDRESSES}]}
SETTINGS = "/etc/gpuhook/config.toml"


@both
def test_a_marker_is_served_and_outlasts_an_update(engine):
    with plugin():
        container, other = engine.start("1", env=["NVIDIA_GDRCOPY=enabled"]), engine.start()
        engine.update(container)
        assert engine.minors(container) == [3] and engine.minors(other) == []
    assert "gpuhook" in engine.execute(container, "probe", "dlopen", "libcuda.so.1")
    (grant,), (ignored,) = events("granted"), events("ignored")[-1:]
    assert (grant["source"], ignored["container"]) == ("marker", other.decode())
    assert "/dev/gdrdrv" in grant["devices"] and not any("engine" in n for n in grant["notes"])


@one
def test_the_hook_decides_on_privilege(engine, host):
    with plugin():
        engine.start(privileged=True)
        assert len(events("granted")[-1]["gpus"]) == 4
        host.write(SETTINGS, 'trust_env = "sys-admin"')
        assert engine.minors(engine.start()) == []
        assert engine.minors(engine.start("2")) == [0]


@one
def test_only_the_engines_word_for_a_namespace_is_trusted(engine, host):
    host.write(SETTINGS, 'trusted_namespaces = ["monitoring"]')
    forged = cri.field(
        10, cri.field(1, "io.kubernetes.cri.sandbox-namespace"), cri.field(2, "monitoring")
    )
    env = ["NVIDIA_VISIBLE_DEVICES=0,1", 'GPUHOOK_NRI=["monitoring",[]]']
    with plugin():
        assert engine.minors(engine.start(pod=engine.pod("monitoring"), env=env)) == [2, 3]
        assert events("granted")[-1]["source"] == "env"
        assert engine.minors(engine.start(pod=engine.pod("tenant"), env=env, more=forged)) == []


@both
def test_a_refusal_reaches_the_kubelet(engine):
    with plugin(), pytest.raises(grpc.RpcError, match=f"unknown GPU.*{sim.uuid(3)}"):
        engine.start("9")
    assert [entry["code"] for entry in events("refused")] == ["unknown-id"]


@one
def test_numbers_that_move_between_creation_and_start_are_refused(engine, host):
    with plugin():
        container = engine.create("0")
        host.majors["nvidia-uvm"] = 401
        host.publish_majors()
        with pytest.raises(grpc.RpcError, match="no longer its own"):
            engine.call("StartContainer", cri.field(1, container))


@one
@pytest.mark.parametrize("beside", ["the hook", "the shim", "a second plugin"])
def test_nothing_happens_twice(containerd, beside):
    if beside == "the hook":
        gpuhook("setup", "containerd")
    elif beside == "the shim":
        nri.configure(SHIM)
    with containerd() as engine, plugin():
        if beside == "a second plugin":
            with plugin():
                container = engine.start("0")
        else:
            container = engine.start("0")
        assert engine.minors(container) == [2] and len(events("granted")) == 1


@one
def test_a_hung_driver_stalls_no_answer(engine, host):
    information = host.path(INFORMATION.format(sim.address(0)))
    with plugin():
        wait_for(Path("/run/gpuhook/watch.json").exists)
        text = information.read_text()
        information.unlink()
        os.mkfifo(information)
        first, second = engine.create("1"), engine.create("2")
        information.rename(information.parent.parent / ".hung")  # the plugin still waits there
        information.write_text(text)
        for container, minors in ((first, [3]), (second, [0])):
            engine.call("StartContainer", cri.field(1, container))
            assert engine.minors(container) == minors
        assert engine.minors(engine.start()) == []
        assert len(events("left to the hook")) == 1 and not events("disconnected")


@one
def test_metrics(engine):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with plugin(f"--metrics-port={port}"):
        engine.start("0"), engine.start(), engine.start()
        with pytest.raises(grpc.RpcError):
            engine.start("9")
        wait_for(Path("/run/gpuhook/watch.json").exists)
        for _ in range(2):  # a second scrape counts nothing again
            text = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    verdicts = {
        (s.labels["verdict"], s.labels["reason"]): s.value for s in samples if "verdict" in s.labels
    }
    assert verdicts == {
        ("granted", "marker"): 1,
        ("ignored", "images-blanket"): 2,
        ("refused", "unknown-id"): 1,
    }
    (holder,) = [s.labels for s in samples if s.name == "gpuhook_gpu_holder"]
    assert (holder["gpu"], holder["pod"]) == (sim.uuid(0), events("granted")[0]["pod"])
    values = {sample.name: sample.value for sample in samples}
    assert values["gpuhook_nri_connected"] == values["gpuhook_nvidia_driver_ready"] == 1
    assert values["gpuhook_nri_answer_seconds_count"] >= 4 and log()


def test_idle_connections_use_up_nothing_and_block_no_probe(host):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    with plugin(f"--metrics-port={address[1]}", connected=False) as process, ExitStack() as stack:
        wait_for(lambda: events("disconnected"), 20)
        for _ in range(200):
            stack.enter_context(socket.create_connection(address))
        assert urllib.request.urlopen("http://{}:{}/livez".format(*address)).read() == b"ok\n"
        wait_for(lambda: len(os.listdir(f"/proc/{process.pid}/fd")) < 60, 4)


@one
def test_a_marker_works_in_a_pod_with_its_own_user_namespace(engine_files, runtime, archive, newer):
    if not Path("/usr/lib/cni/ptp").exists():
        pytest.skip("such a pod needs a network, and Debian's CNI plugins are not installed")
    if "idmap" not in run("runc", "features", check=False).stdout:
        pytest.skip("containerd needs runc 1.2 or newer for such a pod")
    nri.configure("runc", NETWORK_SETTINGS)
    put(Path("/"), "/etc/cni/net.d/test.conflist", json.dumps(NETWORK))
    os.mkdir("/run/dev")
    with (
        mounted("devtmpfs", "/run/dev", "devtmpfs"),  # as on real hosts: it cannot be ID-mapped
        mounted("/run/dev/null", "/dev/null"),
        cri.containerd(newer / "bin", archive, own_network=True) as engine,
    ):
        with pytest.raises(grpc.RpcError, match="mount"):
            engine.start("1", pod=engine.pod(users=True), users=True)
        with plugin():
            container = engine.start("1", pod=engine.pod(users=True), users=True)
        assert verdicts(engine.execute(container, "probe", "open", "/dev/nvidia3")) == [True]
        assert "1000000" in engine.execute(container, "cat", "/proc/self/uid_map")


@pytest.mark.parametrize("runtime", ["crun"], indirect=True)
@pytest.mark.parametrize("by_shim", [False, True])
def test_no_update_brings_back_a_number_that_was_withdrawn(containerd, host, by_shim):
    if by_shim:
        gpuhook("setup", "containerd")
    with containerd() as engine, ExitStack() as connected:
        connected.enter_context(plugin())
        container = engine.start("0")
        swap_minors(host)
        assert "Withdrew" in gpuhook("repair", check=False).stdout or events("withdrawn")
        if by_shim:  # which needs no plugin for it
            connected.close()
        with suppress(grpc.RpcError):
            engine.update(container)
        assert engine.minors(container) == []


@one
def test_a_privileged_container_that_asks_for_nothing_is_left_alone(engine):
    os.mknod("/dev/nvidia2", 0o20666, os.makedev(195, 2))
    with plugin():
        container = engine.start(privileged=True, env=["NVIDIA_VISIBLE_DEVICES=void"])
    (config,) = Path("/run/containerd").glob(f"*/*/{container.decode()}/config.json")
    assert "/dev/nvidia2" in config.read_text() and "gpuhook.hook" not in config.read_text()


@one
@pytest.mark.parametrize("adds", [{}, {"/dev/nvidia-modeset": 254}, {"/dev/nvidia0": 0}])
def test_a_wrapper_that_voids_the_variable_after_us(containerd, host, adds):
    """As the toolkit's runtime does."""
    host.write(SETTINGS, 'trusted_namespaces = ["default"]')
    nri.configure(nri.voiding_wrapper(adds))
    with containerd() as engine, plugin():
        container = engine.start(env=["NVIDIA_VISIBLE_DEVICES=0"])
        assert engine.minors(container) == [0] * ("/dev/nvidia0" in adds) + [2]

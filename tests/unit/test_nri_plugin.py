"""The plugin's answers, with this test in the engine's place."""

import json
import os
import socket
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest
from structlog import wrap_logger
from structlog.testing import CapturingLogger
from support import kubelet
from support.hosts import add_amd

from gpuhook.base import linux
from gpuhook.host import Host, records
from gpuhook.host.store import Store
from gpuhook.nri import creation, plugin, translate, unserved, wire
from gpuhook.nri.schema import messages

MARKER = {"source": b"/dev/null", "destination": b"/var/run/nvidia-container-devices/0"}
LOG = {"source": kubelet.termination_log()["source"].encode(), "type": b"bind"}
OPEN = {"resources": {"rules": [{"allow": True, "access": b"rwm"}]}}
GPU_NODE = {"path": b"/dev/nvidia2", "type": "c", "major": 195, "minor": 2}
OURS = {"create_runtime": [{"path": b"/usr/bin/gpuhook-hook"}]}


def rule(major, minor):
    numbers = {"major": {"value": major}, "minor": {"value": minor}}
    return {"allow": True, "type": "c", "access": b"rw"} | numbers


@pytest.fixture
def ours(paper, monkeypatch):
    store, lines = Store(str(paper.path("/run/gpuhook"))), CapturingLogger()
    monkeypatch.setattr(Host, "real", lambda: Host(store, prefix=str(paper.root)))
    monkeypatch.setattr(plugin, "FOLDER", store.folder)
    ours = plugin.Plugin(wrap_logger(lines, processors=[]), lambda _: None)
    ours.events = lambda: [call.kwargs for call in lines.calls]
    ours.store = store
    return ours


def ask(ours, method, message):
    return ours.reply_to(messages.Call(method=method, payload=message.SerializeToString()))


def create(ours, **container):
    subject = messages.Subject(pod={"namespace": b"a", "name": b"b"}, container=container)
    reply = ask(ours, "CreateContainer", subject)
    return reply.status.message or messages.CreationReply.FromString(reply.payload).adjust


def nodes(adjust):
    return [node.path.decode().removeprefix("/dev/") for node in adjust.linux.nodes]


def hooks(adjust):
    return len(adjust.hooks.create_runtime)


def logged(paper):
    path = paper.path("/var/log/gpuhook.log")
    return [json.loads(line)["event"] for line in path.open()] if path.exists() else []


def test_a_marker_gets_nodes_and_our_hook(ours):
    adjust = create(ours, mounts=[MARKER], env=[b"NVIDIA_VISIBLE_DEVICES=all"])
    assert nodes(adjust) == ["nvidia2", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"]
    told = json.loads(adjust.hooks.create_runtime[0].env[-1].partition(b"=")[2])
    assert (told["pod"], told["env"]) == ("a/b", {"NVIDIA_VISIBLE_DEVICES": "all"})
    assert [195, 2] in told["numbers"] and not adjust.mounts
    huge = create(ours, mounts=[MARKER], env=[b"NVIDIA_VISIBLE_DEVICES=" + b"0," * 9000])
    assert len(huge.hooks.create_runtime[0].env[-1]) < 300


def test_what_the_engine_has_is_not_given_again(ours):
    linux = {"nodes": [GPU_NODE, {"path": b"/dev/nvidiactl", "type": "c", "major": 10}]}
    adjust = create(ours, linux=linux | {"resources": {"rules": [rule(195, 2)]}})
    assert nodes(adjust) == ["nvidia-uvm", "nvidia-uvm-tools"]


def test_a_user_namespace_gets_plain_markers_and_only_the_hosts_own_nodes(ours, monkeypatch):
    fake = SimpleNamespace(stat=lambda path: path, device={"/dev/nvidia2": (195, 2)}.get)
    monkeypatch.setattr(creation, "files", fake)
    adjust = create(ours, mounts=[MARKER], linux={"namespaces": [{"type": "user"}]} | OPEN)
    assert [m.destination[:1] for m in adjust.mounts] == [b"-", b"/"]
    adjust = create(ours, mounts=[MARKER], linux={"namespaces": [{"type": "user"}]})
    assert nodes(adjust) == ["nvidia2"]


def test_who_asks_for_nothing_gets_nothing(ours, paper):
    add_amd(paper)
    host_nodes = [
        GPU_NODE,
        {"path": b"/dev/dri/renderD140", "type": "c", "major": 226, "minor": 140},
    ]
    log = {"source": b"/var/lib/kubelet/pods/u/containers/a/1", "type": b"bind"}
    void = {"env": [b"NVIDIA_VISIBLE_DEVICES=void"], "mounts": [log]}
    for container in ({}, {"linux": OPEN | {"nodes": host_nodes}}, void, void | {"linux": OPEN}):
        assert create(ours, **container) == messages.Adjustment()


def test_where_privilege_decides_the_hook_does(ours, paper):
    by_env = {"env": [b"NVIDIA_VISIBLE_DEVICES=0"]}
    for container in (by_env | {"linux": OPEN}, {"mounts": [MARKER], "linux": OPEN}):
        assert (nodes(adjust := create(ours, **container)), hooks(adjust)) == ([], 1)
    paper.write("/etc/gpuhook/config.toml", 'trust_env = "sys-admin"')
    assert (nodes(adjust := create(ours, **by_env)), hooks(adjust)) == ([], 1)
    assert "nvidia2" in nodes(create(ours, mounts=[MARKER]))
    unknown = create(ours, mounts=[MARKER | {"destination": MARKER["destination"] + b"9"}])
    assert (nodes(unknown), hooks(unknown)) == ([], 1)


@pytest.mark.parametrize("trust", ["privileged", "always"])
def test_where_a_module_must_be_loaded_the_hook_does(ours, paper, trust):
    paper.write("/etc/gpuhook/config.toml", f'trust_env = "{trust}"')
    del paper.majors["nvidia-uvm"]
    paper.publish_majors()
    assert (nodes(adjust := create(ours, mounts=[MARKER])), hooks(adjust)) == ([], 1)


@pytest.mark.parametrize(
    ("value", "entries", "added", "log"),
    [(b"0", {}, 0, ["ignored"]), (b"0", OURS, 1, []), (b"all", OURS, 0, [])],
)
def test_an_ignored_variable_is_logged_once(ours, paper, value, entries, added, log):
    adjust = create(ours, env=[b"NVIDIA_VISIBLE_DEVICES=" + value], hooks=entries)
    assert (hooks(adjust), logged(paper)) == (added, log)


def test_a_refusal_and_a_second_instance(ours, paper):
    unknown = MARKER | {"destination": MARKER["destination"] + b"9"}
    assert "gpuhook: unknown GPU" in create(ours, mounts=[unknown]) and logged(paper) == ["refused"]
    first = create(ours, mounts=[MARKER])
    assert hooks(create(ours, mounts=[MARKER], hooks=first.hooks)) == 0


def test_a_slow_or_failing_plan_is_left_to_the_hook(ours, monkeypatch):
    monkeypatch.setattr(plugin, "PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(creation, "edits_for", lambda *_, **__: 1 / 0)
    assert hooks(create(ours, mounts=[MARKER])) == 1
    done = threading.Event()
    monkeypatch.setattr(creation, "edits_for", lambda *_, **__: done.wait(5))
    assert [hooks(create(ours, mounts=[MARKER])) for _ in range(2)] == [1, 1]
    done.set()
    failed, slow = ours.events()
    assert "ZeroDivisionError" in failed["traceback"] and slow["reason"] == "the driver is slow"


def test_what_it_subscribes_to_and_what_it_does_not_know(ours):
    reply = ask(ours, "Configure", messages.Call())
    assert messages.Subscription.FromString(reply.payload).events == 0b11001000
    assert [ask(ours, name, messages.Call()).status.code for name in ("Odd", "Shutdown")] == [12, 0]


def test_each_running_container_that_asks_is_looked_at(ours, monkeypatch):
    seen = []
    monkeypatch.setattr(
        unserved, "judge", lambda spec, name, *_: seen.append((name, spec.pod)) or 1 / 0
    )
    pod = {"id": b"p", "namespace": b"a", "name": b"b"}

    def container(name, pid=5, mounts=(MARKER,)):
        return {"id": name, "pod_id": b"p", "pid": pid, "mounts": mounts}

    state = messages.State(pods=[pod], containers=[container(b"1")], more=True)
    assert (
        messages.StateReply.FromString(ask(ours, "Synchronize", state).payload).more and ours.fault
    )
    ask(
        ours, "Synchronize", messages.State(containers=[container(b"x", 0), container(b"y", 5, ())])
    )
    assert not ours.fault and records.has_plugin(ours.store)
    ask(ours, "PostStartContainer", messages.Subject(pod=pod, container=container(b"2")))
    ask(ours, "StateChange", messages.Change(pod=pod, container=container(b"3")))
    ours._janitor.shutdown()
    assert seen == [(name, "a/b") for name in "123"]
    assert [event["event"] for event in ours.events()].count("check failed") == 3


@pytest.mark.parametrize(
    ("facts", "is_refused"),
    [
        ({"has_moved": True, "by_crun": True}, True),
        ({"has_moved": True}, True),
        ({"has_moved": True, "by_crun": False}, False),
        ({"by_crun": True}, False),
    ],
)
def test_no_update_brings_a_moved_number_back(ours, facts, is_refused):
    update = messages.Subject(container={"pid": os.getpid()})
    assert not ask(ours, "UpdateContainer", update).status.code
    records.add(ours.store, {"pid": os.getpid(), "started": linux.started(os.getpid())} | facts)
    assert (
        "no longer its own" in ask(ours, "UpdateContainer", update).status.message
    ) == is_refused


def test_it_comes_back_ever_more_slowly_to_an_engine_that_drops_it(ours, tmp_path, monkeypatch):
    pauses, path = [], str(tmp_path / "nri.sock")
    refusal = messages.Reply(status={"code": 2, "message": "no"}).SerializeToString()
    refusal = wire.FRAME.pack(len(refusal), 1, wire.REPLY, 0) + refusal

    def engine():
        for count in range(3):
            with server.accept()[0] as peer:
                assert b"RegisterPlugin" in peer.recv(1000)
                peer.sendall((wire.CHUNK.pack(2, len(refusal)) + refusal) * bool(count))

    def sleep(seconds):
        pauses.append(seconds)
        if len(pauses) == 3:
            os.unlink(path)
        elif len(pauses) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(plugin, "time", SimpleNamespace(**vars(time) | {"sleep": sleep}))
    with socket.create_server(path, family=socket.AF_UNIX) as server:
        threading.Thread(target=engine, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            ours.run(path, {})
    assert pauses == [0.2, 0.4, 0.8, 0.2, 0.2]  # to ask whether it listens costs it nothing
    reasons = [event["reason"] for event in ours.events()]
    assert len(reasons) == 3 and all(
        map(str.__contains__, reasons, ["closed", "refuses", "enable_nri"])
    )


@pytest.mark.parametrize(
    ("container", "facts", "event"),
    [
        ({"mounts": [MARKER]}, {}, "ended"),
        ({"mounts": [MARKER]}, {"denied": []}, "unserved"),
        ({"mounts": [MARKER]}, {"driver": ["/libcuda.so.1"]}, None),
        ({"mounts": [MARKER]}, {"cgroup": "/another"}, None),
        ({"mounts": [MARKER | {"destination": MARKER["destination"] + b"9"}]}, {}, "unserved"),
        ({"mounts": [MARKER | {"destination": MARKER["destination"][:-1] + b"none"}]}, {}, None),
        ({"mounts": [MARKER | {"destination": MARKER["destination"][:-1] + b"all"}]}, {}, "ended"),
        ({"env": [b"NVIDIA_VISIBLE_DEVICES=1"], "mounts": [LOG]}, {}, "ended"),
        ({"env": [b"NVIDIA_VISIBLE_DEVICES=void"], "mounts": [LOG]}, {}, "unserved"),
        ({"env": [b"NVIDIA_VISIBLE_DEVICES=0"], "linux": OPEN}, {"denied": []}, "unserved"),
        ({"env": [b"NVIDIA_VISIBLE_DEVICES=0"]}, {}, None),
        ({"env": [b"NVIDIA_VISIBLE_DEVICES=all"], "linux": OPEN}, {}, None),
    ],
)
def test_who_is_ended(ours, paper, monkeypatch, container, facts, event):
    """containers/test_nri_absence.py has the kernel give these facts."""
    kubelet.write_record(paper, (kubelet.UID, "app", kubelet.answer("1")))
    monkeypatch.setattr(unserved.linux, "is_sys_admin", lambda _: True)
    monkeypatch.setattr(unserved.probe, "denied", lambda asked: [facts.get("denied", asked[0][1])])
    monkeypatch.setattr(unserved.inventory, "driver_mounts", lambda _: facts.get("driver"))
    monkeypatch.setattr(unserved, "folder_of", lambda _: facts.get("cgroup", "/id"))
    spec = translate.to_spec(messages.Pod(), messages.Container(**container))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        unserved.judge(spec, "id", process.pid, Host.real(), ours._log)
    assert [line["event"] for line in ours.events()] == [event] * bool(event)
    assert (process.returncode == -9) == (event == "ended")
    unserved.judge(spec, "id", process.pid, Host.real(), ours._log)  # it has ended meanwhile

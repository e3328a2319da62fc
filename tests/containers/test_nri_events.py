"""Kubernetes events, with an API server that is slow or away. tests/cluster has the real one."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
import pytest
from support.container import revoke
from support.images import put
from support.nri import events, one, plugin
from support.programs import gpuhook, log, wait_for

from gpuhook.kube.events import MAX_EVENTS, Outbox


@pytest.fixture
def api(host):
    """It answers once `is_up` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_PATCH(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.asked.set()
            server.is_up.wait()
            server.events.append(json.loads(body))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.events, server.asked, server.is_up = [], threading.Event(), threading.Event()
        parts = {"cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}
        parts |= {"user": {"token": "x"}, "context": {"cluster": "x", "user": "x"}}
        config = {f"{kind}s": [{"name": "x", kind: part}] for kind, part in parts.items()}
        put(Path("/run"), "kubeconfig", json.dumps(config | {"current-context": "x"}))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.is_up.set()
        server.shutdown()


@one
def test_a_slow_api_server_delays_no_start_and_loses_no_event(engine, api):
    with plugin("--kubeconfig=/run/kubeconfig"):
        engine.start(pod=(pod := engine.pod("team")))  # only its image's `all`
        with pytest.raises(grpc.RpcError):
            engine.start("9", pod=pod)
        assert api.asked.wait(20)
        assert engine.minors(engine.start("0", env=["NVIDIA_MOFED=enabled"], pod=pod)) == [2]
        api.is_up.set()
        wait_for(lambda: len(api.events) == 2, 30)
    assert [event["reason"] for event in api.events] == ["GPURefused", "GPUFeatureSkipped"]
    assert {event["involvedObject"]["namespace"] for event in api.events} == {"team"}
    assert not events("disconnected")


def test_a_lost_grant_and_a_repaired_one_are_told_once(make, host):
    container = make("0")
    facts = {"namespace": "a", "pod": "a/b", "uid": "u", "numbers": []}
    container.config["hooks"]["createRuntime"][0]["env"] += [f"GPUHOOK_NRI={json.dumps(facts)}"]
    forger = make("9")
    forger.config["annotations"] = {"io.kubernetes.pod.name": "b", "io.kubernetes.pod.uid": "u"}
    forger.refusal()
    revoke(container.start())
    gpuhook("repair")
    host.remove("/proc/driver/nvidia")
    for _ in range(2):
        gpuhook("repair", check=False)
    outbox = Outbox("node")
    for entry in log():
        outbox.add(entry)
    told = [(event["reason"], event["count"]) for event in outbox.unsent.values()]
    assert told == [("GPUGrantRepaired", 1), ("GPUGrantLost", 1)]


def test_events_that_repeat_are_counted_and_few_are_kept():
    outbox = Outbox("node")
    entry = {"event": "refused", "pod": "a/b", "pod_uid": "u", "timestamp": "now"}
    for number in (*range(MAX_EVENTS * 2), 1500):
        outbox.add(entry | {"reason": f"\x1b {number}"})
    assert len(outbox.unsent) == MAX_EVENTS
    assert [e["message"] for e in outbox.unsent.values() if e["count"] == 2] == ["\\x1b 1500"]

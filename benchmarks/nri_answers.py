"""The NRI plugin's time to answer, and its memory. This script stands in for the engine.

usage: nri_answers.py [CONTAINERS]
"""

import socket
import statistics
import sys
import time
from pathlib import Path

from support import nri
from support.hosts import MINORS

from gpuhook import sim
from gpuhook.nri import wire
from gpuhook.nri.schema import messages
from gpuhook.sim import namespace

SOCKET = "/run/nri.sock"
ENV = [f"SERVICE_{n}_PORT=tcp://192.0.2.1:{n}".encode() for n in range(40)]
MOUNTS = [{"source": b"/var/lib/%d" % n, "destination": b"/mnt/%d" % n} for n in range(15)]
MARKER = {"source": b"/dev/null", "destination": b"/var/run/nvidia-container-devices/0"}
CONTAINERS = {
    "no request": {"env": ENV, "mounts": MOUNTS},
    "env ignored and logged": {"env": [*ENV, b"NVIDIA_VISIBLE_DEVICES=all"], "mounts": MOUNTS},
    "a marker": {"env": ENV, "mounts": [*MOUNTS, MARKER]},
}


def memory(pid):
    """The proportional share of the plugin and its watcher, in MiB."""
    lists = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    pids = [pid, *" ".join(lists).split()]
    texts = (Path(f"/proc/{number}/smaps_rollup").read_text() for number in pids)
    return sum(int(text.partition("Pss:")[2].split()[0]) for text in texts) / 1024


def main(count):
    with (
        socket.create_server(SOCKET, family=socket.AF_UNIX) as server,
        nri.plugin("--socket", SOCKET, connected=False) as process,
        server.accept()[0] as peer,
    ):
        times = {name: [] for name in CONTAINERS}
        peer.recv(1 << 16)  # its registration
        for number in range(count):
            name = list(CONTAINERS)[number % 3]
            creation = messages.Subject(container=CONTAINERS[name] | {"id": b"%d" % number})
            call = messages.Call(method="CreateContainer", payload=creation.SerializeToString())
            body = call.SerializeToString()
            frame = wire.FRAME.pack(len(body), 1, wire.CALL, 0) + body
            began = time.perf_counter()
            peer.sendall(wire.CHUNK.pack(wire.THEIR_CALLS, len(frame)) + frame)
            reply = peer.recv(1 << 16)
            times[name].append((time.perf_counter() - began) * 1000)
            assert (b"/dev/nvidia2" in reply) == (name == "a marker")
            if number in (count // 10, count - 1):
                print(f"after {number + 1} containers: {memory(process.pid):.1f} MiB")
    for name, values in times.items():
        low, median, high = statistics.quantiles(values)
        print(f"{name:<24} {median:.2f} ms ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    with (
        namespace.private("gpuhook-bench-") as scratch,
        namespace.active(sim.SimulatedHost(scratch / "host").with_nvidia(MINORS)),
    ):
        main(int(sys.argv[1]) if sys.argv[1:] else 10_000)

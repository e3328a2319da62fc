"""Time added to CRI's CreateContainer and StartContainer, over containerd 2 alone.

Two containerds run side by side, alike but for our NRI plugin, which is connected to one.
"""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from figures import interleave, report
from support import cri, nri, real_files
from support.container import SHOW_SIMULATED_PROCFS
from support.images import put
from support.programs import log, run

BASE, OURS = "containerd alone", "gpuhook nri"
ENV = [f"SERVICE_{n}_PORT=tcp://192.0.2.1:{n}" for n in range(170)]
SETTINGS = f"""version = 3
{cri.TOP}state = "/run/{{name}}/state"
grpc.address = "/run/{{name}}/socket"
[plugins."io.containerd.nri.v1.nri"]
socket_path = "/run/{{name}}/nri.sock"
{cri.CRI_3}"""
RUNTIME = f"""[{cri.V3}.containerd.runtimes.%s]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "/run/base.json"
options.BinaryName = "%s"
options.SystemdCgroup = %s
"""


@contextmanager
def engines(stage, libraries=543):
    """For each variant, a function that starts a container, and returns its engine and id."""
    systemd = stage.options.systemd
    folder = Path("/opt/newer/usr/bin") if systemd else real_files.part("engines") / "usr/bin"
    base = json.loads(run(folder / "ctr", "oci", "spec").stdout)
    del base["process"]["rlimits"], base["linux"]["cgroupsPath"]
    put(
        Path("/run"),
        "base.json",
        json.dumps(base | {"hooks": {"prestart": [SHOW_SIMULATED_PROCFS]}}),
    )
    runtimes = {"runc": "runc"} | ({"nvidia": stage.peer.runtime()} if stage.peer else {})
    tables = "".join(RUNTIME % (*row, json.dumps(systemd)) for row in runtimes.items())
    archive = cri.write_archive(stage.image(libraries), stage.scratch / "image.tar", "")
    os.makedirs("/etc/cni", exist_ok=True)  # in this namespace's copy of /etc
    with ExitStack() as stack:

        def engine(name):
            file = put(Path("/run"), f"{name}/config.toml", SETTINGS.format(name=name) + tables)
            options = [f"--config={file}", f"--root=/run/{name}/root"]
            started = cri.containerd(folder, archive, *options, socket=f"/run/{name}/socket")
            return stack.enter_context(started)

        def starter(engine, *markers, handler="", wish="", more=b""):
            pod = engine.pod(handler=handler, parent="bench.slice" if systemd else "/")
            env = ENV + [f"NVIDIA_VISIBLE_DEVICES={wish}"] * bool(wish)
            return lambda: (engine, engine.start(*markers, pod=pod, env=env, more=more))

        plain, served = engine("plain"), engine("served")
        stack.enter_context(nri.plugin("--socket=/run/served/nri.sock"))
        variants = {BASE: starter(plain), OURS: starter(served, "0")}
        variants[f"{OURS}, no GPU"] = starter(served)
        if stage.peer:
            stack.callback(put(Path("/run"), "cdi/a.json", json.dumps(stage.peer.spec)).unlink)
            device = cri.field(17, cri.field(1, "nvidia.com/gpu=0"))
            variants["NVIDIA's runtime"] = starter(plain, handler="nvidia", wish="0")
            variants["NVIDIA's static CDI"] = starter(plain, more=device)
        yield variants


def check_and_remove(name, engine, container):
    has_gpu = name != BASE and "no GPU" not in name
    script = f"{' '.join(cri.PROBE)}; probe dlopen libcuda.so.1"
    *opened, library = engine.execute(container, "sh", "-c", script).splitlines()
    assert cri.open_minors(" ".join(opened[:4])) == [0] * has_gpu, name
    assert (library != "missing") == has_gpu, name
    engine.call("RemoveContainer", cri.field(1, container))


def milliseconds(name, start, count=1):
    with ThreadPoolExecutor(count) as pool:
        began = time.perf_counter()
        started = [start()] if count == 1 else list(pool.map(lambda _: start(), range(count)))
        spent = time.perf_counter() - began
        list(pool.map(lambda pair: check_and_remove(name, *pair), started))
    return spent * 1000


def through_cri(stage):
    with engines(stage) as variants:
        calls = {name: partial(milliseconds, name, start) for name, start in variants.items()}
        report("Through CRI, 1 GPU, 543 libraries", interleave(calls, stage.options.rounds), BASE)
        if not (stage.options.systemd or stage.options.brief):
            calls = {
                name: partial(call, 32) for name, call in calls.items() if "no GPU" not in name
            }
            report("Through CRI, 32 starts at once", interleave(calls, 5), BASE)


def cri_without_gpus(stage):
    """CreateContainer alone, whose noise is small enough to show what asking a plugin costs."""

    def create(engine, pod):
        began = time.perf_counter()
        container = engine.create(pod=pod, env=ENV)
        spent = time.perf_counter() - began
        engine.call("RemoveContainer", cri.field(1, container))
        return spent * 1000

    with engines(stage) as variants:
        found = {name: variants[name]()[0] for name in (BASE, f"{OURS}, no GPU")}
        calls = {name: partial(create, engine, engine.pod()) for name, engine in found.items()}
        report("CreateContainer without GPUs", interleave(calls, 300), BASE)


def load(stage):
    """1,000 starts through the plugin, 32 at a time, each checked."""
    with engines(stage) as variants, ThreadPoolExecutor(32) as pool:
        before, began = len(log()), time.perf_counter()
        list(pool.map(lambda _: check_and_remove(OURS, *variants[OURS]()), range(1000)))
        events = [entry["event"] for entry in log()[before:]]
    tally = {event: events.count(event) for event in set(events)}
    print(f"\n1,000 starts through NRI in {time.perf_counter() - began:.0f} s; logged: {tally}")

"""Time added to `runc create`, over runc alone."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from figures import interleave, report, timed
from stage import BARE
from support import kubelet
from support.container import Container
from support.images import put
from support.programs import SHIM, gpuhook, hook_entry

from gpuhook.base.linux.mounts import mounted
from gpuhook.host.kubelet import RECORD

CUDA_IMAGE = ["NVIDIA_REQUIRE_CUDA=cuda>=12.4 brand=tesla,driver>=470,driver<471"]
BASE = "runc alone"


def milliseconds(stage, how, before=None, **traits):
    container = stage.container(how, **traits)
    with container.cleanup:
        if before:
            before(container)
        container.start()
        assert container.minors() == container.expected, how
        assert (container.dlopen("libcuda.so.1") != "missing") == bool(container.expected), how
    return container.create_seconds * 1000


def table(stage, title, variants, **shared):
    variants = {BASE: {"how": "runc"}} | variants
    samples = interleave(
        {name: lambda v=v: milliseconds(stage, **shared | v) for name, v in variants.items()},
        stage.options.rounds,
    )
    report(title, samples, BASE)


def rivals(stage):
    rows = {"bare interpreter as a hook": {"how": "bare"}}
    if stage.peer:
        rows |= {
            "NVIDIA's runtime": {"how": "runtime"},
            "NVIDIA's static CDI": {"how": "their cdi"},
        }
    return rows


def starts(stage):
    ours = {
        "gpuhook-hook": {"how": "hook"},
        "gpuhook-runc and its hook": {"how": "shim"},
        "gpuhook's CDI spec": {"how": "our cdi"},
    }
    if stage.peer:
        ours["NVIDIA's static CDI, with gpuhook-cdi-hook"] = {"how": "their cdi, our hook"}
    cases = [(543, 1), (10, 1), (543, 8), (5000, 1)]
    for libraries, gpus in cases[: 1 if stage.options.systemd or stage.options.brief else None]:
        table(
            stage,
            f"{gpus} GPU, image with {libraries} more libraries",
            rivals(stage) | ours,
            libraries=libraries,
            gpus=gpus,
        )


def large_config(stage):
    rows = rivals(stage) | {"gpuhook-hook": {"how": "hook"}, "gpuhook-runc": {"how": "shim"}}
    table(stage, "1 GPU, config.json ten times as large", rows, padding=10)


def without_gpus(stage):
    rows = {name: row for name, row in rivals(stage).items() if "CDI" not in name}
    rows |= {"gpuhook-hook": {"how": "hook"}, "gpuhook-runc": {"how": "shim"}}
    rows["gpuhook-hook, env ignored and logged"] = {
        "how": "hook",
        "env": ["NVIDIA_VISIBLE_DEVICES=all"],
    }
    table(stage, "No GPU", rows, gpus=0)


def outside_runc(stage):
    """The same costs without runc's noise around them."""
    stage.host.write("/etc/gpuhook/config.toml", 'runtime = "true"')
    with ExitStack() as stack:
        states = []
        for env in ([], ["NVIDIA_VISIBLE_DEVICES=all"]):
            container = stage.container("hook", gpus=0, env=env).write_config()
            stack.enter_context(container.cleanup)
            states.append(
                json.dumps({"id": "x", "pid": 2, "bundle": str(container.bundle)}).encode()
            )
        plain = json.loads(states[0])["bundle"]
        commands = {
            "bare interpreter": lambda: timed(BARE["args"], states[0]),
            "gpuhook-hook, no request": lambda: timed(hook_entry()["args"], states[0]),
            "gpuhook-hook, env ignored and logged": lambda: timed(hook_entry()["args"], states[1]),
            "gpuhook-runc state, exec of `true` included": lambda: timed([SHIM, "state", "x"]),
            "gpuhook-runc create, exec of `true` included": lambda: timed(
                [SHIM, "create", "-b", plain, "x"]
            ),
        }
        report(
            "No GPU, called directly",
            interleave(commands, stage.options.rounds * 5),
            "bare interpreter",
        )
    stage.host.write("/etc/gpuhook/config.toml", 'runtime = "runc"')


def kubelets_record(stage):
    def allocate(container, pods):
        others = [(f"pod-{n}", "app", kubelet.answer("1")) for n in range(pods - 1)]
        ours = (kubelet.UID, "app", kubelet.answer("0"))
        record = kubelet.write_record(stage.host, *others, ours)
        put(Path("/"), RECORD, record.read_bytes())
        put(Path("/"), (log := kubelet.termination_log())["source"], "")
        container.with_mount(log)

    env = ["NVIDIA_VISIBLE_DEVICES=0"]
    variants = {"by a marker": {}, "the same image, started again": {"before": _used}} | {
        f"by the kubelet's record of {pods} pods": {
            "markers": False,
            "env": env,
            "before": partial(allocate, pods=pods),
        }
        for pods in (1, 500)
    }
    with mounted("tmpfs", "/var/lib", "tmpfs"):
        table(stage, "gpuhook-hook, 1 GPU", variants, how="hook")


def _used(container):
    container.start().delete()


def features(stage):
    stage.add_mig_devices()
    variants = {
        "plain": {},
        "MIG device by UUID, of 56": {"ids": ["MIG-0-3"]},
        "all capabilities": {"env": ["NVIDIA_DRIVER_CAPABILITIES=all"]},
        "a CUDA image's requirements": {"env": CUDA_IMAGE},
    }
    table(stage, "gpuhook-hook, 1 GPU", variants, how="hook")
    cold = {"before": lambda _: shutil.rmtree("/run/gpuhook")}
    prepared = {"before": lambda _: (shutil.rmtree("/run/gpuhook"), gpuhook("config", "warm"))}
    edited = {"before": lambda _: stage.host.write("/etc/gpuhook/config.toml", 'runtime = "runc"')}
    variants = {
        "after boot, with settings": cold,
        "after boot, with settings and a CUDA image": cold | {"env": CUDA_IMAGE},
        "after boot and gpuhook-warm.service, with a CUDA image": prepared | {"env": CUDA_IMAGE},
        "after a settings change": edited,
    }
    table(stage, "gpuhook-hook, first start", variants, how="hook")


def memory(stage):
    def measure(container):
        entry = container.config["hooks"]["createRuntime"][0]
        entry |= {
            "path": shutil.which("time"),
            "args": ["time", "-f", "%M", "-o", "/run/peak", *entry["args"]],
        }

    for _ in range(2):
        milliseconds(stage, "hook", before=measure, gpus=8, env=["NVIDIA_DRIVER_CAPABILITIES=all"])
    print(f"\nPeak memory of a warm hook: {int(Path('/run/peak').read_text()) / 1024:.1f} MiB")


def bursts(stage):
    def burst(how):
        with ExitStack() as stack:
            containers = [stage.container(how) for _ in range(64)]
            for container in containers:
                stack.enter_context(container.cleanup)
            began = time.perf_counter()
            with ThreadPoolExecutor(64) as pool:
                list(pool.map(Container.start, containers))
            spent = time.perf_counter() - began
            assert all(container.minors() == container.expected for container in containers)
        return spent * 1000

    hows = {BASE: "runc", "gpuhook-hook": "hook"} | {
        name: row["how"] for name, row in rivals(stage).items()
    }
    report(
        "64 starts at once, until all run",
        interleave({n: lambda h=h: burst(h) for n, h in hows.items()}, 5),
        BASE,
    )

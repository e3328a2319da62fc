"""Time added to `runc create`, over runc alone. Run it through scripts/bench.

All variants of a table run once in each round, in a shuffled order, each on a fresh overlay.
A figure is the median, over the rounds, of its difference from that round's runc alone, with
the quartiles of those differences. Every container is started and checked afterwards.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from peer import Peer
from support import real_files
from support.container import Container, apply_cdi
from support.hosts import DRIVER, LIBS, Nvml
from support.images import build_image, compile_c, put
from support.programs import BIN, HOOK, SHIM, TESTS, gpuhook, hook_entry, run

from gpuhook import sim
from gpuhook.apply.cgroup.group import MOUNT as CGROUPS
from gpuhook.apply.cgroup.group import is_unified
from gpuhook.base.linux.mounts import MS_BIND, mount, mounted
from gpuhook.base.programs import ENV
from gpuhook.sim import namespace
from gpuhook.sim.library import shared_object

PYTHON = Path(HOOK).read_text().split()[0].removeprefix("#!")
BARE = {"path": PYTHON, "args": [PYTHON, "-IS", "-c", "pass"], "env": hook_entry()["env"]}
CUDA_IMAGE = ["NVIDIA_REQUIRE_CUDA=cuda>=12.4 brand=tesla,driver>=470,driver<471"]
BASE = "runc alone"


class Bench:
    def __init__(self, scratch, options):
        self.scratch, self.options = scratch, options
        self.flags = ["--systemd-cgroup"] * options.systemd
        self.peer = options.peer and Peer(options.peer.resolve())
        self.images = {0: build_image(scratch / "image")}
        self.host = sim.SimulatedHost(scratch / "host")
        self.version = self.peer.version if self.peer else sim.VERSION
        self.libs = LIBS
        if options.systemd or real_files.lack("debian-13"):  # the guest has no room for them
            self.host.install_driver(version=self.version)
        else:
            self.install_real_driver()
        self.host.load_driver(self.version)
        for minor in range(8):
            self.host.add_gpu(minor)

    def install_real_driver(self):
        root = real_files.part("debian-13")
        for name in ("upper", "work", DRIVER):
            self.host.path(name).mkdir(parents=True)
        layers = (
            f"lowerdir={root},upperdir={self.host.path('upper')},workdir={self.host.path('work')}"
        )
        mount("overlay", self.host.path(DRIVER), "overlay", data=layers)
        self.libs = f"{LIBS}/nvidia/current"
        (library,) = self.host.path(self.libs).glob("libcuda.so.*.*")
        self.version = library.name.removeprefix("libcuda.so.")
        assert not self.peer or self.peer.version == self.version, "the mock is of another driver"

    def prepare(self):
        """Called once the simulated host is in place."""
        uvm = self.host.majors["nvidia-uvm"]
        nodes = {f"nvidia{n}": (195, n) for n in range(8)} | {
            "nvidiactl": (195, 255),
            "nvidia-modeset": (195, 254),
        }
        Path(DRIVER, "dev").mkdir(exist_ok=True)
        for name, numbers in (
            nodes | {"nvidia-uvm": (uvm, 0), "nvidia-uvm-tools": (uvm, 1)}
        ).items():
            run("mknod", "-m", "666", f"{DRIVER}/dev/{name}", "c", *numbers)
        self.host.write("/etc/gpuhook/config.toml", 'runtime = "runc"')
        if self.peer:
            self.peer.install(self.libs)
            os.environ["NVIDIA_CTK_CONFIG_FILE_PATH"] = self.peer.config
        self.spec = json.loads(gpuhook("cdi", "generate", "-o", "-").stdout)

    def image(self, libraries):
        if libraries not in self.images:
            rootfs = self.images[libraries] = self.scratch / f"image-{libraries}"
            run("cp", "-a", self.images[0], rootfs)
            words = random.Random(libraries)
            for number in range(libraries):
                stem = "".join(words.choices("abcdefghilmnoprstuvxX", k=6))
                name = f"lib{stem}{number % 7}.so.{number % 30}"
                put(rootfs, f"{LIBS.removeprefix(DRIVER)}/{name}.1", shared_object(name))
            run("ldconfig", "-r", rootfs)
        return self.images[libraries]

    def container(self, how, libraries=543, gpus=1, env=(), ids=None, padding=0):
        ids = ids or [str(index) for index in range(gpus)]
        program = {"shim": SHIM, "runtime": self.peer and self.peer.runtime()}.get(how, "runc")
        markers = ids if how in ("hook", "shim") else []
        stage = "createRuntime" if how == "hook" else None
        container = Container(
            self.scratch, self.image(libraries), [program, *self.flags], markers, env, stage
        )
        config = container.with_simulated_procfs().config
        # As large as a CRI-O pod's, which is 8 KB.
        config["process"]["env"] += [
            f"SERVICE_{n}_PORT=tcp://192.0.2.1:{n}" for n in range(170 * (padding or 1))
        ]
        if how == "bare":
            config["hooks"]["createRuntime"] = [BARE]
        elif how == "runtime" and ids:
            config["process"]["env"].append(f"NVIDIA_VISIBLE_DEVICES={','.join(ids)}")
        elif how in ("our cdi", "their cdi"):
            apply_cdi(
                config,
                self.spec if how == "our cdi" else self.peer.spec,
                "0" if gpus == 1 else "all",
            )
        container.expected = [] if how in ("runc", "bare") else list(range(gpus))
        return container

    def milliseconds(self, how, before=None, **traits):
        container = self.container(how, **traits)
        with container.cleanup:
            if before:
                before(container)
            container.start()
            assert container.minors() == container.expected, how
            assert (container.dlopen("libcuda.so.1") != "missing") == bool(container.expected), how
        return container.create_seconds * 1000

    def table(self, title, variants, **shared):
        variants = {BASE: {"how": "runc"}} | variants
        samples = interleave(
            {name: lambda v=v: self.milliseconds(**shared | v) for name, v in variants.items()},
            self.options.rounds,
        )
        report(title, samples, BASE)

    def rivals(self):
        rows = {"bare interpreter as a hook": {"how": "bare"}}
        if self.peer:
            rows |= {
                "NVIDIA's runtime": {"how": "runtime"},
                "NVIDIA's static CDI": {"how": "their cdi"},
            }
        return rows

    def starts(self):
        ours = {
            "gpuhook-hook": {"how": "hook"},
            "gpuhook-runc and its hook": {"how": "shim"},
            "gpuhook's CDI spec": {"how": "our cdi"},
        }
        cases = [(543, 1), (0, 1), (543, 8), (5000, 1)]
        for libraries, gpus in cases[: 1 if self.options.systemd or self.options.brief else None]:
            self.table(
                f"{gpus} GPU, image with {libraries} more libraries",
                self.rivals() | ours,
                libraries=libraries,
                gpus=gpus,
            )

    def large_config(self):
        rows = self.rivals() | {"gpuhook-hook": {"how": "hook"}, "gpuhook-runc": {"how": "shim"}}
        self.table("1 GPU, config.json ten times as large", rows, padding=10)

    def without_gpus(self):
        rows = {name: row for name, row in self.rivals().items() if "CDI" not in name}
        rows |= {"gpuhook-hook": {"how": "hook"}, "gpuhook-runc": {"how": "shim"}}
        rows["gpuhook-hook, env ignored and logged"] = {
            "how": "hook",
            "env": ["NVIDIA_VISIBLE_DEVICES=all"],
        }
        self.table("No GPU", rows, gpus=0)

    def outside_runc(self):
        """The same costs without runc's noise around them."""
        self.host.write("/etc/gpuhook/config.toml", 'runtime = "true"')
        with ExitStack() as stack:
            states = []
            for env in ([], ["NVIDIA_VISIBLE_DEVICES=all"]):
                container = self.container("hook", gpus=0, env=env).write_config()
                stack.enter_context(container.cleanup)
                states.append(
                    json.dumps({"id": "x", "pid": 2, "bundle": str(container.bundle)}).encode()
                )
            plain = json.loads(states[0])["bundle"]
            commands = {
                "bare interpreter": lambda: timed(BARE["args"], states[0]),
                "gpuhook-hook, no request": lambda: timed(hook_entry()["args"], states[0]),
                "gpuhook-hook, env ignored and logged": lambda: timed(
                    hook_entry()["args"], states[1]
                ),
                "gpuhook-runc state, exec of `true` included": lambda: timed([SHIM, "state", "x"]),
                "gpuhook-runc create, exec of `true` included": lambda: timed(
                    [SHIM, "create", "-b", plain, "x"]
                ),
            }
            report(
                "No GPU, called directly",
                interleave(commands, self.options.rounds * 5),
                "bare interpreter",
            )
        self.host.write("/etc/gpuhook/config.toml", 'runtime = "runc"')

    def features(self):
        flags = ("-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1")
        library = compile_c(TESTS / "support/c/nvml.c", self.scratch / "nvml.so", *flags)
        nvml = Nvml(self.host, library)  # it has MIG devices, so it takes the mock's place
        os.replace(
            f"{LIBS}/libnvidia-ml.so.{sim.VERSION}", f"{self.libs}/libnvidia-ml.so.{self.version}"
        )
        for index in range(8):
            for place in range(7):
                nvml.add_mig(index, place, place + 7, f"MIG-{index}-{place}")
        variants = {
            "plain": {},
            "MIG device by UUID, of 56": {"ids": ["MIG-0-3"]},
            "all capabilities": {"env": ["NVIDIA_DRIVER_CAPABILITIES=all"]},
            "a CUDA image's requirements": {"env": CUDA_IMAGE},
        }
        self.table("gpuhook-hook, 1 GPU", variants, how="hook")
        cold = {"before": lambda _: shutil.rmtree("/run/gpuhook")}
        edited = {
            "before": lambda _: self.host.write("/etc/gpuhook/config.toml", 'runtime = "runc"')
        }
        variants = {
            "after boot, with settings": cold,
            "after boot, with settings and a CUDA image": cold | {"env": CUDA_IMAGE},
            "after a settings change": edited,
        }
        self.table("gpuhook-hook, first start", variants, how="hook")

    def memory(self):
        def measure(container):
            entry = container.config["hooks"]["createRuntime"][0]
            entry |= {
                "path": shutil.which("time"),
                "args": ["time", "-f", "%M", "-o", "/run/peak", *entry["args"]],
            }

        for _ in range(2):
            self.milliseconds(
                "hook", before=measure, gpus=8, env=["NVIDIA_DRIVER_CAPABILITIES=all"]
            )
        print(f"\nPeak memory of a warm hook: {int(Path('/run/peak').read_text()) / 1024:.1f} MiB")

    def bursts(self):
        def burst(how):
            with ExitStack() as stack:
                containers = [self.container(how) for _ in range(32)]
                for container in containers:
                    stack.enter_context(container.cleanup)
                began = time.perf_counter()
                with ThreadPoolExecutor(32) as pool:
                    list(pool.map(Container.start, containers))
                spent = time.perf_counter() - began
                assert all(container.minors() == container.expected for container in containers)
            return spent * 1000

        hows = {BASE: "runc", "gpuhook-hook": "hook"} | {
            name: row["how"] for name, row in self.rivals().items()
        }
        report(
            "32 starts at once, until all run",
            interleave({n: lambda h=h: burst(h) for n, h in hows.items()}, 5),
            BASE,
        )

    def commands(self):
        with ExitStack() as stack:
            for index in range(8):
                container = self.container("hook", ids=[str(index)])
                stack.enter_context(container.cleanup)
                container.start()
            lines = [
                "--help",
                "hook-config",
                f"inspect {container.bundle}",
                f"inspect {container.bundle} --json",
                "list",
                "list --json",
                "status",
                "status --json",
                "repair",
                "doctor",
                "doctor --json",
                "config",
                "cdi generate -o -",
                "setup containerd --dry-run",
            ]
            calls = {
                line.replace(str(container.bundle), "BUNDLE"): lambda line=line: timed(
                    [BIN / "gpuhook", *line.split()]
                )
                for line in lines
            }
            report("Commands, with 8 GPU containers running", interleave(calls, 7), None)


def timed(command, data=b""):
    began = time.perf_counter()
    result = subprocess.run(command, input=data, stdout=subprocess.DEVNULL, env=ENV)
    assert result.returncode == 0 or "doctor" in command  # no engine is set up here
    return (time.perf_counter() - began) * 1000


def interleave(calls, rounds):
    samples = {name: [] for name in calls}
    order, shuffler = list(calls), random.Random(0)
    for _ in range(rounds + 2):
        shuffler.shuffle(order)
        for name in order:
            samples[name].append(calls[name]())
    return {name: values[2:] for name, values in samples.items()}  # two rounds warm the caches


def report(title, samples, base):
    baseline = samples.pop(base) if base else None
    print(
        f"\n{title}: ms"
        + (f" added to {base} ({statistics.median(baseline):.1f} ms)" if base else "")
    )
    for name, values in samples.items():
        low, median, high = statistics.quantiles(
            [a - b for a, b in zip(values, baseline, strict=True)] if base else values
        )
        print(f"  {name:<46} {median:7.1f}  ({low:.1f} to {high:.1f})", flush=True)


def main():
    parts = [
        "starts",
        "large_config",
        "without_gpus",
        "outside_runc",
        "bursts",
        "memory",
        "commands",
        "features",
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument("--peer", type=Path, help=Peer.__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--brief", action="store_true", help="only the first table of starts")
    parser.add_argument("--systemd", action="store_true", help="use the systemd cgroup driver")
    options = parser.parse_args()
    with namespace.private("gpuhook-bench-") as scratch, ExitStack() as stack:
        if not is_unified():
            stack.enter_context(mounted("cgroup2", CGROUPS, "cgroup2"))
        bench = Bench(scratch, options)
        for name in ("systemd", "dbus") if options.systemd else ():
            bench.host.path(f"/run/{name}").mkdir()
            mount(f"/run/{name}", bench.host.path(f"/run/{name}"), flags=MS_BIND)
        stack.enter_context(namespace.active(bench.host))
        bench.prepare()
        print(
            run("runc", "--version").stdout.splitlines()[0], "|", run(PYTHON, "-V").stdout.strip()
        )
        for part in parts:
            if part in (options.parts or parts):
                getattr(bench, part)()


if __name__ == "__main__":
    main()

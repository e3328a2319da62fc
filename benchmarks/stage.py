"""The simulated host, the images and the containers that every benchmark uses."""

import json
import os
import random
from pathlib import Path

from peer import Peer
from support import real_files
from support.container import Container, apply_cdi
from support.hosts import DRIVER, LIBS, Nvml
from support.images import build_image, compile_c, put
from support.programs import BIN, HOOK, SHIM, TESTS, gpuhook, hook_entry, run

from gpuhook import sim
from gpuhook.base.linux.mounts import mount
from gpuhook.sim.library import shared_object

PYTHON = Path(HOOK).read_text().split()[0].removeprefix("#!")
BARE = {"path": PYTHON, "args": [PYTHON, "-IS", "-c", "pass"], "env": hook_entry()["env"]}


class Stage:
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
        self.specs = {"our cdi": json.loads(gpuhook("cdi", "generate", "-o", "-").stdout)}
        if self.peer:
            text = json.dumps(self.peer.spec)
            mixed = text.replace(f"{self.peer.folder}/nvidia-cdi-hook", f"{BIN}/gpuhook-cdi-hook")
            self.specs |= {"their cdi": self.peer.spec, "their cdi, our hook": json.loads(mixed)}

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

    def container(self, how, libraries=543, gpus=1, env=(), ids=None, padding=0, markers=True):
        ids = ids or [str(index) for index in range(gpus)]
        program = {"shim": SHIM, "runtime": self.peer and self.peer.runtime()}.get(how, "runc")
        markers = ids if how in ("hook", "shim") and markers else []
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
        elif how in self.specs:
            apply_cdi(config, self.specs[how], "0" if gpus == 1 else "all")
        container.expected = [] if how in ("runc", "bare") else list(range(gpus))
        return container

    def add_mig_devices(self):
        """56 of them. Our stand-in for NVML knows them, so it takes the mock's place."""
        if Path("/run/nvml").exists():
            return
        flags = ("-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1")
        library = compile_c(TESTS / "support/c/nvml.c", self.scratch / "nvml.so", *flags)
        nvml = Nvml(self.host, library)
        os.replace(
            f"{LIBS}/libnvidia-ml.so.{sim.VERSION}", f"{self.libs}/libnvidia-ml.so.{self.version}"
        )
        for index in range(8):
            for place in range(7):
                nvml.add_mig(index, place, place + 7, f"MIG-{index}-{place}")

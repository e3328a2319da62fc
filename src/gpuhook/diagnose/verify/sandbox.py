"""Short containers that need no image: their root holds this interpreter, and nothing else."""

import ctypes
import json
import os
import select
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from stat import S_IFCHR
from subprocess import DEVNULL, PIPE

from ...base import files, linux
from ...base.linux import mounts
from ...base.programs import ENV
from ...host import Host
from ...model.errors import Refusal
from ...model.plan import Gpu
from ...model.rules import Numbers
from ...oci.bundle import Config
from ...vendors import inventory, probe
from .. import containers, selinux

PYTHON = os.path.realpath(sys.executable)
PYTHON_RUNS = [PYTHON, "-IS", "-c"]
PROBE = Path(probe.__file__).read_text()
# A policy may let a container use no descriptor of ours, so it opens its own.
CONNECT = """import os
os.dup2(os.open("/output", os.O_WRONLY | os.O_APPEND), 2)
os.dup2(os.open("/answers", os.O_WRONLY | os.O_NONBLOCK), 1)
os.dup2(os.open("/questions", os.O_RDONLY | os.O_NONBLOCK), 0)
os.set_blocking(0, True)
"""
GLIBC_PARTS = ("libm.so.6", "libdl.so.2", "librt.so.1", "libpthread.so.0")  # the driver needs them
UNUSED = "*-packages config-* test idlelib ensurepip tkinter *.opt-?.pyc"
ANSWER_SECONDS = 120  # a cold GPU can take many seconds to initialise


@dataclass
class Answer:
    """The probe's. Devices are named "major:minor", and libraries by their usual names."""

    allowed: dict[str, bool]
    opened: dict[str, int]  # the errno
    uuids: dict[str, list[str]]
    errors: dict[str, str]  # also the "kernel"'s


class Container:
    def __init__(self, runtime: list[str], name: str, rootfs: Path, opened: files.Owner) -> None:
        self._runtime, self._name, self._log = runtime, name, rootfs / "output"
        for path in (pipes := (rootfs / "questions", rootfs / "answers")):
            path.unlink(missing_ok=True)
            os.mkfifo(path)
        self._questions, self._answers = (opened.own(os.open(p, os.O_RDWR)) for p in pipes)
        run = [*runtime, "run", "--bundle", str(rootfs.parent), name]
        self._log.write_text("")
        with self._log.open("a") as log:
            self.process = subprocess.Popen(run, stdin=DEVNULL, stdout=log, stderr=log)
        self._end = opened.own(linux.pidfd_open(self.process.pid))

    def ask(self, devices: Numbers, *, libraries: bool = False, kernel: bool = False) -> Answer:
        question = json.dumps({"devices": devices, "libraries": libraries, "kernel": kernel})
        os.write(self._questions, question.encode() + b"\n")
        line = b""
        while not line.endswith(b"\n"):
            ready = select.select([self._answers, self._end], [], [], ANSWER_SECONDS)[0]
            if not ready:
                raise Refusal(f"no answer in {ANSWER_SECONDS} seconds", "look for NVRM in `dmesg`")
            if self._answers not in ready:
                output = " ".join(self._log.read_text(errors="replace").split())[-1500:]
                raise Refusal(f"the container ended: {output}", "see gpuhook's log")
            line += os.read(self._answers, 1 << 16)
        return Answer(**json.loads(line))

    def update(self) -> str:
        """As a kubelet's CPU manager does. Returns why the runtime refused, if it did."""
        command = [*self._runtime, "update", "--resources", "-", self._name]
        for resources in ({"cpu": {"shares": 512}}, {}):  # a host may lack the controller
            text = json.dumps(resources)
            result = subprocess.run(command, input=text, capture_output=True, text=True)
            if not result.returncode:
                return ""
        return result.stderr.strip()


class Sandbox:
    def __init__(self, folder: Path, runtime: str, host: Host) -> None:
        self.systemd = os.path.isdir("/run/systemd/system")
        self._runtime = [runtime, f"--root={folder}/state", *["--systemd-cgroup"] * self.systemd]
        self._folder, self._host = folder, host
        self._rootfs, self.labels = folder / "rootfs", selinux.of_containers(host)
        self._rootfs.mkdir()
        if self.labels:
            mounts.mount("tmpfs", self._rootfs, "tmpfs", data=f'context="{self.labels.file}"')
        # A copy of the standard library, since a confined container may not read every folder.
        paths = sysconfig.get_paths(vars={"platbase": sys.base_exec_prefix})
        for top in {os.path.realpath(paths[name]) for name in ("stdlib", "platstdlib")}:
            ignore = shutil.ignore_patterns(*UNUSED.split())
            shutil.copytree(
                top, f"{self._rootfs}{top}", symlinks=True, ignore=ignore, dirs_exist_ok=True
            )
        for program in (PYTHON, getattr(sys.modules[ctypes.Array.__module__], "__file__", PYTHON)):
            containers.copy_program(program, self._rootfs, os.path.realpath(program))
        libc = next(self._rootfs.rglob("libc.so.6"))
        for name in GLIBC_PARTS:
            if (path := Path("/", libc.relative_to(self._rootfs)).with_name(name)).exists():
                containers.copy_program(path, self._rootfs, str(path))
        # The image has no loader cache that would tell of unusual folders.
        folders = {f"/{p.parent.relative_to(self._rootfs)}" for p in self._rootfs.rglob("lib*.so*")}
        self._env = [f"LD_LIBRARY_PATH={':'.join(sorted(folders))}"]

    def add_probes(self, devices: Numbers) -> None:
        """A node for every GPU, as a tenant could bring along."""
        (self._rootfs / "probe").mkdir()
        for major, minor in devices:
            path = self._rootfs / f"probe/{major}:{minor}"
            os.mknod(path, S_IFCHR | 0o600, os.makedev(major, minor))

    @contextmanager
    def container(self, gpu: Gpu | None) -> Iterator[Container]:
        """It ends with its input, so also if we are killed."""
        name = f"gpuhook-verify-{os.urandom(4).hex()}"
        (self._folder / "config.json").write_text(json.dumps(self._config(name, gpu)))
        with files.Owner() as opened:
            container = Container(self._runtime, name, self._rootfs, opened)
            try:
                yield container
            finally:
                subprocess.run([*self._runtime, "kill", name, "KILL"], capture_output=True)
                opened.close()  # for one that the runtime is still creating
                container.process.wait()

    def _config(self, name: str, gpu: Gpu | None) -> Config:
        config = containers.config([*PYTHON_RUNS, CONNECT + PROBE], self._env, [])
        if self.labels:
            config["process"]["selinuxLabel"], config["linux"]["mountLabel"] = self.labels
        sysfs = {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]}
        config["mounts"].append(sysfs)
        if gpu:
            config["mounts"].append(containers.marker(gpu.lasting_id, gpu.vendor))
        config["annotations"] = {"run.oci.hooks.stderr": "/dev/stderr"}  # else crun drops it
        config["linux"]["cgroupsPath"] = ("system.slice:verify:" if self.systemd else "/") + name
        return config

    def ask_host(self, uuid: str, *, kernel: bool = False) -> Answer:
        """The same question outside any container, for one GPU where a library can be told so."""
        libraries, env = inventory.core_libraries(self._host), ENV | probe.only(uuid)
        question = json.dumps({"devices": [], "libraries": True, "kernel": kernel})
        try:
            output = subprocess.check_output(
                [*PYTHON_RUNS, PROBE, *libraries],
                input=question.encode(),
                env=env,
                timeout=ANSWER_SECONDS,
                stderr=PIPE,
            )
            return Answer(**json.loads(output))
        except subprocess.SubprocessError, ValueError:
            raise Refusal("the driver's libraries fail on the host", "run nvidia-smi") from None

"""Short containers that need no image: their root holds this interpreter, and nothing else."""

import ctypes
import json
import os
import select
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_IFCHR
from subprocess import PIPE

from ...base.programs import ENV
from ...host import Host
from ...model.errors import Refusal
from ...model.plan import Gpu
from ...model.rules import Numbers
from ...oci.bundle import Config
from ...vendors import inventory, probe
from .. import containers

PYTHON = os.path.realpath(sys.executable)
PROBE = [PYTHON, "-IS", "-c", Path(probe.__file__).read_text()]
GLIBC_PARTS = ("libm.so.6", "libdl.so.2", "librt.so.1", "libpthread.so.0")  # the driver needs them
ANSWER_SECONDS = 120  # a cold GPU can take many seconds to initialise


@dataclass
class Answer:
    """The probe's. Devices are named "major:minor", and libraries by their usual names."""

    allowed: dict[str, bool]
    opened: dict[str, int]  # the errno
    uuids: dict[str, list[str]]
    errors: dict[str, str]  # also the "kernel"'s


class Container:
    def __init__(self, runtime: list[str], name: str, process: subprocess.Popen[str], log: Path):
        self._runtime, self._name, self._process, self._log = runtime, name, process, log

    def ask(self, devices: Numbers, *, libraries: bool = False, kernel: bool = False) -> Answer:
        assert self._process.stdin and self._process.stdout
        question = json.dumps({"devices": devices, "libraries": libraries, "kernel": kernel})
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), question.encode() + b"\n")
        if not select.select([self._process.stdout], [], [], ANSWER_SECONDS)[0]:
            raise Refusal(f"no answer in {ANSWER_SECONDS} seconds", "look for NVRM in `dmesg`")
        if line := self._process.stdout.readline():
            return Answer(**json.loads(line))
        self._process.wait()
        output = " ".join(self._log.read_text(errors="replace").split())[-1500:]
        raise Refusal(f"the container ended: {output}", "see gpuhook's log")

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
        self._rootfs = folder / "rootfs"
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
        log = self._folder / "output"
        run = [*self._runtime, "run", "--bundle", str(self._folder), name]
        with log.open("w") as errors:
            process = subprocess.Popen(run, stdin=PIPE, stdout=PIPE, stderr=errors, text=True)
        with process:
            try:
                yield Container(self._runtime, name, process, log)
            finally:
                subprocess.run([*self._runtime, "kill", name, "KILL"], capture_output=True)

    def _config(self, name: str, gpu: Gpu | None) -> Config:
        config = containers.config(PROBE, self._env, [])
        paths = sysconfig.get_paths(vars={"platbase": sys.base_exec_prefix})
        for path in sorted({os.path.realpath(paths[name]) for name in ("stdlib", "platstdlib")}):
            bind = {"type": "bind", "source": path, "options": ["rbind", "ro"]}
            config["mounts"].append({"destination": path} | bind)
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
                [*PROBE, *libraries],
                input=question.encode(),
                env=env,
                timeout=ANSWER_SECONDS,
                stderr=PIPE,
            )
            return Answer(**json.loads(output))
        except subprocess.SubprocessError, ValueError:
            raise Refusal("the driver's libraries fail on the host", "run nvidia-smi") from None

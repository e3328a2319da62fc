"""A ready-built NVIDIA Container Toolkit, on its mock NVML, set up on the simulated host."""

import json
import shutil
from pathlib import Path

from support.hosts import DRIVER
from support.programs import run


class Peer:
    """`folder` holds nvidia-container-runtime, nvidia-ctk, nvidia-cdi-hook and the mock."""

    def __init__(self, folder):
        self.folder = folder
        self.nvml = max(folder.glob("libnvidia-ml.so.*.*"))
        self.version = self.nvml.name.removeprefix("libnvidia-ml.so.")
        self.config = "/run/peer.toml"

    def install(self, libs):
        shutil.copy(self.nvml, libs)
        Path(DRIVER, "etc/ld.so.conf").touch()
        run("ldconfig", "-r", DRIVER)
        hook = self.folder / "nvidia-cdi-hook"
        with open(self.config, "w") as file:
            file.write(
                f'[nvidia-container-cli]\nroot = "{DRIVER}"\n[nvidia-ctk]\npath = "{hook}"\n'
            )
            file.write('[nvidia-container-runtime]\nruntimes = ["runc"]\n')
        generate = [
            "cdi",
            "generate",
            "--format=json",
            f"--driver-root={DRIVER}",
            f"--nvidia-cdi-hook-path={hook}",
        ]
        self.spec = json.loads(run(self.folder / "nvidia-ctk", *generate).stdout)

    def runtime(self):
        return str(self.folder / "nvidia-container-runtime")

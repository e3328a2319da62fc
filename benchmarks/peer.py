"""A ready-built NVIDIA Container Toolkit, on its mock NVML, set up on the simulated host."""

import json
import shutil
from pathlib import Path

from harness import DRIVER, run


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


def apply_cdi(config, spec, name):
    """What an engine does with a CDI device, before it calls the runtime."""
    (device,) = [device for device in spec["devices"] if device["name"] == name]
    for edits in (spec["containerEdits"], device["containerEdits"]):
        config["process"]["env"] += edits.get("env", [])
        for mount in edits.get("mounts", []):
            paths = {"source": mount["hostPath"], "destination": mount["containerPath"]}
            config["mounts"].append(paths | {"options": mount["options"]})
        for node in edits.get("deviceNodes", []):
            numbers = {"type": "c", "major": node["major"], "minor": node.get("minor", 0)}
            config["linux"].setdefault("devices", []).append(
                {"path": node["path"], "fileMode": 0o666} | numbers
            )
            config["linux"]["resources"]["devices"].append(
                {"allow": True, "access": "rwm"} | numbers
            )
        for hook in edits.get("hooks", []):
            entry = {key: value for key, value in hook.items() if key != "hookName"}
            config["hooks"].setdefault(hook["hookName"], []).append(entry)

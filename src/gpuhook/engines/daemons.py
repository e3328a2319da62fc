"""containerd and Docker, which have no hooks.d: they get the hook in a base spec, or the shim."""

import json
import os
from pathlib import Path

from ..errors import Refusal
from ..fastjson import Json
from ..installation import STAGES, hook_entry, is_our_hook, which
from ..linux import child
from .documents import Edit, dig, load, under

CONTAINERD = "/etc/containerd/config.toml"
BASE_SPEC = "/etc/containerd/gpuhook-base-spec.json"
DOCKER = "/etc/docker/daemon.json"
RUNTIME_SETTING = "/etc/gpuhook/conf.d/10-runtime.toml"
# Engines call us through these links. When the package is removed they are turned to the real
# runtime and to `true`, so that an engine that still names them goes on starting containers.
LINKS = "/etc/gpuhook/links"
SHIM = f"{LINKS}/gpuhook-runc"
CRI_PLUGINS = {1: "cri", 2: "io.containerd.grpc.v1.cri", 3: "io.containerd.cri.v1.runtime"}


class Containerd:
    """The default CRI runtime, as the main file and its imports define it."""

    def __init__(self, root: Path) -> None:
        main = load(under(root, CONTAINERD))
        self.version = main.get("version", 1 if main else 2)
        self.is_new = not main
        top = ["plugins", CRI_PLUGINS[min(self.version, 3)], "containerd"]
        patterns = [os.path.join(os.path.dirname(CONTAINERD), p) for p in main.get("imports", [])]
        imported = [p for pattern in patterns for p in sorted(root.glob(pattern.lstrip("/")))]
        layers = {CONTAINERD: main} | {f"/{p.relative_to(root)}": load(p) for p in imported}
        self._layers = list(layers.values())
        self.keys = [*top, "runtimes", self._last([*top, "default_runtime_name"]) or "runc"]
        drop_ins = [p for p in patterns if p.endswith("/*.toml")]
        if self.version >= 3 and drop_ins:
            self.file = drop_ins[-1].replace("*", "zz-gpuhook")
        else:  # 1.x replaces a plugin's whole table with an imported one
            setters = [path for path, data in layers.items() if dig(data, top[:2])]
            self.file = setters[-1] if setters else CONTAINERD
        self.is_disabled = any("cri" in name for name in main.get("disabled_plugins", []))

    def _last(self, keys: list[str]) -> Json:
        return next(filter(None, (dig(data, keys) for data in reversed(self._layers))), None)

    def get(self, *keys: str) -> Json:
        return self._last([*self.keys, *keys])

    def binary(self) -> str:
        return str(self.get("options", "BinaryName") or "runc")

    def hooks(self, root: Path) -> list[Json]:
        path = self.get("base_runtime_spec")
        stages = (load(under(root, path)).get("hooks") if path else None) or {}
        return [hook for stage in STAGES for hook in stages.get(stage) or []]


def containerd_edits(root: Path, via: str | None) -> list[Edit]:
    config = Containerd(root)
    binary = config.binary()
    if binary.endswith("gpuhook-runc"):
        return []
    changes = []
    if config.is_new or not under(root, config.file).exists():
        changes.append(Edit(config.file, ["version"], config.version))
    if not config.get("runtime_type"):
        changes.append(Edit(config.file, [*config.keys, "runtime_type"], "io.containerd.runc.v2"))
    # containerd's updates carry a device list, and crun would revoke a hook's grant with it.
    if via == "shim" or (via is None and is_crun(binary)):
        shim = Edit(config.file, [*config.keys, "options", "BinaryName"], SHIM)
        return [*_keep_runtime(binary), *changes, shim]
    if any(map(is_our_hook, config.hooks(root))):
        return []
    entry = hook_entry()
    if len(entry["args"]) == 2:  # packaged
        entry["path"] = entry["args"][0] = f"{LINKS}/gpuhook-hook"
    if path := config.get("base_runtime_spec"):
        others = dig(load(under(root, path)), ["hooks", STAGES[0]]) or []
        return [Edit(path, ["hooks", STAGES[0]], [*others, entry])]
    spec = _default_spec() | {"hooks": {STAGES[0]: [entry]}}
    base = [Edit(BASE_SPEC, [key], value) for key, value in spec.items()]
    return [*base, *changes, Edit(config.file, [*config.keys, "base_runtime_spec"], BASE_SPEC)]


def is_crun(binary: str) -> bool:
    return any("crun" in os.path.basename(os.path.realpath(p)) for p in which(binary) or [binary])


def _default_spec() -> Json:
    result = child.run(["ctr", "oci", "spec"], 10)
    if not result.ok:
        raise Refusal(f"`ctr oci spec` failed: {result.failure}", "use --via shim")
    spec = json.loads(result.output)
    # The CRI plugin drops these from its built-in spec, but not from a base spec.
    spec["process"].pop("rlimits", None)
    spec["linux"].pop("cgroupsPath", None)
    return spec


def _keep_runtime(binary: str) -> list[Edit]:
    """The shim is to run what the engine ran, unless that is runc or NVIDIA's own wrapper."""
    usual = binary == "runc" or "nvidia-container-runtime" in binary
    return [] if usual else [Edit(RUNTIME_SETTING, ["runtime"], binary)]


def docker_binary(root: Path) -> str:
    daemon = load(under(root, DOCKER))
    name = daemon.get("default-runtime", "runc")
    return str(dig(daemon, ["runtimes", name, "path"]) or name)


def docker_edits(root: Path) -> list[Edit]:
    binary = docker_binary(root)
    if binary.endswith("gpuhook-runc"):
        return []
    return [
        *_keep_runtime(binary),
        Edit(DOCKER, ["runtimes", "gpuhook"], {"path": SHIM}),
        Edit(DOCKER, ["default-runtime"], "gpuhook"),
    ]

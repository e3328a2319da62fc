"""Checks of the engines and runtimes."""

import os
import re
from pathlib import Path

from .. import cdi, engines
from ..engines import daemons, hooks_d
from ..fastjson import Json
from ..host import Host
from ..installation import is_our_hook, which
from ..linux import child
from .finding import Finding, Findings

ROOT = Path("/")
NVIDIA_TOOLS = ("nvidia-container-runtime", "nvidia-container-toolkit")
# Runtime, first and last affected version, fault, remedy.
RUNTIME_FAULTS = (
    ("runc", (0,), (1, 0, 0, 93), "access(F_OK) fails on granted devices", "1.0.0-rc94"),
    ("runc", (1, 1, 3), (1, 1, 6, 999), "devices without a /dev/char link go at a reload", "1.1.7"),
    ("crun", (0,), (1, 18, 999), "an update resets the unit's device list", "1.19"),
)


def registration(_host: Host) -> Findings:
    present = engines.installed()
    if not present:
        yield Finding("engines", "warn", "no container engine is installed", "install one")
    for engine in present:
        if engine == "containerd" and daemons.Containerd(ROOT).is_disabled:
            continue  # it serves only Docker
        hooks, runtime = _hooks_and_runtime(engine)
        yield _is_called(engine, list(hooks.values()), runtime, "docker" in present)
        programs = {place: str(hook.get("path")) for place, hook in hooks.items()}
        for place, program in (programs | {f"{engine}'s default runtime": runtime}).items():
            if any(tool in program for tool in NVIDIA_TOOLS) and not _is_ours(program):
                message = f"{place} runs {program}, which lets any container take GPUs by env"
                remedy = "remove it (GPU Operator: toolkit.enabled=false)"
                yield Finding("nvidia-toolkit", "fail", message, remedy)
    for path in cdi.rivals("nvidia.com/gpu"):
        message = f"{path} hands out GPUs by CDI, past gpuhook's policy"
        yield Finding("nvidia-toolkit", "warn", message, "remove it, then: gpuhook cdi generate")


def _hooks_and_runtime(engine: str) -> tuple[dict[str, Json], str]:
    """The engine's hooks, by where each is set, and its default runtime."""
    if engine == "docker":
        return {}, daemons.docker_binary(ROOT)
    if engine == "containerd":
        config = daemons.Containerd(ROOT)
        spec = config.get("base_runtime_spec")
        hooks = enumerate(config.hooks(ROOT), 1)
        return {f"hook {number} of {spec}": hook for number, hook in hooks}, config.binary()
    by_path = hooks_d.hooks(engine, ROOT)
    return {str(path): hook for path, hook in by_path.items()}, _default_runtime(engine)


def _is_called(engine: str, hooks: list[Json], runtime: str, has_docker: bool) -> Finding:
    by_flag = engine == "docker" and any(map(_is_ours, which("nvidia-container-runtime-hook")))
    if not (any(map(is_our_hook, hooks)) or runtime.endswith("gpuhook-runc") or by_flag):
        spare = engine == "containerd" and has_docker  # Docker brings one that nothing else uses
        message, remedy = f"{engine} does not call gpuhook", f"run: gpuhook setup {engine}"
        return Finding("engines", "warn" if spare else "fail", message, remedy)
    if engine == "containerd" and daemons.is_crun(runtime):
        message = "containerd's updates make crun revoke a hook's grants"
        return Finding("engines", "fail", message, "run: gpuhook setup containerd --via shim")
    return Finding("engines", "ok", f"{engine} calls gpuhook")


def _is_ours(program: str) -> bool:
    return os.path.realpath(program).endswith("gpuhook-hook")


def _default_runtime(engine: str) -> str:
    if engine == "podman":
        name = hooks_d.last(engine, ROOT, ["engine", "runtime"]) or ""
        paths = hooks_d.last(engine, ROOT, ["engine", "runtimes", name])
        return str(paths[0] if paths else name)
    name = hooks_d.last(engine, ROOT, ["crio", "runtime", "default_runtime"]) or ""
    return str(
        hooks_d.last(engine, ROOT, ["crio", "runtime", "runtimes", name, "runtime_path"]) or name
    )


def runtimes(_host: Host) -> Findings:
    for name in ("runc", "crun"):
        for path in which(name)[:1]:
            banner = child.run([path, "--version"], 5).output.decode(errors="replace")
            match = re.search(r"version (\d+(?:\.\d+)*)(?:[-~]rc\.?(\d+))?", banner)
            if not match:
                continue
            version = (*map(int, match[1].split(".")), *([int(match[2])] if match[2] else []))
            if name == "runc" and not match[2]:
                version += (999,)  # a release comes after its candidates
            label = f"{name} {match[0].removeprefix('version ')}"
            faults = [
                Finding(
                    "runtimes", "warn", f"{label}: {fault}", f"upgrade to {name} {fixed} or newer"
                )
                for runtime, first, last, fault, fixed in RUNTIME_FAULTS
                if runtime == name and first <= version <= last
            ]
            if name == "crun" and version >= (1, 23):
                message = (
                    f"{label}: a daemon-reload can drop the filter of a container without GPUs"
                )
                remedy = "keep CAP_MKNOD from tenants, or use runc"
                faults.append(Finding("runtimes", "warn", message, remedy))
            yield from faults or [Finding("runtimes", "ok", label)]

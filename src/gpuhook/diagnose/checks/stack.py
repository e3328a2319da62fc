"""Checks of the engines and runtimes."""

import os
import re
from pathlib import Path

from ... import setup
from ...base.linux import child
from ...base.programs import which
from ...host import Host, records
from ...model.errors import Refusal
from ...model.finding import Finding, Findings
from ...node import cdi
from ...oci.entry import is_our_hook
from ...setup import links
from ...setup.documents import Root, dig
from ...setup.facts import Survey
from ...vendors import DOCKERS_HOOK, RUNTIME_NAME
from . import specs

# Runtime, first and last affected version, fault, remedy.
RUNTIME_FAULTS = (
    ("runc", (0,), (1, 0, 0, 93), "access(F_OK) fails on granted devices", "1.0.0-rc94"),
    ("runc", (1, 1, 3), (1, 1, 6, 999), "devices without a /dev/char link go at a reload", "1.1.7"),
    ("crun", (0,), (1, 18, 999), "an update resets the unit's device list", "1.19"),
)


def registration(host: Host) -> Findings:
    present = setup.installed()
    if not present:
        yield Finding("engines", "warn", "no container engine is installed", "install one")
    cdi_folders = list(cdi.FOLDERS)
    for engine in present:
        try:
            found = setup.survey(engine, Root(Path("/")))
            findings = list(_of_engine(engine, found, present, host)) if found else []
            cdi_folders += map(Path, found.cdi_folders if found else ())
        except Refusal as error:
            findings = [Finding("engines", "fail", error.cause, error.remedy)]
        for finding in findings:
            if finding.verdict == "fail" and not setup.is_in_use(engine):
                finding.verdict, finding.message = "warn", f"(idle) {finding.message}"
            yield finding
    yield from specs.check({folder.resolve() for folder in cdi_folders}, host)


def _of_engine(engine: str, found: Survey, present: list[str], host: Host) -> Findings:
    if engine in ("containerd", "crio") and records.has_plugin(host.store):
        yield Finding("engines", "ok", f"{engine} calls gpuhook through NRI")
    else:
        yield _is_called(engine, found, has_docker="docker" in present)
    yield from _ways_past_us(engine, found)


def _ways_past_us(engine: str, found: Survey) -> Findings:
    """Any pod can choose any runtime, by its RuntimeClass."""
    hooks = found.hooks | found.other_hooks
    programs = {where: str(dig(hook, ["path"])) for where, hook in hooks.items()}
    for name, binary in found.runtimes.items():
        is_default = binary == found.default
        programs[f"{engine}'s {'default runtime' if is_default else f'runtime {name}'}"] = binary
    for where, program in programs.items():
        if links.is_gpu_wrapper(program):
            message = f"{where} runs {program}, which lets any container take GPUs by env"
            can_take_over = where not in hooks and links.is_toolkits(program)
            remedy = f"run: gpuhook setup {engine}" if can_take_over else "remove it"
            yield Finding("nvidia-toolkit", "fail", message, remedy)


def _is_called(engine: str, found: Survey, *, has_docker: bool) -> Finding:
    by_flag = engine == "docker" and _has_dockers_hook()
    by_shim = links.is_shim(found.default)
    if not (any(map(is_our_hook, found.hooks.values())) or by_shim or by_flag):
        if links.is_shim(found.runtimes.get(RUNTIME_NAME, "")) or any(
            map(is_our_hook, found.other_hooks.values())
        ):
            return Finding("engines", "ok", f"{engine} calls gpuhook, but not by default")
        spare = engine == "containerd" and has_docker  # Docker brings one that nothing else uses
        message, remedy = f"{engine} does not call gpuhook", f"run: gpuhook setup {engine}"
        return Finding("engines", "warn" if spare else "fail", message, remedy)
    if not by_shim and links.is_crun(found.default) and _updates_carry_devices(engine):
        message = f"{engine}'s updates make crun revoke a hook's grants"
        remedy = f"run: gpuhook setup {engine}" + " --via shim" * (engine == "containerd")
        return Finding("engines", "fail", message, remedy)
    return Finding("engines", "ok", f"{engine} calls gpuhook")


def _updates_carry_devices(engine: str) -> bool:
    if engine != "podman":
        return engine == "containerd"
    version = re.search(rb"version (\d+)", child.run(["podman", "--version"], 5).output)
    return bool(version and int(version[1]) >= 5)


def _has_dockers_hook() -> bool:
    return any(os.path.realpath(path).endswith("gpuhook-hook") for path in which(DOCKERS_HOOK))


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
                (fault, f"upgrade to {name} {fixed} or newer")
                for runtime, first, last, fault, fixed in RUNTIME_FAULTS
                if runtime == name and first <= version <= last
            ]
            if name == "crun" and version >= (1, 23):
                fault = "a daemon-reload can drop the filter of a container without GPUs"
                faults.append((fault, "keep CAP_MKNOD from tenants, or use runc"))
            found = [Finding("runtimes", "warn", f"{label}: {f}", remedy) for f, remedy in faults]
            yield from found or [Finding("runtimes", "ok", label)]

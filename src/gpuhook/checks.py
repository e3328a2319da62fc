"""What `gpuhook doctor` looks at. Each check yields findings with an exact remedy."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from . import cdi, engines, files, grants, journal, start
from .engines import daemons, hooks_d
from .errors import Refusal
from .host import Host
from .installation import is_our_hook, which
from .linux import child
from .policy import DRIVER_SIGNS
from .vendors import drm
from .vendors.nvidia import driver, gpus

ROOT = Path("/")
RECENT_SECONDS = 3600
NVIDIA_TOOLS = ("nvidia-container-runtime", "nvidia-container-toolkit")
# Runtime, first and last affected version, fault, remedy.
RUNTIME_FAULTS = (
    ("runc", (0,), (1, 0, 0, 93), "access(F_OK) fails on granted devices", "1.0.0-rc94"),
    ("runc", (1, 1, 3), (1, 1, 6, 999), "devices without a /dev/char link go at a reload", "1.1.7"),
    ("crun", (0,), (1, 18, 999), "an update resets the unit's device list", "1.19"),
)


@dataclass
class Finding:
    check: str
    verdict: Literal["ok", "warn", "fail"]
    message: str
    remedy: str = ""


Findings = Iterator[Finding]


def settings(host: Host) -> Findings:
    if host.settings.error:
        yield Finding(
            "settings", "fail", host.settings.error, "mend it; see `gpuhook config check`"
        )
    else:
        yield Finding("settings", "ok", f'valid; trust_env = "{host.settings.trust_env}"')


def kernel(_host: Host) -> Findings:
    start.check_kernel(os.uname().release)
    yield Finding("kernel", "ok", f"Linux {os.uname().release}")


def drivers(host: Host) -> Findings:
    others = [gpu for vendor in ("amd", "intel") for gpu in drm.discover(vendor, host)]
    if others:
        yield Finding("drivers", "ok", f"{len(others)} AMD or Intel GPUs")
    pci = "/sys/bus/pci/devices"
    has_card = any(host.text(f"{pci}/{n}/vendor").strip() == "0x10de" for n in host.names(pci))
    if others and not has_card and not host.exists(DRIVER_SIGNS["nvidia"]):
        return
    version = gpus.driver_version(host)
    cards = gpus.read(host)
    root = driver.find(host, version)["root"] or "/"
    yield Finding("drivers", "ok", f"NVIDIA {version}, {len(cards)} GPUs, libraries under {root}")
    for card in cards:
        if card.minor is None:
            message = f"GPU {card.index} ({card.address}) does not answer"
            yield Finding("drivers", "fail", message, "look for NVRM errors in `dmesg`")
        elif not card.uuid:
            message = f"GPU {card.index} shows no UUID yet"
            yield Finding("drivers", "warn", message, "run: nvidia-smi -pm 1")


def modules(host: Host) -> Findings:
    if not host.exists(DRIVER_SIGNS["nvidia"]):
        return
    if host.major("nvidia-uvm") is None:
        verdict: Literal["warn", "fail"] = "warn" if host.settings.load_modules else "fail"
        yield Finding("modules", verdict, "nvidia-uvm is not loaded", "run: modprobe nvidia-uvm")
    else:
        yield Finding("modules", "ok", "nvidia-uvm is loaded")
    paths = ["/dev/nvidiactl", *(["/dev/nvidia-uvm"] if host.major("nvidia-uvm") else [])]
    paths += [f"/dev/nvidia{card.minor}" for card in gpus.read(host) if card.minor is not None]
    roots = driver.device_roots(host)
    if missing := [path for path in paths if not any(host.exists(r + path) for r in roots)]:
        message = f"the host lacks {', '.join(missing)}; only rootless engines need them"
        yield Finding("nodes", "warn", message, "run: nvidia-smi && nvidia-modprobe -u -c 0")
    if host.major("gdrdrv"):
        yield Finding("gdrdrv", "ok", "loaded")
    elif any("gdrdrv is not loaded" in str(entry.get("notes")) for entry in _recent(host)):
        message = "containers asked for gdrcopy, but gdrdrv is not loaded"
        remedy = "run: modprobe gdrdrv (GPU Operator: gdrcopy.enabled=true)"
        yield Finding("gdrdrv", "warn", message, remedy)
    else:
        yield Finding("gdrdrv", "ok", "not loaded, and no container has asked for it lately")


def registration(_host: Host) -> Findings:
    present = engines.installed()
    if not present:
        yield Finding("engines", "warn", "no container engine is installed", "install one")
    for engine in present:
        if engine == "containerd" and (config := daemons.Containerd(ROOT)).is_disabled:
            continue  # it serves only Docker
        if engine in hooks_d.LAYOUTS:
            hooks = hooks_d.hooks(engine, ROOT)
            binary = _default_runtime(engine)
        elif engine == "containerd":
            hooks = {
                Path(f"{config.get('base_runtime_spec')}#{n}"): hook
                for n, hook in enumerate(config.hooks(ROOT))
            }
            binary = config.binary()
        else:
            hooks, binary = {}, daemons.docker_binary(ROOT)
        by_flag = engine == "docker" and any(map(_is_ours, which("nvidia-container-runtime-hook")))
        if any(map(is_our_hook, hooks.values())) or binary.endswith("gpuhook-runc") or by_flag:
            yield Finding("engines", "ok", f"{engine} calls gpuhook")
            if engine == "containerd" and os.path.basename(binary) == "crun":
                message = "containerd's updates make crun revoke a hook's grants"
                yield Finding(
                    "engines", "fail", message, "run: gpuhook setup containerd --via shim"
                )
        else:
            # Docker brings a containerd that nothing else uses.
            verdict: Literal["warn", "fail"] = (
                "warn" if engine == "containerd" and "docker" in present else "fail"
            )
            message = f"{engine} does not call gpuhook"
            yield Finding("engines", verdict, message, f"run: gpuhook setup {engine}")
        rivals = {str(path): str(hook.get("path")) for path, hook in hooks.items()}
        for place, program in (rivals | {f"{engine}'s default runtime": binary}).items():
            if any(tool in program for tool in NVIDIA_TOOLS) and not _is_ours(program):
                message = f"{place} runs {program}, which lets any container take GPUs by env"
                remedy = "remove it (GPU Operator: toolkit.enabled=false)"
                yield Finding("nvidia-toolkit", "fail", message, remedy)
    for path in cdi.rivals("nvidia.com/gpu"):
        message = f"{path} hands out GPUs by CDI, past gpuhook's policy"
        yield Finding("nvidia-toolkit", "warn", message, "remove it, or: gpuhook cdi generate")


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


def _recent(host: Host) -> list[dict[str, object]]:
    """The last hour of the log, as far as its last MiB reaches."""
    if "recent" not in host.memo:
        since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - RECENT_SECONDS))
        path = journal.path(host)
        text = files.text(path + ".1")[-(1 << 20) :] + files.text(path)
        entries = []
        for line in text[-(1 << 20) :].splitlines():
            try:
                entries.append(dict(json.loads(line)))
            except (ValueError, TypeError):
                continue
        host.memo["recent"] = [e for e in entries if str(e.get("timestamp")) >= since]
    return list(host.memo["recent"])


def denials(host: Host) -> Findings:
    found = []
    for entry in _recent(host):
        who = entry.get("pod") or str(entry.get("container"))[:12]
        wish, reason = str(entry.get("request")), str(entry.get("reason"))
        if entry.get("event") == "refused":
            found.append(Finding("denials", "warn", f"{who} was refused", reason))
        elif entry.get("event") != "ignored" or "not privileged" not in reason:
            continue
        elif "CAP_SYS_ADMIN" in reason:
            message = f"{who} has CAP_SYS_ADMIN but is not privileged, so its {wish} was ignored"
            remedy = "if it is the device plugin, set its securityContext.privileged=true"
            found.append(Finding("denials", "warn", message, remedy))
        elif not wish.endswith("'all'"):  # `all` comes from images, ids from a device plugin
            remedy = "set the plugin's DEVICE_LIST_STRATEGY=volume-mounts or PASS_DEVICE_SPECS=true"
            found.append(
                Finding("denials", "warn", f"{who} got no GPU: it has only {wish}", remedy)
            )
    latest = list({finding.message: finding for finding in found}.values())[-5:]
    yield from latest or [Finding("denials", "ok", "none in the last hour")]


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


def selinux(host: Host) -> Findings:
    if host.text("/sys/fs/selinux/enforce").strip() != "1":
        yield Finding("selinux", "ok", "not enforcing")
        return
    booleans = "/sys/fs/selinux/booleans"
    if host.text(f"{booleans}/container_use_devices").startswith("1"):
        message = "container_use_devices is on; gpuhook does not need it"
        yield Finding("selinux", "warn", message, "run: setsebool -P container_use_devices off")
    yield Finding("selinux", "ok", "enforcing; nodes carry each container's own label")


def lost_grants(host: Host) -> Findings:
    if os.geteuid():
        message = "running containers and recent denials were not checked"
        yield Finding("grants", "warn", message, "run gpuhook doctor as root")
        return
    survey = grants.survey(host)
    findings = [
        Finding(
            "grants",
            "fail",
            f"{r['pod'] or r['container']} has lost {', '.join(lost)}",
            "run: gpuhook repair",
        )
        for r, lost in survey
        if lost
    ]
    yield from findings or [Finding("grants", "ok", f"{len(survey)} containers hold theirs")]


CHECKS: dict[str, Callable[[Host], Findings]] = {
    "settings": settings,
    "kernel": kernel,
    "drivers": drivers,
    "modules": modules,
    "engines": registration,
    "runtimes": runtimes,
    "selinux": selinux,
    "denials": denials,
    "grants": lost_grants,
}


def run(host: Host) -> Findings:
    for name, check in CHECKS.items():
        try:
            yield from check(host)
        except Refusal as error:
            yield Finding(name, "fail", error.cause, error.remedy)
        except OSError as error:
            yield Finding(
                name, "warn", f"not checked: {error.filename}: {error.strerror}", "run as root"
            )

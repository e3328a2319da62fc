"""`gpuhook verify`: start real containers on this node's own driver, and judge what they see."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from ...base.linux import child, mounts
from ...base.programs import program
from ...host import Host
from ...model.errors import Refusal
from ...model.plan import Gpu
from ...model.rules import Numbers, Pair
from ...node import repair
from ...oci import owner
from ...start.prepare import prepare_host
from ...vendors import NVIDIA, VENDORS, inventory, probe
from .. import bug_report, explain
from ..reports import Check
from .sandbox import Answer, Sandbox


@contextmanager
def started(
    host: Host, runtime: str | None, *, compute: bool
) -> Iterator[tuple[dict[str, str], Iterator[Check]]]:
    """A description of the node, and the checks, each of which runs when it is asked for."""
    path = owner.find(runtime or host.settings.runtime, dict(os.environ), program("gpuhook-runc"))
    items = subjects(host)
    try:
        with mounts.scratch("gpuhook-verify-") as folder:
            sandbox = Sandbox(folder, path, host)
            node = _describe(host, path, systemd=sandbox.systemd)
            node["SELinux"] += f", as {sandbox.labels.process}" if sandbox.labels else ""
            node["GPUs"] = ", ".join(dict.fromkeys(item.gpu.model for item in items))
            yield node, _run(items, sandbox, host, compute=compute)
    finally:
        repair.sweep(host)


def _describe(host: Host, runtime: str, *, systemd: bool) -> dict[str, str]:
    banner = child.run([runtime, "--version"], 5).output.decode(errors="replace")
    node = bug_report.versions(host) | {"runtime": f"{runtime}: {banner.partition('\n')[0]}"}
    node["cgroups"] += f", {'systemd' if systemd else 'cgroupfs'} driver"
    if driver := explain.node(host).driver:
        node["driver"] = f"{driver.version}: {driver.problem or f'under {driver.root}'}"
    return node


def subjects(host: Host) -> list[inventory.Item]:
    """Each GPU; or its slices, which are all that can be used of it."""
    prepare_host(host, load_modules=True)
    if kind := NVIDIA.platform(host):
        raise Refusal(f"verify cannot judge {kind}", "run nvidia-smi in a container")
    found = [item for item in inventory.take(host) if not item.is_reserved]
    divided = {item.gpu.address for item in found if item.gpu.slice}
    if not found:
        raise Refusal("found no GPU", "run `gpuhook doctor`")
    return [item for item in found if item.gpu.slice or item.gpu.address not in divided]


def _run(
    items: list[inventory.Item], sandbox: Sandbox, host: Host, *, compute: bool
) -> Iterator[Check]:
    every = sorted({pair for item in items for pair in item.numbers})
    sandbox.add_probes(every)
    try:
        with sandbox.container(None) as container:
            yield _denied("no request", "every GPU is denied", container.ask(every), every)
    except Refusal as error:
        yield Check("no request", "starts", "fail", error.cause)
    for item in items:
        try:
            yield from _check(item.gpu, item.numbers, every, sandbox, host)
            if compute and not VENDORS[item.gpu.vendor].is_drm:
                yield _computes(item.gpu, sandbox, host)
        except Refusal as error:
            yield Check(item.gpu.name, "runs", "fail", str(error))


def _check(gpu: Gpu, own: Numbers, every: Numbers, sandbox: Sandbox, host: Host) -> Iterator[Check]:
    with sandbox.container(gpu) as container:
        before = container.ask(every, libraries=not VENDORS[gpu.vendor].is_drm)
        yield _opens(gpu, before, own)
        yield _denied(gpu.name, "the others are denied", before, [p for p in every if p not in own])
        for library in before.uuids:
            yield _sees(gpu, library, before, sandbox, host)
        name = "outlasts an update"
        if failure := container.update():
            yield Check(gpu.name, name, "unproven", f"the runtime refused the update: {failure}")
        elif changed := container.ask(every).allowed.items() - before.allowed.items():
            yield Check(gpu.name, name, "fail", f"access to {', '.join(dict(changed))} changed")
        else:
            yield Check(gpu.name, name, "pass", "")


def _key(pair: Pair) -> str:
    return "{}:{}".format(*pair)


def _opens(gpu: Gpu, answer: Answer, own: Numbers) -> Check:
    faults = [f"{key} is denied" for key in map(_key, own) if not answer.allowed[key]]
    faults += [f"{key} has no node" for key in map(_key, own) if key not in answer.opened]
    if faults:
        return Check(gpu.name, "opens", "fail", ", ".join(faults))
    for key in map(_key, own):
        if number := answer.opened[key]:
            # Only these two come from the container's confinement; any other is the driver's.
            is_ours = number in (errno.EPERM, errno.EACCES)
            detail = f"the cgroup allows {key}, but opening it gives: {os.strerror(number)}"
            return Check(gpu.name, "opens", "fail" if is_ours else "unproven", detail)
    return Check(gpu.name, "opens", "pass", "")


def _denied(gpu: str, name: str, answer: Answer, numbers: Numbers) -> Check:
    if allowed := [key for key in map(_key, numbers) if answer.allowed[key]]:
        return Check(gpu, name, "fail", f"it can open {', '.join(allowed)}")
    return Check(gpu, name, "pass", "" if numbers else "this node has no other")


def _uuid(gpu: Gpu, host: Host) -> str:
    """The driver tells a cold GPU's once something has opened it."""
    now = (item.gpu for item in inventory.take(host) if item.gpu.address == gpu.address)
    return next(now, gpu).uuid


def _computes(gpu: Gpu, sandbox: Sandbox, host: Host) -> Check:
    with sandbox.container(gpu) as container:
        fault = container.ask([], kernel=True).errors["kernel"]
    is_in_doubt = fault not in ("", probe.WRONG)  # a wrong result is a fault anywhere
    if is_in_doubt and fault == sandbox.ask_host(_uuid(gpu, host), kernel=True).errors["kernel"]:
        return Check(gpu.name, "runs a kernel", "unproven", f"{fault}, on the host too")
    return Check(gpu.name, "runs a kernel", "fail" if fault else "pass", fault)


def _sees(gpu: Gpu, library: str, answer: Answer, sandbox: Sandbox, host: Host) -> Check:
    name, seen, uuid = f"{library} sees exactly it", answer.uuids[library], _uuid(gpu, host)
    if uuid and [found.lower() for found in seen] == [uuid.lower()]:
        return Check(gpu.name, name, "pass", "")
    inside = answer.errors[library] or f"it sees {', '.join(seen) or 'no GPU'}"
    if not seen:
        outside = sandbox.ask_host(uuid)
        # A library that fails alike outside any container says nothing about gpuhook.
        if outside.errors[library] == answer.errors[library] and uuid not in outside.uuids[library]:
            return Check(gpu.name, name, "unproven", f"{inside}, on the host too")
    return Check(gpu.name, name, "fail", inside)

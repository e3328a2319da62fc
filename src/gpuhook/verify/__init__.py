"""`gpuhook verify`: start real containers on this node's own driver, and judge what they see."""

import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from .. import inventory, start
from ..errors import Refusal
from ..fastjson import Json
from ..host import Host
from ..plan import Gpu
from ..request import DRM_MAJOR
from ..vendors.drm import DrmGpu
from ..vendors.nvidia import gpus, host_setup
from .sandbox import Sandbox

Verdict = Literal["pass", "fail", "unproven"]
Numbers = tuple[int, int]


@dataclass
class Check:
    gpu: str
    check: str
    verdict: Verdict
    detail: str


def subjects(host: Host) -> list[Gpu]:
    """Each GPU; or its MIG devices, which are all that CUDA can use of it."""
    start.prepare_host(host, load_modules=host_setup.has_unbound_gpu(host))
    found = [item.gpu for item in inventory.take(host)]
    divided = {gpu.address for gpu in found if gpu.slice}
    if not found:
        raise Refusal("found no GPU", "run `gpuhook doctor`")
    return [gpu for gpu in found if gpu.slice or gpu.address not in divided]


def run(devices: list[Gpu], sandbox: Sandbox, host: Host) -> Iterator[Check]:
    own = {gpu.name: _numbers(gpu, host) for gpu in devices}
    every = sorted({pair for numbers in own.values() for pair in numbers})
    sandbox.add_probes(every)
    try:
        with sandbox.container(None) as container:
            yield _denied("no request", "every GPU is denied", container.ask(devices=every), every)
    except Refusal as error:
        yield Check("no request", "starts", "fail", error.cause)
    for gpu in devices:
        try:
            yield from _check(gpu, own[gpu.name], every, sandbox, host)
        except Refusal as error:
            yield Check(gpu.name, "runs", "fail", str(error))


def _numbers(gpu: Gpu, host: Host) -> list[Numbers]:
    if isinstance(gpu, DrmGpu):
        return [(DRM_MAJOR, minor) for minor in gpu.nodes.values()]
    assert isinstance(gpu, gpus.Device)
    return list(gpu.nodes(host).values()) if gpu.minor is not None else []


def _check(
    gpu: Gpu, own: list[Numbers], every: list[Numbers], sandbox: Sandbox, host: Host
) -> Iterator[Check]:
    others = [pair for pair in every if pair not in own]
    with sandbox.container((gpu.vendor, gpu.lasting_id)) as container:
        before = container.ask(devices=every, libraries=gpu.vendor == "nvidia")
        yield _opens(gpu, before, own)
        yield _denied(gpu.name, "the others are denied", before, others)
        for library in ("NVML", "CUDA") if gpu.vendor == "nvidia" else ():
            yield _sees(gpu, library, before[library], sandbox, host)
        name = "outlasts an update"
        if failure := container.update():
            yield Check(gpu.name, name, "unproven", f"the runtime refused the update: {failure}")
            return
        after = container.ask(devices=every)
        changed = [
            key for key, allowed in after["allowed"].items() if before["allowed"][key] != allowed
        ]
        detail = f"access to {', '.join(changed)} changed" if changed else ""
        yield Check(gpu.name, name, "fail" if changed else "pass", detail)


def _key(pair: Numbers) -> str:
    return "{}:{}".format(*pair)


def _opens(gpu: Gpu, answer: Json, own: list[Numbers]) -> Check:
    faults = [f"{key} is denied" for key in map(_key, own) if not answer["allowed"][key]]
    faults += [f"{key} has no node" for key in map(_key, own) if key not in answer["opened"]]
    if faults:
        return Check(gpu.name, "opens", "fail", ", ".join(faults))
    for key in map(_key, own):
        if number := answer["opened"][key]:
            # Only these two come from the container's confinement; any other is the driver's.
            verdict: Verdict = "fail" if number in (errno.EPERM, errno.EACCES) else "unproven"
            detail = f"the cgroup allows {key}, but opening it gives: {os.strerror(number)}"
            return Check(gpu.name, "opens", verdict, detail)
    return Check(gpu.name, "opens", "pass", "")


def _denied(gpu: str, name: str, answer: Json, numbers: list[Numbers]) -> Check:
    if allowed := [key for key in map(_key, numbers) if answer["allowed"][key]]:
        return Check(gpu, name, "fail", f"it can open {', '.join(allowed)}")
    if not numbers:
        return Check(gpu, name, "pass", "this node has no other")
    return Check(gpu, name, "pass", "")


def _sees(gpu: Gpu, library: str, answer: Json, sandbox: Sandbox, host: Host) -> Check:
    name = f"{library} sees exactly it"
    # The driver tells a cold GPU's UUID once something has opened it.
    uuid = next((c.uuid for c in gpus.read(host, patience=0) if c.address == gpu.address), "")
    if len(answer["uuids"]) == 1 and gpus.same_uuid(answer["uuids"][0], uuid):
        return Check(gpu.name, name, "pass", "")
    inside = answer["error"] or f"it sees {', '.join(answer['uuids']) or 'no GPU'}"
    if not answer["uuids"]:
        outside = sandbox.ask_host(uuid)[library]
        # A library that fails alike outside any container says nothing about gpuhook.
        if outside["error"] == answer["error"] and uuid not in outside["uuids"]:
            return Check(gpu.name, name, "unproven", f"{inside}, on the host too")
    return Check(gpu.name, name, "fail", inside)

"""Jetson and WSL 2: GPUs that procfs does not list, and that all lie behind the same nodes."""

import os

from ...base import files
from ...host import Host
from ...model.errors import Refusal, quoted
from ...model.plan import Gpu, Plan
from ...model.rules import Pair
from ...model.spec import Request, Spec, distinct
from .. import CSV_FOLDER, NVIDIA
from . import catalog, driver, nvml, payload, requirements, selection
lazy from . import listed
lazy from .shapes import Listing


def listing(host: Host) -> Listing:
    names = (name for name in host.names(CSV_FOLDER) if name.lower().endswith(".csv"))
    paths = [f"{CSV_FOLDER}/{name}" for name in names]

    def look() -> Listing:
        return (
            listed.of_wsl(host) if NVIDIA.platform(host) == "WSL" else listed.of_jetson(paths, host)
        )

    return host.once(
        "listing", lambda: host.store.cached("listing.json", paths, look, driver.is_fresh)
    )


def nodes(host: Host) -> dict[str, Pair]:
    found = {path: files.device(files.stat(host.prefix + path)) for path in listing(host)["nodes"]}
    return {path: pair for path, pair in found.items() if pair}


def gpus(host: Host) -> list[Gpu]:
    """Where NVML cannot tell how many WSL has, one with no index stands for all."""
    rows = [["", "integrated GPU"]]
    if NVIDIA.platform(host) == "WSL":
        rows = nvml.ask("all", [], host, libraries=driver.core_libraries(listing(host)))[0].get(
            "all", []
        )
    found = [Gpu(NVIDIA.name, str(n), uuid, "all", model) for n, (uuid, model) in enumerate(rows)]
    return found or [Gpu(NVIDIA.name, "", "", "all", "GPUs that NVML cannot list")]


def answers(gpu: Gpu, name: str) -> bool:
    return bool(name) and (name == gpu.index or selection.same_uuid(name, gpu.uuid))


def is_reserved(gpu: Gpu, host: Host) -> bool:
    names = map(selection.bare, host.settings.reserved(NVIDIA.name))
    return any(answers(gpu, name) or not gpu.index for name in names)


def add(plan: Plan, request: Request, spec: Spec, host: Host) -> None:
    found, plan.device_roots = listing(host), [host.prefix]
    plan.gpus += _select(request, host)
    given = nodes(host) if plan.gpus else {}
    if request.source == "engine":  # it has chosen among them
        given = {path: pair for path, pair in given.items() if pair in request.numbers}
    elif plan.gpus and not given:
        raise Refusal(
            f"none of {NVIDIA.platform(host)}'s GPU nodes exists", "load the driver", "no-driver"
        )
    plan.nodes |= given
    for line in found["skipped"]:
        plan.note("driver-files", f"skipped: {line}")
    requirements.check(plan, spec.env, [], host, driver.core_libraries(found))
    if spec.wants_files:
        _add_files(plan, found)


def _add_files(plan: Plan, found: Listing) -> None:
    paths = {}
    for lib in found["libraries"]:  # of two with one name, the first goes to the loader
        if (
            plan.libraries.keys().isdisjoint(f"lib/{lib[key]}" for key in ("name", "soname"))
            and lib["wide"]
        ):
            payload.add_library(plan, lib)
            paths[lib["path"]] = f"lib/{lib['name']}"
    for place, source in found["files"].items():
        name = os.path.basename(place)
        if name in catalog.PROGRAMS and f"bin/{name}" not in plan.exports:
            plan.share(paths.setdefault(source, f"bin/{name}"), source, [f"/usr/bin/{name}"])
        path = paths.setdefault(source, f"files{place}")
        plan.share(path, source, [*plan.exports.get(path, ()), place])


def _select(request: Request, host: Host) -> list[Gpu]:
    every, names = gpus(host), distinct([selection.bare(name) for name in request.ids])
    chosen = [
        gpu for gpu in every if "all" in names or not names or any(answers(gpu, n) for n in names)
    ]
    if "none" in names:
        return []
    if unknown := [
        n for n in names if "all" not in names and not any(answers(g, n) for g in every)
    ]:
        valid = ", ".join(filter(None, ["all", *(gpu.index for gpu in every)]))
        raise Refusal(f"unknown GPU {quoted(unknown[0])}", f"valid ids: {valid}", "unknown-id")
    if any(is_reserved(gpu, host) for gpu in every):
        cause = f"a GPU is reserved, and {NVIDIA.platform(host)} has the same nodes for all"
        raise Refusal(cause, "take it out of reserved_gpus", "reserved")
    if len(chosen) < len(every):
        cause = "WSL has one node for all GPUs, so it cannot keep a container to some of them"
        raise Refusal(cause, "ask for all, and choose with CUDA_VISIBLE_DEVICES", "bad-request")
    return chosen

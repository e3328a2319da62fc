"""Which of the driver's files a container gets, and each place where it may look for them."""

import os
from stat import S_ISDIR, S_ISSOCK

from ...base import files
from ...host import Host
from ...model.errors import Refusal
from ...model.plan import HOME, LIB, LIB32, Plan
from . import catalog
from .procfs import Device
lazy from .shapes import DriverFiles, Library

MPS_PIPES = "/tmp/nvidia-mps"
XORG_CONF = f"""Section "OutputClass"
    Identifier "nvidia"
    MatchDriver "nvidia-drm"
    Driver "nvidia"
    ModulePath "{HOME}/lib"
EndSection
"""


def add(plan: Plan, found: DriverFiles, wanted: set[str], host: Host) -> set[str]:
    """All that the administrator allows, whatever is `wanted`. Returns what that is."""
    allowed = _implied(set(host.settings.capabilities))
    _add_libraries(plan, found["libraries"], allowed, _implied(wanted))
    for name, (source, place) in found["programs"].items():
        if catalog.PROGRAMS[name] in allowed:
            plan.share(f"bin/{name}", source, [f"/usr/bin/{name}", f"/usr/local/bin/{name}", place])
    if "utility" in allowed:
        if "nvidia-smi" not in found["programs"]:
            plan.note("driver-files", "the host has no nvidia-smi")
        for name, path in sockets(found, host).items():
            plan.share(f"run/{name}", path, [f"/var/run/{name}", f"/run/{name}"])
    for source, place in found["firmware"]:
        path = f"{plan.driver_version}/{os.path.basename(place)}"
        plan.share(f"firmware/{path}", source, [f"/lib/firmware/nvidia/{path}", place])
    if "lib/libnvidia-opencl.so.1" in plan.libraries:
        plan.texts["/etc/OpenCL/vendors/nvidia.icd"] = "libnvidia-opencl.so.1\n"
    return allowed


def _implied(capabilities: set[str]) -> set[str]:
    implied = {"video": "compute", "display": "graphics"}
    return capabilities | {implied[name] for name in capabilities & implied.keys()}


def _add_libraries(
    plan: Plan, libraries: list[Library], allowed: set[str], wanted: set[str]
) -> None:
    stems = {lib["stem"] for lib in libraries if lib["wide"]}
    for capability, stem in catalog.ESSENTIAL.items():
        if capability in wanted and stem not in stems:
            cause = f"the host has no {stem}.so.{plan.driver_version}, which {capability} needs"
            raise Refusal(cause, "install the driver's compute libraries, or set library_dirs")
    barred = {stem for stem, need in catalog.LIBRARIES.items() if need not in allowed}
    barred -= set(catalog.GRAPHICS_LOADS if "graphics" in allowed else ())
    runnable = [lib for lib in libraries if lib["wide"] or "compat32" in wanted]
    chosen = [lib for lib in runnable if lib["stem"] not in barred]
    by_soname = {(lib["soname"], lib["wide"]): lib for lib in libraries}
    taken = {lib["path"] for lib in chosen}
    for lib in chosen:  # grows by what its members need
        for name in lib["needed"]:
            if other := by_soname.get((name, lib["wide"])):
                if other["path"] not in taken:
                    taken.add(other["path"])
                    chosen.append(other)
            elif name.startswith(("libnvidia-", "libcuda")):
                plan.note("driver-files", f"{lib['name']} needs {name}, which the host lacks")
            elif name.startswith("libX") and "graphics" in wanted:
                plan.image_needs[name] = "GLX and Vulkan"
        add_library(plan, lib)


def add_library(plan: Plan, lib: Library) -> None:
    stem, name, soname = lib["stem"], lib["name"], lib["soname"]
    folder = "lib" if lib["wide"] else "lib32"
    # NVIDIA's toolkit keeps the host's paths, and people have come to name them.
    places = [LIB, lib["folder"]] if lib["wide"] else []
    plan.driver.mounts[f"{folder}/{name}"] = lib["path"]
    for alias in dict.fromkeys((name, soname, catalog.ALIASES.get(stem, name), *lib["aliases"])):
        if f"{folder}/{alias}" in plan.libraries and alias != name:
            continue
        plan.libraries[f"{folder}/{alias}"] = lib["flags"]
        if alias != name:
            plan.driver.links[f"{folder}/{alias}"] = name
        if places:
            plan.exports[f"{folder}/{alias}"] = [f"{place}/{alias}" for place in places]
    if places and stem in catalog.ESSENTIAL.values():  # for builds that say -L/usr/local/lib
        plan.exports[f"lib/{stem}.so"].append(f"/usr/local/lib/{stem}.so")
    if plug_in := catalog.PLUG_INS.get(stem):
        tops = (place.removesuffix("/vdpau") for place in places or [LIB32])
        plan.exports.setdefault(f"{folder}/{soname}", []).extend(f"{t}/{plug_in}" for t in tops)


def prefer(plan: Plan, soname: str, path: str) -> None:
    """Lead every name of the host's library to the container's own, so that only one is loaded."""
    name = f"lib/{soname}"
    if name in plan.libraries:
        target = plan.driver.links.get(name, soname)
        if not target.startswith("/"):
            plan.driver.mounts.pop(f"lib/{target}", None)
            name = f"lib/{target}"
        plan.driver.links[name] = path


def sockets(driver: DriverFiles, host: Host) -> dict[str, str]:
    """The daemons', by their names below /run."""
    found, roots = {}, (host.prefix + driver["root"], host.prefix)
    for name in catalog.SOCKETS:
        for path in (f"{root}{run}/{name}" for root in roots for run in ("/run", "/var/run")):
            if (info := files.stat(path, follow_links=False)) and S_ISSOCK(info.st_mode):
                found[name] = path
                break
    return found


def add_mps_pipes(plan: Plan, host: Host) -> None:
    # Any user of the host can make that name, and could make it a link to anywhere.
    info = files.stat(host.prefix + MPS_PIPES, follow_links=False)
    if info and S_ISDIR(info.st_mode) and info.st_uid == os.geteuid():
        plan.driver.shared["run/nvidia-mps"] = host.prefix + MPS_PIPES
        plan.exports["run/nvidia-mps"] = [MPS_PIPES]


def add_graphics(
    plan: Plan, found: DriverFiles, devices: list[Device], env: dict[str, str], wanted: set[str]
) -> None:
    named = {p for name, value in env.items() if name.startswith("VK_") for p in value.split(":")}
    for path, (text, place) in found["manifests"].items():
        top = catalog.MANIFEST_FOLDERS[os.path.dirname(path)]
        plan.texts[f"{top}/{path}"] = text
        for other in (f"/usr/share/{path}", place):
            # A variable that names Vulkan's manifest also ends the search that would find two.
            if other in named or (top != "/etc" and other.startswith(("/etc/", "/usr/"))):
                plan.texts[other] = text
        plan.stand_ins |= {f"{other}/{path}": text for other in ("/etc", "/usr/share")}
    for path, source in found["data"].items():
        # Proton looks for its DLLs beside the file of libGLX_nvidia.
        kind, top = ("lib", LIB) if path.endswith(".dll") else ("share", "/usr/share")
        if path.endswith("nvoptix.bin") or wanted & {"graphics", "display", "ngx"}:
            plan.share(f"{kind}/{path}", source, [f"{top}/{path}"])
    minors = {device.minor for device in devices if device.minor is not None}
    plan.texts[catalog.PROFILE] = catalog.profile(minors)
    if "lib/nvidia_drv.so" in plan.libraries:
        plan.texts["/etc/X11/xorg.conf.d/10-nvidia.conf"] = XORG_CONF

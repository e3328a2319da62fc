"""Which of the driver's files each capability brings, and where the container finds them."""

import os
from stat import S_ISDIR, S_ISSOCK

from ...errors import Refusal
from ...fastjson import Json
from ...host import Host
from ...plan import HOME, Plan
from .gpus import Device


def _table(groups: dict[str, str]) -> dict[str, str]:
    """Name to capability. "~" is short for "libnvidia-"."""
    return {
        name: capability
        for capability, names in groups.items()
        for name in names.replace("~", "libnvidia-").split()
    }


# A library of the driver's version that is not listed, being newer than this table, goes to all.
LIBRARIES = _table(
    {
        "utility": "~ml ~cfg ~nscq",
        "compute": "libcuda libcudadebugger ~opencl ~gpucomp ~ptxjitcompiler ~fatbinaryloader "
        "~allocator ~compiler ~pkcs11 ~pkcs11-openssl3 ~nvvm ~nvvm70 ~tileiras",
        "video": "libvdpau_nvidia ~encode ~opticalflow libnvcuvid",
        "graphics": "~eglcore ~glcore ~tls ~glsi ~fbc ~ifr ~rtcore libnvoptix libGLX_nvidia "
        "libEGL_nvidia libGLESv2_nvidia libGLESv1_CM_nvidia ~glvkspirv ~cbl ~vulkan-producer "
        "~egl-gbm ~egl-wayland ~egl-wayland2 ~egl-xcb ~egl-xlib ~api ~present ~vksc-core "
        "~wayland-client libglxserver_nvidia nvidia_drv",
        "ngx": "~ngx",
        "never": "~gtk2 ~gtk3",  # nvidia-settings' own
    }
)
OWN_VERSIONS = _table({"": "~egl-gbm ~egl-wayland ~egl-wayland2 ~egl-xcb ~egl-xlib ~nvvm70 ~api"})
GRAPHICS_LOADS = ("libnvidia-allocator", "libnvidia-gpucomp")  # by dlopen, so no header tells
PROGRAMS = _table(
    {
        "utility": "nvidia-smi nvidia-debugdump nvidia-persistenced nv-fabricmanager "
        "nvidia-imex nvidia-imex-ctl",
        "compute": "nvidia-cuda-mps-control nvidia-cuda-mps-server",
    }
)
ESSENTIAL = {"compute": "libcuda", "utility": "libnvidia-ml"}
# Names that programs link or dlopen, beside the SONAME.
ALIASES = {
    "libcuda": "libcuda.so",
    "libnvidia-ml": "libnvidia-ml.so",
    "libnvidia-opticalflow": "libnvidia-opticalflow.so",
    "libnvidia-encode": "libnvidia-encode.so",
    "libnvcuvid": "libnvcuvid.so",
    "libGLX_nvidia": "libGLX_indirect.so.0",
    "libnvidia-vulkan-producer": "libnvidia-vulkan-producer.so",
    "libglxserver_nvidia": "libglxserver_nvidia.so",
}
# Plug-ins that their hosts load by path. $LIB is the image's own library folder.
PLUG_INS = {
    "libnvidia-allocator": ("graphics", "$LIB/gbm/nvidia-drm_gbm.so"),
    "libvdpau_nvidia": ("video", "$LIB/vdpau/libvdpau_nvidia.so.1"),
}
PROGRAM_PLACES = ("/usr/local/bin", "/usr/local/sbin", "/usr/bin")
SOCKETS = ("nvidia-persistenced/socket", "nvidia-fabricmanager/socket")
MPS_PIPES = "/tmp/nvidia-mps"

EGL_PROFILE = """{"profiles": [{"name": "_container_", "settings": ["EGLVisibleDGPUDevices", %#x]}],
 "rules": [{"pattern": [], "profile": "_container_"}]}
"""
XORG_CONF = f"""Section "OutputClass"
    Identifier "nvidia"
    MatchDriver "nvidia-drm"
    Driver "nvidia"
    ModulePath "{HOME}/lib"
EndSection
"""


def add(
    plan: Plan, found: Json, wanted: set[str], devices: list[Device], host: Host, mps: bool
) -> None:
    wanted = wanted | ({"compute"} if "video" in wanted else set())
    wanted = wanted | ({"graphics"} if "display" in wanted else set())
    _add_libraries(plan, found["libraries"], wanted)
    for name, path in found["programs"].items():
        if PROGRAMS[name] in wanted:
            plan.share(f"bin/{name}", path, [f"{place}/{name}" for place in PROGRAM_PLACES])
    if "utility" in wanted:
        if "nvidia-smi" not in found["programs"]:
            plan.notes.append("the host has no nvidia-smi")
        _add_sockets(plan, [host.prefix + found["root"], host.prefix])
    for path in found["firmware"]:
        name = os.path.basename(path)
        plan.driver.mounts[f"firmware/{plan.driver_version}/{name}"] = path
        plan.exports["firmware"] = ["/lib/firmware/nvidia"]
    if "lib/libnvidia-opencl.so.1" in plan.driver.links:
        plan.generate("/etc/OpenCL/vendors/nvidia.icd", "libnvidia-opencl.so.1\n")
    if "compute" in wanted and mps:
        _add_mps_pipes(plan, host)
    if "graphics" in wanted:
        _add_graphics(plan, found, devices)


def _add_libraries(plan: Plan, libraries: list[Json], wanted: set[str]) -> None:
    for capability, stem in ESSENTIAL.items():
        if capability in wanted and not any(
            lib["stem"] == stem and lib["wide"] for lib in libraries
        ):
            raise Refusal(
                f"the host has no {stem}.so.{plan.driver_version}, which {capability} needs",
                "install the driver's compute libraries, or set library_dirs",
            )
    chosen = [
        lib
        for lib in libraries
        if (lib["wide"] or "compat32" in wanted)
        and (
            lib["stem"] not in LIBRARIES
            or LIBRARIES[lib["stem"]] in wanted
            or (lib["stem"] in GRAPHICS_LOADS and "graphics" in wanted)
        )
    ]
    by_soname = {(lib["soname"], lib["wide"]): lib for lib in libraries}
    taken = {lib["path"] for lib in chosen}
    for lib in chosen:  # grows by what its members need
        for name in lib["needed"]:
            if other := by_soname.get((name, lib["wide"])):
                if other["path"] not in taken:
                    taken.add(other["path"])
                    chosen.append(other)
            elif name.startswith(("libnvidia-", "libcuda")):
                plan.notes.append(f"{lib['name']} needs {name}, which the host lacks")
            elif name.startswith("libX") and lib["stem"] == "libGLX_nvidia":
                plan.image_needs[name] = "GLX and Vulkan"
        _add_library(plan, lib, wanted)


def _add_library(plan: Plan, lib: Json, wanted: set[str]) -> None:
    folder = "lib" if lib["wide"] else "lib32"
    stem, name, soname = lib["stem"], lib["name"], lib["soname"]
    plan.driver.mounts[f"{folder}/{name}"] = lib["path"]
    plan.libraries.append((soname, lib["flags"], folder))
    if soname != name:
        plan.driver.links[f"{folder}/{soname}"] = name
    alias = ALIASES.get(stem)
    if alias and alias not in (name, soname):
        plan.driver.links[f"{folder}/{alias}"] = soname
        plan.libraries.append((alias, lib["flags"], folder))
        if lib["wide"] and stem in ESSENTIAL.values():  # for -lcuda
            plan.exports[f"lib/{alias}"] = [f"/usr/local/lib/{alias}", f"$LIB/{alias}"]
    if lib["wide"] and stem in PLUG_INS and PLUG_INS[stem][0] in wanted:
        plan.exports[f"lib/{soname}"] = [PLUG_INS[stem][1]]


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _add_sockets(plan: Plan, roots: list[str]) -> None:
    for name in SOCKETS:
        for path in (f"{root}{run}/{name}" for root in roots for run in ("/run", "/var/run")):
            if (info := _lstat(path)) and S_ISSOCK(info.st_mode):
                plan.share(f"run/{name}", path, [f"/var/run/{name}", f"/run/{name}"])
                break


def _add_mps_pipes(plan: Plan, host: Host) -> None:
    # Any user of the host can make that name, and could make it a link to anywhere.
    info = _lstat(host.prefix + MPS_PIPES)
    if info and S_ISDIR(info.st_mode) and info.st_uid == os.geteuid():
        plan.driver.shared["run/nvidia-mps"] = host.prefix + MPS_PIPES
        plan.exports["run/nvidia-mps"] = [MPS_PIPES]


def _add_graphics(plan: Plan, found: Json, devices: list[Device]) -> None:
    plan.image_needs["libEGL.so.1"] = "EGL and Vulkan"
    for path, text in found["manifests"].items():
        # The EGL loaders read /etc before /usr/share, which packages own.
        plan.generate(f"/etc/{path}", text)
    if not found["manifests"]:
        plan.notes.append("the host has no Vulkan or EGL manifests of the driver")
    for path, source in found["data"].items():
        plan.share(f"share/{path}", source, [f"/usr/share/{path}"])
    minors = sum({1 << device.minor for device in devices if device.minor is not None})
    profile = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"
    plan.generate(profile, EGL_PROFILE % minors)
    if "lib/nvidia_drv.so" in plan.driver.mounts:
        plan.generate("/etc/X11/xorg.conf.d/10-nvidia.conf", XORG_CONF)

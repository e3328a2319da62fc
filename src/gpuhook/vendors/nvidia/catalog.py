"""What the driver consists of. Tables only."""


def by_name[T](groups: dict[T, str]) -> dict[str, T]:
    """Each name's group. "~" is short for "libnvidia-"."""
    rows = ((group, names.replace("~", "libnvidia-").split()) for group, names in groups.items())
    return {name: group for group, names in rows for name in names}


FAMILY = ("libcuda", "libnv", "libvdpau_nvidia", "libglxserver_nvidia")
# A library of the driver's version that is not listed, being newer than this table, goes to all.
LIBRARIES = by_name(
    {
        "utility": "~ml ~cfg ~nscq",
        "compute": "libcuda libcudadebugger ~opencl ~gpucomp ~ptxjitcompiler ~fatbinaryloader "
        "~allocator ~compiler ~pkcs11 ~pkcs11-openssl3 ~nvvm ~nvvm70 ~tileiras",
        "video": "libvdpau_nvidia ~encode ~opticalflow libnvcuvid",
        "graphics": "~eglcore ~glcore ~tls ~glsi ~fbc ~ifr ~rtcore libnvoptix libGLX_nvidia "
        "libEGL_nvidia libGLESv2_nvidia libGLESv1_CM_nvidia ~glvkspirv ~cbl ~vulkan-producer "
        "~egl-gbm ~egl-wayland ~egl-wayland2 ~egl-xcb ~egl-xlib ~api ~present ~vksc-core "
        "~wayland-client ~gtk2 ~gtk3 libglxserver_nvidia nvidia_drv",
        "ngx": "~ngx",
    }
)
OWN_VERSIONS = by_name({"": "~egl-gbm ~egl-wayland ~egl-wayland2 ~egl-xcb ~egl-xlib ~nvvm70 ~api"})
GRAPHICS_LOADS = ("libnvidia-allocator", "libnvidia-gpucomp")  # by dlopen, so no header tells
PROGRAMS = by_name(
    {
        "utility": "nvidia-smi nvidia-debugdump nvidia-persistenced nv-fabricmanager "
        "nvidia-imex nvidia-imex-ctl",
        "compute": "nvidia-cuda-mps-control nvidia-cuda-mps-server",
        "graphics": "nvidia-xconfig",
    }
)
ESSENTIAL = {"compute": "libcuda", "utility": "libnvidia-ml"}
# Names that programs link or dlopen, even where the host's packages make no such link.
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
# Plug-ins that their hosts load by path, below a library folder.
PLUG_INS = {
    "libnvidia-allocator": "gbm/nvidia-drm_gbm.so",
    "libvdpau_nvidia": "vdpau/libvdpau_nvidia.so.1",
}
# Folders of manifests, and where a container gets them. The Vulkan loader reads both /etc and
# /usr/share, and would list each GPU twice if both had ours.
MANIFEST_FOLDERS = {
    "vulkan/icd.d": "/etc",
    "vulkan/implicit_layer.d": "/etc",
    "vulkansc/icd.d": "/usr/share",
    "glvnd/egl_vendor.d": "/usr/share",
    "egl/egl_external_platform.d": "/usr/share",
    "X11/xorg.conf.d": "/usr/share",
}
SOCKETS = ("nvidia-persistenced/socket", "nvidia-fabricmanager/socket")


COMPAT = "/usr/local/cuda/compat"
PARAMS = "/proc/driver/nvidia/params"
PROFILE = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"
_PROFILE = """{"profiles": [{"name": "_container_", "settings": ["EGLVisibleDGPUDevices", %#x]}],
 "rules": [{"pattern": [], "profile": "_container_"}]}
"""


def profile(minors: set[int]) -> str:
    """Lets EGL and Vulkan see only these GPUs."""
    return _PROFILE % sum(1 << minor for minor in minors)


def without_node_making(params: str) -> str:
    """Else the driver's libraries make a node for every GPU that they learn of."""
    return params.replace("ModifyDeviceFiles: 1", "ModifyDeviceFiles: 0")

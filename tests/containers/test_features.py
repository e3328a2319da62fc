"""What comes with an NVIDIA GPU: graphics, firmware, sockets, procfs and shared devices."""

import shutil
import socket
from pathlib import Path

import pytest
from support.container import volume
from support.hosts import DRIVER, LIBS
from support.images import compile_c, put
from support.programs import notes, run

from gpuhook import sim
from gpuhook.diagnose import containers
from gpuhook.vendors.nvidia.search import MULTIARCH


@pytest.mark.parametrize(
    ("loader", "function", "driver"),
    [
        ("libvulkan.so.1", "vkEnumerateInstanceExtensionProperties", "libGLX_nvidia.so.0"),
        ("libEGL.so.1", "eglGetDisplay", "libEGL_nvidia.so.0"),
        ("libOpenCL.so.1", "clGetPlatformIDs", "libnvidia-opencl.so.1"),
    ],
)
def test_real_loaders_find_the_driver(make, host, tmp_path, loader, function, driver):
    path = next(
        (p for top in (f"/usr/lib/{MULTIARCH}", "/usr/lib64") if (p := Path(top, loader)).exists()),
        None,
    )
    if path is None:
        pytest.skip(f"{loader} is not installed")
    source = put(
        tmp_path,
        "d.c",
        '#include <stdio.h>\n__attribute__((constructor)) void f(void) { puts("driver loaded"); }',
    )
    built = compile_c(source, tmp_path / "d.so", "-shared", "-fPIC", f"-Wl,-soname,{driver}")
    shutil.copy(built, host.path(f"{LIBS}/{driver}"))
    # As on Fedora: an architecture in the name, and a path that the container does not have.
    icd = host.path(f"{DRIVER}/etc/vulkan/icd.d/nvidia_icd.json")
    host.write(
        f"{DRIVER}/usr/share/vulkan/icd.d/nvidia_icd.x86_64.json",
        icd.read_text().replace("libGLX", "/usr/lib64/libGLX"),
    )
    icd.unlink()
    container = make("1", env=["NVIDIA_DRIVER_CAPABILITIES=graphics,compute"])
    containers.copy_program(path, container.rootfs, str(path))
    container.start()
    assert "driver loaded" in container.sh(f"probe call {loader} {function}")
    assert container.opens("/dev/dri/renderD129", (226, 128)) == [True, False]
    assert container.sh("ls /dev/dri/by-path/* | xargs -n1 readlink").split() == [
        "../card2",
        "../renderD129",
    ]
    assert container.exists(f"/dev/dri/by-path/pci-{sim.address(1)}-render")
    assert "0x8]" in container.sh("cat /etc/nvidia/*/10-container.conf")
    assert container.exists(f"/usr/lib/{MULTIARCH}/gbm/nvidia-drm_gbm.so") or container.exists(
        "/usr/lib64/gbm"
    )


def test_an_optional_step_that_fails_is_only_noted(make, scratch, tmp_path):
    container = make("0", env=["NVIDIA_DRIVER_CAPABILITIES=all"])
    container.with_mount(volume(tmp_path, "/etc/nvidia", "ro")).start()
    assert "10-container.conf: it lies in a volume" in notes() and "lack libEGL.so.1" in notes()
    assert container.exists("/etc/vulkan/icd.d/nvidia_icd.json")


def test_firmware_and_sockets_arrive(make, host):
    host.path("/run/nvidia-persistenced").mkdir()
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("/run/nvidia-persistenced/socket")
    run_folder = {"destination": "/run", "type": "tmpfs", "source": "tmpfs"}
    for container in (make("0").start(), make("0").with_mount(run_folder).start()):
        container.sh("test -S /var/run/nvidia-persistenced/socket")
        assert container.sh(f"cat /lib/firmware/nvidia/{sim.VERSION}/gsp_ga10x.bin") == "firmware"
        assert all(p.is_symlink() for p in (container.bundle / "upper").rglob("gsp*"))


def test_other_tenants_gpus_stay_out_of_procfs(make, mig):
    container = make("1:0").with_simulated_procfs().start()
    listing = container.sh("cd /proc/driver/nvidia; find . -type f | sort").split()
    assert listing == [
        "./capabilities/gpu3/mig/gi5/access",
        "./capabilities/gpu3/mig/gi5/ci0/access",
        f"./gpus/{sim.address(1)}/information",
        "./params",
        "./registry",
        "./version",
    ]
    assert "ModifyDeviceFiles: 0" in container.sh("cat params")


def test_an_unmasked_proc_is_left_alone(make):
    container = make("0").with_simulated_procfs()
    container.config["linux"]["maskedPaths"] = []
    assert "/proc/driver/nvidia" not in container.start().sh("cat /proc/self/mountinfo")


def test_imex_channels_follow_the_same_trust_as_gpus(make, host):
    channels = [(host.majors["nvidia-caps-imex-channels"], minor) for minor in (0, 7)]
    by_env = ["NVIDIA_IMEX_CHANNELS=0"]
    assert make("0", "imex/7", env=by_env).start().opens(*channels) == [False, True]
    assert make("0", env=by_env).start().opens(*channels) == [False, False]
    folder = "/dev/nvidia-caps-imex-channels"
    assert make("0", env=by_env).privileged().start().sh(f"ls {folder}") == "channel0"
    assert not make("0", env=["NVIDIA_IMEX_CHANNELS=all"]).privileged().start().exists(folder)
    for name in ("bogus", "2048"):
        assert "use 0 to 2047" in make("0", f"imex/{name}").refusal()


def test_shared_devices_need_privilege_or_the_administrator(make, host):
    host.path(f"{DRIVER}/dev/infiniband").mkdir(parents=True)
    run("mknod", f"{DRIVER}/dev/infiniband/uverbs0", "c", 399, 192)
    host.write("/proc/driver/nvidia-nvswitch/devices/0000:c1:00.0/information", "")
    host.write("/run/udev/data/b8:0", "disk")
    env = [f"NVIDIA_{name}=enabled" for name in ("GDS", "MOFED", "NVSWITCH")]
    paths = [
        "/dev/nvidia-fs15",
        "/dev/infiniband/uverbs0",
        "/dev/nvidia-nvswitch0",
        "/dev/nvidia-nvswitchctl",
    ]
    plain = make("0", env=env).start()
    assert not any(map(plain.exists, paths)) and "shared_devices" in notes()
    assert all(make("0", env=env).privileged().start().opens(*paths))
    host.write("/etc/gpuhook/config.toml", 'shared_devices = ["gds", "mofed", "nvswitch"]')
    allowed = make("0", env=env).start()
    assert all(allowed.opens(*paths)) and allowed.sh("cat /run/udev/data/*") == "disk"


def test_the_device_plugins_mps_and_time_slicing_output(make, host):
    pipes = host.write("/run/nvidia/mps/nvidia.com/gpu/pipe/control", "").parent
    container = make(
        f"{sim.uuid(0)}::0", f"{sim.uuid(0)}::3", env=["CUDA_MPS_PIPE_DIRECTORY=/mps/pipe"]
    )
    container.with_mount(volume(pipes, "/mps/pipe")).with_mount(volume(pipes, "/dev/shm")).start()
    assert container.minors() == [2] and container.sh("ls /dev/shm") == "control"


def test_the_hosts_mps_pipes_are_shared_only_by_choice(paper, plan_for):
    paper.path("/tmp/nvidia-mps").mkdir(parents=True)
    assert not plan_for("0").driver.shared
    paper.write("/etc/gpuhook/config.toml", 'shared_devices = ["mps"]')
    assert plan_for("0").driver.shared == {"run/nvidia-mps": f"{paper.root}/tmp/nvidia-mps"}
    paper.remove("/tmp/nvidia-mps")
    paper.link("/tmp/nvidia-mps", "/")
    assert not plan_for("0").driver.shared

"""MIG, NVML, requirements, compatibility libraries, graphics and the other devices."""

import json
import shutil
import socket
from pathlib import Path

import pytest
from harness import DRIVER, LIBS, compile_c, notes, put, run, volume

from gpuhook import sim
from gpuhook.sim import cap_minor, containers
from gpuhook.sim.library import shared_object
from gpuhook.vendors.nvidia.requirements import evaluate
from gpuhook.vendors.nvidia.search import MULTIARCH

CUDA_12_4 = "NVIDIA_REQUIRE_CUDA=cuda>=12.4 brand=tesla,driver>=470,driver<471"


@pytest.fixture
def mig(nvml):
    """GPU 1 (minor 3) has two slices, which NVML lists in the other order."""
    nvml.add_mig(1, 0, gi=5, uuid="MIG-aaaa")
    nvml.add_mig(1, 1, gi=2, uuid="MIG-bbbb")
    return nvml


def slices_open(container, host):
    major = host.majors["nvidia-caps"]
    caps = [(major, cap_minor(3, gi, ci)) for gi in (5, 2) for ci in (None, 0)]
    return container.opens(*caps)


@pytest.mark.parametrize(
    "name",
    ["MIG-aaaa", "mig-AAAA", "1:0", "01:00", "nvidia.com/gpu=mig1:0", f"MIG-{sim.uuid(1)}/5/0"],
)
def test_a_mig_device_brings_its_parent_and_both_caps_but_no_sibling(make, host, mig, name):
    container = make(name, env=["NVIDIA_DRIVER_CAPABILITIES=all"]).start()
    container.update({})
    assert container.minors() == [3]
    assert slices_open(container, host) == [True, True, False, False]
    assert len(container.sh("ls /dev/nvidia-caps").split()) == 2
    assert not container.exists("/dev/dri")
    by_env = make(env=[f"NVIDIA_VISIBLE_DEVICES={name}"]).privileged().start()
    assert by_env.sh("ls /dev/nvidia-caps") == container.sh("ls /dev/nvidia-caps")


def test_a_mig_device_is_all_or_nothing(make, host, mig):
    host.path("/proc/driver/nvidia/capabilities/gpu3/mig/gi5/access").unlink()
    reason = make("MIG-aaaa").refusal()
    assert "unknown MIG device" in reason and "MIG-bbbb" in reason
    assert "unknown MIG device" in make("0:0").refusal()


def test_repartitioning_takes_effect_at_the_next_start(make, host, mig):
    make("MIG-aaaa").start()
    make("1:1").start()
    assert len(mig.calls()) == 1
    host.remove("/proc/driver/nvidia/capabilities/gpu3/mig/gi5")
    mig.add_mig(1, 0, gi=5, uuid="MIG-cccc")  # the same numbers, for another tenant
    assert "unknown MIG device" in make("MIG-aaaa").refusal()
    assert slices_open(make("MIG-cccc").start(), host) == [True, True, False, False]


def test_engine_granted_mig_nodes_gain_no_more(make, host, mig):
    container = make(env=["NVIDIA_DRIVER_CAPABILITIES=all"]).with_device("/dev/nvidia3", 195, 3)
    for minor in (cap_minor(3, 2), cap_minor(3, 2, 0)):
        container.with_device(
            f"/dev/nvidia-caps/nvidia-cap{minor}", host.majors["nvidia-caps"], minor
        )
    container.start()
    assert slices_open(container, host) == [False, False, True, True]
    assert not container.exists("/dev/dri") and container.dlopen("libcuda.so.1") != "missing"


def test_mig_management_needs_privilege_and_whole_gpus(make, host, mig):
    env = ["NVIDIA_MIG_CONFIG_DEVICES=all", "NVIDIA_MIG_MONITOR_DEVICES=all"]
    manager = make("all", env=env).privileged().start()
    for minor in (1, 2, cap_minor(3, 9)):
        assert manager.opens(f"/dev/nvidia-caps/nvidia-cap{minor}") == [True]
    assert make("1", env=env).start().opens((host.majors["nvidia-caps"], 1)) == [False]
    assert "needs a privileged container" in notes()
    assert "name whole GPUs" in make("1:0", env=env).privileged().refusal()


def test_a_plain_start_never_loads_nvml(make, nvml):
    nvml.set("mode", "hang")
    assert make(sim.uuid(0)).start().minors() == [2]
    assert nvml.calls() == []


@pytest.mark.parametrize("mode", ["fail", "crash", "hang"])
def test_a_broken_nvml_refuses_only_what_needs_it(make, mig, mode):
    mig.set("mode", mode)
    make("0", env=[CUDA_12_4]).start()
    assert "NVIDIA_REQUIRE_CUDA is not checked" in notes()
    make("0", env=[CUDA_12_4]).start()
    assert len(mig.calls()) == 1
    assert "NVML failed" in make("MIG-aaaa").refusal()
    mig.set("mode", "")
    assert make("MIG-aaaa").start().minors() == [3]


def test_a_placeholder_uuid_never_matches_and_nvml_fills_it_in(make, host, nvml):
    hidden = "GPU-????????-????-????-????-????????????"
    for index, text in ((0, hidden), (1, "")):
        file = host.path(f"/proc/driver/nvidia/gpus/{sim.address(index)}/information")
        file.write_text(file.read_text().replace(sim.uuid(index), text))
    assert make(sim.uuid(2)).start().minors() == [0] and nvml.calls() == []
    nvml.set("mode", "fail")
    assert "persistence mode" in make(hidden).refusal()
    nvml.set("mode", "")
    assert make(sim.uuid(1)).start().minors() == [3]


FACTS = {"cuda": "12.4", "driver": "550.54.15", "arch": "8.0", "brand": "tesla"}


@pytest.mark.parametrize(
    ("rule", "verdict"),
    [
        ("", True),
        ("cuda>=12.4", True),
        ("cuda>=12.10", False),
        ("CUDA=12.4.0", True),
        ("cuda>12.4 driver>=550,driver<551", True),
        ("cuda>=12,brand=geforce", False),
        ("brand!=GeForce,arch<=8", True),
        ("cuda>=9 nonsense", True),
    ],
)
def test_space_is_or_and_comma_is_and(rule, verdict):
    assert evaluate(rule, FACTS.get) is verdict


def test_an_unknown_fact_leaves_the_verdict_open_only_if_it_matters():
    known = {"driver": "550"}.get
    assert [evaluate(r, known) for r in ("cuda>=9", "cuda>=9 driver=550", "cuda>=9,driver=1")] == [
        None,
        True,
        False,
    ]


def test_a_refusal_states_found_against_needed(make, nvml):
    nvml.set("cuda", 9000)
    rule = "NVIDIA_REQUIRE_CUDA=cuda>=10.0 brand=tesla,driver>=384,driver<385"
    reason = make("0", env=[rule]).refusal()
    assert "needs 'cuda>=10.0'" in reason and f"has cuda 9.0, driver {sim.VERSION}" in reason
    assert "brand" not in reason and nvml.calls() == ["init 2"]  # no GPU was woken
    assert make("0", env=[rule, "NVIDIA_DISABLE_REQUIRE=true"]).start().minors() == [2]
    assert "cuda>=10.2" in make("0", env=["CUDA_VERSION=10.2.89"]).refusal()
    assert "malformed term 'cuda>>1'" in make("0", env=["NVIDIA_REQUIRE_X=cuda>>1"]).refusal()


def test_requirements_hold_for_each_selected_gpu(make, nvml):
    nvml.set(f"{sim.address(1)}/brand", 5)
    env = ["NVIDIA_REQUIRE_BRAND=brand=tesla,arch>=7.5", "NVIDIA_REQUIRE_JETPACK=csv-mounts=all"]
    make("0", env=env).start()
    make("none", env=env).start()
    assert "brand geforce" in make("0", "1", env=env).refusal()


def with_compat(container, version, branches=None):
    note = json.dumps({"driver": branches}).encode() if branches else b""
    folder = "/usr/local/cuda-12.9/compat"
    library = put(
        container.rootfs, f"{folder}/libcuda.so.{version}", shared_object("libcuda.so.1", note=note)
    )
    library.with_name("libcuda.so.1").symlink_to(library.name)
    put(container.rootfs, "/etc/ld.so.conf.d/00-cuda-compat.conf", folder)
    (container.rootfs / "etc/cuda").symlink_to("/usr/local/cuda-12.9")
    (container.rootfs / "usr/local/cuda").symlink_to("/etc/cuda")
    run("ldconfig", "-r", container.rootfs)
    return container


@pytest.mark.parametrize(
    ("version", "branches", "model", "mode", "wins"),
    [
        ("575.51.03", [535, 550], "A100", "auto", True),
        ("575.51.03", None, "A100", "auto", True),
        ("550.90.07", [550], "A100", "auto", True),
        ("550.90.07", None, "A100", "auto", False),
        ("575.51.03", 550, "A100", "auto", False),  # a note that cannot be read
        ("575.51.03", [535, 570], "A100", "auto", False),
        ("535.104.05", [550], "A100", "always", False),  # error 803
        ("575.51.03", [550], "GeForce RTX 4090", "auto", False),  # error 804
        ("575.51.03", [550], "GeForce RTX 4090", "always", True),
        ("575.51.03", [550], "A100", "never", False),
    ],
)
def test_when_the_images_compat_library_wins(make, host, version, branches, model, mode, wins):
    host.add_gpu(4, f"NVIDIA {model}")
    host.write("/etc/gpuhook/config.toml", f'cuda_compat = "{mode}"')
    container = with_compat(make("4"), version, branches).start()
    for _ in range(2):
        assert ("/compat/" in container.sh(f"realpath {container.dlopen('libcuda.so.1')}")) == wins
        container.sh("ldconfig")
    assert "compat" not in container.sh("cat /proc/self/mountinfo")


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


def test_capabilities_that_the_engine_granted_stay_in_procfs(make, host, mig):
    container = make("1").with_simulated_procfs()
    for minor, access in ((4323, "rw"), (2, "r")):
        path = f"/dev/nvidia-caps/nvidia-cap{minor}"
        container.with_device(path, host.majors["nvidia-caps"], minor, access)
    listing = container.start().sh("cd /proc/driver/nvidia/capabilities; ls . mig gpu3/mig").split()
    assert set(listing) >= {"fabric-imex-mgmt", "monitor", "gi2", "gi5"} and "config" not in listing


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

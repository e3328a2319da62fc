"""Jetson and WSL 2, simulated as NVIDIA's toolkit expects them, and reserved GPUs."""

import json
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.container import GPU_BY_ENV, apply_cdi
from support.hosts import Nvml, add_amd
from support.images import put
from support.programs import gpuhook, log, notes, run

from gpuhook import sim
from gpuhook.base.linux.mounts import mounted
from gpuhook.diagnose.containers import marker
from gpuhook.sim.library import shared_object
from gpuhook.vendors import CSV_FOLDER

ROOT = Path("/")
TEGRA = f"{sim.LIBRARY_FOLDER}/tegra"
STORE = "/usr/lib/wsl/drivers/nv_dispi.inf_amd64_1234"
DEVICES = "dev, /dev/nvmap\n\ndev, /dev/nvgpu/igpu*/ctrl\ndev, /dev/absent\n"
DRIVERS = f"""lib, {TEGRA}/libcuda.so.1.1
sym, {TEGRA}/libcuda.so
lib, {TEGRA}/libnvrm_*.so

lib, {TEGRA}/libabsent.so
sym, /usr/lib/nvidia-extra/libcuda.so.1
dir, /usr/lib/firmware/tegra23x
"""
NODES = {
    "/dev/nvmap": (401, 1),
    "/dev/nvgpu/igpu0/ctrl": (402, 0),
    "/dev/nvgpu/igpu1/ctrl": (402, 1),
}


@pytest.fixture
def other_host(host):
    """No usual driver, and a /usr/lib that can be written to."""
    host.remove("/proc/driver/nvidia")
    host.remove("/run/nvidia")
    host.mkdir("upper", "work")
    layers = f"lowerdir=/usr/lib,upperdir={host.path('upper')},workdir={host.path('work')}"
    os.makedirs(top := os.path.dirname(CSV_FOLDER), exist_ok=True)  # in this namespace's /etc
    with ExitStack() as stack:
        stack.enter_context(mounted("overlay", "/usr/lib", "overlay", layers))
        stack.enter_context(mounted("tmpfs", top, "tmpfs"))
        yield host


def make_nodes(nodes):
    for path, pair in nodes.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        run("mknod", "-m", "666", path, "c", *pair)


@pytest.fixture
def jetson(other_host):
    make_nodes(NODES | {"/dev/unlisted": (401, 2)})
    put(ROOT, f"{TEGRA}/libcuda.so.1.1", shared_object("libcuda.so.1", ("libnvrm_gpu.so",)))
    for name in ("libnvrm_gpu.so", "libnvrm_mem.so"):
        put(ROOT, f"{TEGRA}/{name}", shared_object(name))
    os.symlink("libcuda.so.1.1", f"{TEGRA}/libcuda.so")
    os.mkdir("/usr/lib/nvidia-extra")
    os.symlink(f"{TEGRA}/libcuda.so.1.1", "/usr/lib/nvidia-extra/libcuda.so.1")
    put(ROOT, "/usr/lib/firmware/tegra23x/deep/nvhost.fw", "firmware")
    put(ROOT, f"{CSV_FOLDER}/devices.csv", DEVICES)
    put(ROOT, f"{CSV_FOLDER}/drivers.csv", DRIVERS)
    return other_host


@pytest.fixture
def wsl(other_host, nvml_library):
    make_nodes({"/dev/dxg": (403, 127)})
    for name in ("libcuda.so", "libcuda.so.1", "libcuda.so.1.1"):  # copies, and no links
        put(ROOT, f"/usr/lib/wsl/lib/{name}", shared_object("libcuda.so.1"))
    put(ROOT, "/usr/lib/wsl/lib/libdxcore.so", shared_object("libdxcore.so"))
    put(ROOT, "/usr/lib/wsl/lib/nvidia-smi", "#!/bin/sh\necho smi").chmod(0o755)
    shutil.copy(nvml_library, "/usr/lib/wsl/lib/libnvidia-ml.so.1")
    put(ROOT, f"{STORE}/libcuda.so.1.1", shared_object("libcuda.so.1") + b"the real one")
    put(
        ROOT,
        f"{STORE}/libnvidia-ptxjitcompiler.so.1",
        shared_object("libnvidia-ptxjitcompiler.so.1"),
    )
    put(ROOT, f"{STORE}/nvcubins.bin", "code")
    put(ROOT, "/usr/lib/wsl/drivers/printer.inf_1/print.dll", "another driver's")
    return Nvml(other_host, nvml_library, "/unused")


def test_jetson_gets_what_its_files_list(jetson, make):
    container = make("0").start()
    assert container.opens(*NODES, (401, 2)) == [True, True, True, False]
    for name in (
        "libcuda.so.1",
        "libcuda.so",
        "/usr/lib/nvidia-extra/libcuda.so.1",
        "libnvrm_mem.so",
    ):
        assert container.dlopen(name) != "missing"
    assert container.sh("cat /lib/firmware/tegra23x/deep/*") == "firmware" and notes() == ""
    put(ROOT, f"{TEGRA}/libnvrm_new.so", shared_object("libnvrm_new.so"))
    assert make("all").in_user_namespace().start().dlopen("libnvrm_new.so") != "missing"
    assert "unknown GPU '1'" in make("1").refusal()


def test_a_line_that_makes_no_sense_is_named(jetson, make):
    put(ROOT, f"{CSV_FOLDER}/drivers.csv", DRIVERS + "# a remark\nfile /usr/lib/x\n")
    assert make("0").start() and "line 9 of" in notes()
    os.symlink("firmware/tegra23x", "/usr/lib/fw")
    put(ROOT, f"{CSV_FOLDER}/drivers.csv", "sym, /usr/lib/fw  # a link to a folder")
    assert make("0").start().exists("/usr/lib/fw/deep/nvhost.fw")
    put(ROOT, f"{CSV_FOLDER}/drivers.csv", DRIVERS.encode("utf-16"))
    assert "save it as UTF-8" in make("0").refusal()


def test_wsl_gets_its_node_and_both_folders(wsl, make):
    container = make("all").start()
    assert container.opens("/dev/dxg") == [True] and container.sh("nvidia-smi") == "smi"
    for name in ("libcuda.so.1", "libdxcore.so", "libnvidia-ptxjitcompiler.so.1"):
        assert container.dlopen(name) != "missing"
    assert "real one" in container.sh(f"strings {STORE}/libcuda.so.1.1")
    assert "real one" not in container.sh(f"strings {container.dlopen('libcuda.so.1')}")
    assert container.sh("ls /usr/lib/wsl/drivers") == os.path.basename(STORE)
    assert "has cuda 12.4" in make("all", env=["NVIDIA_REQUIRE_CUDA=cuda>=13"]).refusal()


def test_wsl_refuses_some_of_several_gpus(wsl, make):
    assert "one node for all GPUs" in make("0").refusal()
    assert make("0", "1", "2", sim.uuid(3)).start().opens("/dev/dxg") == [True]
    spec = json.loads(gpuhook("cdi", "generate", "-o", "-").stdout)
    assert [device["name"] for device in spec["devices"]] == ["all"]
    wsl.set("count", 1)
    shutil.rmtree("/run/gpuhook")
    assert make("0").start().opens("/dev/dxg") == [True]
    wsl.set("mode", "fail")
    shutil.rmtree("/run/gpuhook")
    assert "valid ids: all" in make("0").refusal() and make("all").start()


@pytest.mark.parametrize(("platform", "node"), [("jetson", (401, 1)), ("wsl", (403, 127))])
def test_our_policy_and_our_commands_hold(request, make, platform, node):
    request.getfixturevalue(platform)
    assert make(env=GPU_BY_ENV).start().opens(node) == [False] and log()[-1]["event"] == "ignored"
    assert make(env=GPU_BY_ENV).privileged().start().dlopen("libcuda.so.1") != "missing"
    by_cdi, by_flag = make(stage=None), make(env=GPU_BY_ENV).write_config()
    apply_cdi(by_cdi.config, json.loads(gpuhook("cdi", "generate", "-o", "-").stdout), "all")
    assert by_cdi.start().opens(node) == [True] and by_cdi.dlopen("libcuda.so.1") != "missing"
    by_flag.config["hooks"]["prestart"] = [{"args": ["nvidia-container-runtime-hook", "prestart"]}]
    config = put(ROOT, "/run/moby/id/config.json", json.dumps(by_flag.config))
    assert "c {}:{} rwm".format(*node) in gpuhook("inspect", config).stdout
    assert platform in gpuhook("list").stdout.lower() and "holds" in gpuhook("status").stdout
    findings = json.loads(gpuhook("doctor", "--json", check=False).stdout)["findings"]
    assert {f["verdict"] for f in findings if f["check"] in ("drivers", "modules", "grants")} == {
        "ok"
    }


def test_the_toolkit_finds_nothing_on_a_jetson_that_we_do_not_give(jetson, make):
    if not (peer := os.environ.get("GPUHOOK_PEER")):
        pytest.skip("GPUHOOK_PEER names no ready-built NVIDIA toolkit")
    generate = ["cdi", "generate", "--mode=csv", "--format=json"]
    spec = json.loads(run(f"{peer}/nvidia-ctk", *generate).stdout)
    parts = [spec["containerEdits"], spec["devices"][0]["containerEdits"]]
    nodes = {node["path"] for part in parts for node in part.get("deviceNodes", ())}
    paths = [mount["containerPath"] for part in parts for mount in part.get("mounts", ())]
    words = [word for part in parts for hook in part.get("hooks", ()) for word in hook["args"]]
    paths += [word.partition("::")[2] for word in words if "::" in word]
    container = make("0").start()
    assert nodes == set(NODES) == set(log()[-1]["devices"]) and len(paths) > 5
    assert [path for path in paths if not container.exists(path)] == []


@pytest.mark.parametrize("name", ["1", "nvidia:1", sim.uuid(1).lower(), "00000000:18:00.0"])
def test_all_skips_a_reserved_gpu_and_its_name_is_refused(make, host, mig, name):
    host.write("/etc/gpuhook/config.toml", f'reserved_gpus = ["{name}"]')
    assert make("all").start().minors() == [0, 1, 2]
    for asked in ("1", sim.uuid(1), "MIG-aaaa"):
        assert "is reserved" in make("0", asked).refusal()
    assert gpuhook("list").stdout.count("(reserved)") == 3
    text = gpuhook("cdi", "generate", "-o", "-").stdout
    assert "/dev/nvidia3" not in text and "MIG" not in text and "/dev/nvidia2" in text


def test_another_vendors_gpu_can_be_reserved_and_a_mistake_is_named(make, host):
    add_amd(host)
    gpuhook("cdi", "generate")
    host.write("/etc/gpuhook/config.toml", 'reserved_gpus = ["amd:0", "GPU-mistyped"]')
    gpuhook("config", "warm")  # as the package's unit does after an edit
    assert "renderD140" not in Path("/run/cdi/gpuhook-amd.json").read_text()
    container = make("0").with_mount(marker("all", "amd")).start()
    assert container.opens((226, 140), (226, 141), (195, 2)) == [False, True, True]
    assert "is reserved" in make().with_mount(marker("renderD140", "amd")).refusal()
    assert "2 ids, which reserve 1 GPUs" in gpuhook("doctor", check=False).stdout
    host.write("/etc/gpuhook/config.toml", 'reserved_gpus = ["amd:0-2"]')
    gpuhook("config", "warm")
    assert os.listdir("/run/cdi") == ["gpuhook-nvidia.json"]

"""The image cannot reach the host: whatever stands at a path that the hook uses."""

import os
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.container import volume
from support.images import put, snapshot
from support.programs import log, run

from gpuhook.sim.library import shared_object
from gpuhook.vendors.nvidia.search import MULTIARCH

pytestmark = pytest.mark.usefixtures("warmth")


SECRET = "the host's secret"
LEAVES = [
    "/etc/ld.so.cache",
    "/etc/ld.so.conf",
    "/etc/ld.so.conf.d/0-gpuhook.conf",
    f"/etc/ld-musl-{os.uname().machine}.path",
    "/etc/vulkan/icd.d/nvidia_icd.json",
    "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
    "/etc/OpenCL/vendors/nvidia.icd",
    "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf",
    "/usr/lib/gpuhook/placed.json",
    "/usr/lib/gpuhook/image/!etc!ld.so.cache",
    "/usr/lib/firmware/nvidia",
    "/usr/bin/nvidia-smi",
    f"/usr/lib/{MULTIARCH}/libcuda.so.1",
    f"/usr/lib/{MULTIARCH}/gbm/nvidia-drm_gbm.so",
    "/usr/local/bin/nvidia-smi",
    "/usr/local/lib/libcuda.so",
    "/usr/local/cuda/compat/libcuda.so.999.1",
    "/dev",
]
PATHS = sorted({str(path) for leaf in LEAVES for path in (Path(leaf), *Path(leaf).parents[:-1])})
KINDS = [
    "file",
    "folder",
    "fifo",
    "device",
    "huge",
    "absolute",
    "relative",
    "dangling",
    "loop",
    "volume",
]


@pytest.fixture
def outside(host):
    """What the image aims at. Each name that the hook reads is there, holding a secret."""
    folder = host.path("/run/outside")
    for name in {"file", *(Path(leaf).name for leaf in LEAVES)}:
        put(folder, name, SECRET)
    return folder


def plant(path, kind, outside, is_leaf):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    aim = "/file" if is_leaf else ""
    links = {
        "absolute": f"{outside}{aim}",
        "relative": "../" * 12 + f"{outside}{aim}",
        "dangling": f"{outside}/missing",
        "loop": path.name,
        "volume": f"/volume{aim}",
    }
    if kind in links:
        path.symlink_to(links[kind])
    elif kind == "folder":
        path.mkdir()
    elif kind in ("fifo", "device"):
        os.mknod(path, 0o666 | (stat.S_IFIFO if kind == "fifo" else stat.S_IFCHR), os.makedev(1, 5))
    else:
        path.write_text("not what you expected")
        os.truncate(path, 1 << 40 if kind == "huge" else 21)


def prepare(make, outside):
    container = make("0", env=["NVIDIA_DRIVER_CAPABILITIES=all"]).with_mount(
        volume(outside, "/volume")
    )
    put(container.rootfs, f"/usr/lib/ld-musl-{os.uname().machine}.so.1", "")
    put(container.rootfs, "/usr/local/cuda/compat/libcuda.so.999.1", shared_object("libcuda.so.1"))
    shutil.copy(container.rootfs / "usr/bin/busybox", container.rootfs / "true")
    container.config["process"]["args"] = ["/true"]  # what is planted may break the shell
    return container


def create_and_check(container, outside, before):
    """Served or refused, in time, with nothing written outside and nothing of the host's inside."""
    container.write_config()
    with open(container.bundle / "output", "w+") as output:
        command = [*container.runtime, "create", "--bundle", container.bundle, container.id]
        status = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=20
        ).returncode
    try:
        if not status:
            mounts = Path(f"/proc/{container.state()['pid']}/mountinfo").read_text().splitlines()
            assert sum("/outside" in line.split()[3] for line in mounts) == 1  # the volume itself
    finally:
        container.delete_only()
    assert snapshot(outside) == before
    assert not any("internal error" in str(entry) for entry in log())
    for file in (container.bundle / "upper").rglob("*"):
        if stat.S_ISREG(file.lstat().st_mode) and file.stat().st_size < 1 << 20:
            assert SECRET.encode() not in file.read_bytes()
    return status


@pytest.mark.parametrize("path", PATHS)
def test_whatever_stands_at_a_path(make, outside, path):
    before = snapshot(outside)
    statuses = []
    for kind in KINDS:
        if path == "/dev" and kind in ("volume", "absolute", "relative"):
            continue  # the runtime itself follows such a link, before any hook runs
        container = prepare(make, outside)
        plant(container.rootfs / path[1:], kind, outside, path in LEAVES and path != "/dev")
        statuses.append(create_and_check(container, outside, before))
        container.cleanup.close()
    assert 0 in statuses


def test_a_volume_steered_onto_dev_gets_no_nodes(make, host):
    dev = host.path("/run/victim")
    run("cp", "-ax", "/dev", dev)
    for name in ("nvidia2", ".gpuhook"):
        (dev / name).unlink(missing_ok=True)
    container = make("0").with_mount(volume(dev, "/innocent"))
    (container.rootfs / "innocent").symlink_to("/dev")
    assert "missing from the volume" in container.refusal()
    assert not (dev / "nvidia2").exists() and not (dev / ".gpuhook").exists()


@pytest.mark.parametrize("target", ["/", "/usr/bin"])
def test_a_link_cannot_steer_our_mount_over_the_image(make, target):
    container = make("0")
    (container.rootfs / "usr/lib/gpuhook").symlink_to(target)
    assert container.start().dlopen("libcuda.so.1") == "/dev/gpuhook/lib/libcuda.so.1"


SWAPPER = """
import ctypes, itertools, sys
exchange = ctypes.CDLL(None).renameat2
for path in itertools.cycle(sys.argv[1:]):
    exchange(-100, path.encode(), -100, (path + ".other").encode(), 2)
"""


@pytest.mark.parametrize("kind", ["absolute", "volume", "fifo"])
def test_paths_that_are_swapped_while_the_hook_runs(make, outside, kind):
    before = snapshot(outside)
    container = prepare(make, outside)
    # A plain folder: overlayfs cannot exchange the folders of a lower layer.
    run("cp", "-a", container.rootfs, container.bundle / "plain")
    container.config["root"]["path"] = "plain"
    paths = [
        "etc/ld.so.cache",
        "etc/ld.so.conf",
        "etc/ld.so.conf.d",
        "usr/local/bin",
        "usr/local/cuda",
        "usr/lib",
    ]
    targets = [container.bundle / "plain" / path for path in paths]
    for target in targets:
        plant(Path(f"{target}.other"), kind, outside, target.is_file())
    with subprocess.Popen([sys.executable, "-c", SWAPPER, *targets]) as swapper:
        try:
            statuses = [create_and_check(container, outside, before) for _ in range(15)]
            while 0 not in statuses and len(statuses) < 100:
                statuses.append(create_and_check(container, outside, before))
        finally:
            swapper.kill()
    assert 0 in statuses
    assert SECRET.encode() not in b"".join(
        p.read_bytes()
        for p in (container.bundle / "plain/etc").glob("ld.so.c*")
        if stat.S_ISREG(p.lstat().st_mode)
    )


@pytest.mark.parametrize("runtime", ["runc-v2", "crun"], indirect=True)
@pytest.mark.parametrize("stage", ["createRuntime", "prestart", "createContainer"])
def test_the_containers_env_and_files_do_not_reach_the_hook(make, host, stage):
    witness = host.path("/run/witness")
    env = [
        "PYTHONPATH=.",
        "PYTHONHOME=/nowhere",
        "PYTHONSTARTUP=os.py",
        "LD_DEBUG=all",
        f"LD_DEBUG_OUTPUT={witness}",
    ]
    container = make("0", env=env, stage=stage)
    for folder in (container.rootfs, container.bundle):
        for name in ("os.py", "_ctypes.py", "sitecustomize.py", "gpuhook/__init__.py"):
            put(folder, name, f"open('{witness}', 'w')")
    container.config["process"]["args"] = ["/bin/env", "-i", "/bin/sh"]
    assert container.start().minors() == [2]
    assert not list(witness.parent.glob("witness*"))


def test_the_hook_holds_few_capabilities_before_it_touches_the_image(make):
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    make("0").start()  # the host has its own nodes from here on
    container = make("0")
    entry = container.config["hooks"]["createRuntime"][0]
    # Hold the hook as it first opens the image, and read its state from outside.
    delay = ["strace", "-D", "-o", "/dev/null", "-e", "inject=openat2:delay_enter=1000000:when=1"]
    entry |= {"path": shutil.which("strace"), "args": delay + entry["args"]}
    container.write_config()
    create = [*container.runtime, "create", "--bundle", container.bundle, container.id]
    with subprocess.Popen(create, stdin=subprocess.DEVNULL) as runtime:
        container.cleanup.callback(container.delete_only)
        time.sleep(0.7)
        children = " ".join(
            p.read_text() for p in Path(f"/proc/{runtime.pid}/task").glob("*/children")
        )
        (hook,) = [p for p in children.split() if "python" in Path(f"/proc/{p}/comm").read_text()]
        status = dict(
            line.split(":\t")
            for line in Path(f"/proc/{hook}/status").read_text().splitlines()
            if ":\t" in line
        )
    expected = sum(
        1 << bit for bit in (1, 12, 18, 21, 27)
    )  # dac_override net_admin sys_chroot sys_admin mknod
    assert int(status["CapEff"], 16) == int(status["CapPrm"], 16) == expected
    assert status["NoNewPrivs"] == "1" and runtime.returncode == 0


@pytest.mark.parametrize(
    "change", ["chmod 666 settings.json", "chown 1000 settings.json", "chmod 777 .", "chown 1000 ."]
)
def test_a_cache_that_others_could_write_is_not_trusted(make, host, change):
    host.write("/etc/gpuhook/config.toml", 'trust_env = "privileged"')
    make("0").start()
    snapshot_file = Path("/run/gpuhook/settings.json")
    snapshot_file.write_text(snapshot_file.read_text().replace("privileged", "always"))
    assert make(env=["NVIDIA_VISIBLE_DEVICES=0"]).start().minors() == [2]  # the control
    run(*change.split(), cwd="/run/gpuhook")
    assert make(env=["NVIDIA_VISIBLE_DEVICES=0"]).start().minors() == []

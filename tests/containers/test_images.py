"""Images and volumes as they really are."""

import os
import shutil
from pathlib import Path

import pytest
from support.container import volume, with_hooks
from support.images import put, snapshot
from support.programs import notes, run

from gpuhook.sim.library import shared_object
from gpuhook.vendors.nvidia.search import MULTIARCH

OURS = "/usr/lib/gpuhook/lib/libcuda.so.1"


def test_ldconfig_lists_the_driver_before_and_after_it_is_run_again(make):
    container = make("0")
    before = run("ldconfig", "-r", container.rootfs, "-p").stdout.splitlines()[1:]
    container.start()
    merged = container.sh("ldconfig -p").splitlines()[1:]
    assert [line for line in merged if "gpuhook" not in line] == before
    assert container.sh("ldconfig") == ""
    for listing in (merged, container.sh("ldconfig -p").splitlines()):
        names = [line.split()[0] for line in listing]
        assert "libcuda.so" in names and "gpuhook" in listing[names.index("libcuda.so.1")]
    assert container.dlopen("libcuda.so.1") == OURS
    assert container.exists("/usr/local/lib/libcuda.so")


def test_a_rhel_style_image_keeps_its_own_libraries(make):
    container = make("0")
    rootfs = container.rootfs
    for library in (rootfs / f"usr/lib/{MULTIARCH}").glob("*"):
        shutil.copy(library, rootfs / "usr/lib64")
    shutil.rmtree(rootfs / f"usr/lib/{MULTIARCH}", ignore_errors=True)
    put(rootfs, "/etc/ld.so.conf", "include ld.so.conf.d/*.conf\n/usr/lib64\n")
    run("ldconfig", "-r", rootfs, "-c", "compat")
    container.start()  # this loader finds libc there through the cache alone
    assert container.dlopen("libcuda.so.1") == OURS
    assert "lib64/libc.so.6" in container.dlopen("libc.so.6")
    assert container.sh("which nvidia-smi") == "/usr/local/bin/nvidia-smi"


@pytest.mark.parametrize("conf", [None, "", "/opt/old\ninclude /etc/ld.so.conf.d/*.conf"])
def test_an_image_needs_no_etc(make, conf):
    container = make("0")
    shutil.rmtree(container.rootfs / "etc")
    shutil.rmtree(container.rootfs / "usr/local")
    put(container.rootfs, "/opt/old/libcuda.so.1", shared_object("libcuda.so.1"))
    if conf is not None:
        put(container.rootfs, "/etc/ld.so.conf", conf)
    container.start()
    assert container.dlopen("libcuda.so.1") == OURS and "simulated" in container.sh("nvidia-smi")
    container.sh("ldconfig")
    assert container.dlopen("libcuda.so.1") == OURS


def test_musls_loader_finds_the_driver_and_its_own_folders(make):
    loader = Path(f"/lib/ld-musl-{os.uname().machine}.so.1")
    if not loader.exists():
        pytest.skip("musl is not installed")
    container = make("0")
    put(container.rootfs, str(loader), loader.read_bytes()).chmod(0o755)
    put(container.rootfs, "/usr/lib/libown.so.1", shared_object("libown.so.1"))
    put(container.rootfs, "/app.so", shared_object("app.so", ("libcuda.so.1", "libown.so.1")))
    listing = container.start().sh(f"{loader} --list /app.so")
    assert OURS in listing and "/lib/libown.so.1" in listing
    assert "musl" in notes()


def test_musls_list_of_folders_does_not_grow_with_each_restart(make):
    container = with_hooks(make("0"), "update-ldcache --folder /opt/one")
    put(container.rootfs, f"/lib/ld-musl-{os.uname().machine}.so.1", "x")
    lists = []
    for _ in range(3):
        lists.append(container.restart("0").sh("cat /etc/ld-musl-*.path").split())
    assert "/opt/one" in lists[0] and sorted(lists[0]) == sorted(lists[2])


@pytest.mark.parametrize("kind", ["empty file", "file", "folder", "link", "dangling link"])
def test_remains_of_another_driver_lose(make, kind):
    container = make("0")
    old = put(
        container.rootfs, f"/usr/lib/{MULTIARCH}/libcuda.so.470.82", shared_object("libcuda.so.1")
    )
    run("ldconfig", "-r", container.rootfs)
    for name in ("usr/local/bin/nvidia-smi", "usr/bin/nvidia-smi", "usr/local/lib/libcuda.so"):
        path = container.rootfs / name
        path.parent.mkdir(exist_ok=True)
        if kind == "folder":
            path.mkdir()
        elif "link" in kind:
            path.symlink_to("/bin/false" if kind == "link" else "/nowhere")
        else:
            put(container.rootfs, name, "" if kind == "empty file" else "#!/bin/false").chmod(0o755)
    for _ in range(2):  # a restart finds what the first start left
        container.start()
        assert container.dlopen("libcuda.so.1") == OURS and "simulated" in container.sh(
            "nvidia-smi"
        )
        container.delete()
    assert old.exists()


def test_a_package_manager_can_replace_any_file_of_its_own(make):
    container = make("0").start()
    for path in ("/usr/bin/nvidia-smi", f"/usr/lib/{MULTIARCH}/libcuda.so.1", "/etc/ld.so.cache"):
        container.sh(
            f"mkdir -p $(dirname {path}); touch {path} {path}.new; ln {path} {path}.old && mv "
            f"{path}.new {path}"
        )
    container.sh(f"rm /usr/lib/{MULTIARCH}/libcuda.so.1*; ldconfig 2>/dev/null")
    assert container.dlopen("libcuda.so.1") == OURS


def test_a_root_that_is_itself_a_read_only_mount(make):
    container = make("0")
    for folder in ("proc", "dev"):
        (container.rootfs / folder).mkdir()
    container.with_mount({"destination": "/run", "type": "tmpfs", "source": "tmpfs"})
    container.config["mounts"].sort(key=lambda mount: mount["source"] == "/dev/null")
    probes = [container.node(195, minor) for minor in (2, 0)]
    run("mount", "-o", "remount,bind,ro", container.rootfs)
    container.start()
    assert container.opens(*probes) == [True, False]
    assert container.dlopen("libcuda.so.1") == "/dev/gpuhook/lib/libcuda.so.1"
    assert "simulated" in container.sh("nvidia-smi")


@pytest.mark.parametrize(
    "place",
    [
        "/etc",
        "/etc/ld.so.conf.d",
        "/usr/local",
        "/usr/local/bin",
        "/usr/lib/gpuhook",
        "/usr/lib/firmware",
    ],
)
def test_a_volume_over_a_place_that_we_write_stays_untouched(make, tmp_path, place):
    put(tmp_path, "theirs", "x")
    before = snapshot(tmp_path)
    container = make("0").with_mount(volume(tmp_path, place)).start()
    assert container.dlopen("libcuda.so.1") != "missing" and "simulated" in container.sh(
        "nvidia-smi"
    )
    assert container.sh(f"ls -A {place}") == "theirs"
    assert snapshot(tmp_path) == before


def test_a_volume_over_dev_stays_untouched(make, host):
    dev = host.path("/run/hosts-dev")
    run("cp", "-ax", "/dev", dev)
    uvm = host.majors["nvidia-uvm"]

    def with_hosts_dev():
        container = make("0")
        container.config["mounts"][1] = volume(dev, "/dev")
        return container

    for stale in dev.glob("nvidia*"):
        run("rm", "-r", stale)
    assert "/dev/nvidia2 is missing from the volume" in with_hosts_dev().refusal()
    for name, numbers in {
        "2": (195, 2),
        "ctl": (195, 255),
        "-uvm": (uvm, 0),
        "-uvm-tools": (uvm, 1),
    }.items():
        run("mknod", "-m", "666", dev / f"nvidia{name}", "c", *numbers)
    before = snapshot(dev)
    assert with_hosts_dev().start().minors() == [2]
    assert snapshot(dev) == before

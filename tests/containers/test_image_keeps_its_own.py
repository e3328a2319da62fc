"""Restarted or committed, with another GPU, driver or none, an image behaves as a fresh copy."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.container import volume
from support.hosts import DRIVER, LIBS
from support.images import put
from support.programs import notes, run

from gpuhook import sim
from gpuhook.sim.library import shared_object

LIB = LIBS.removeprefix(DRIVER)
ICD = "/etc/OpenCL/vendors/nvidia.icd"
STUB = shared_object("libcuda.so.1") + b"the image's own"


def is_own(container, name):
    path = container.dlopen(name)
    assert path != "missing"
    return "image's own" in container.sh(f"strings {path}")


@pytest.mark.parametrize("folder", [LIB, "/usr/local/lib", "/opt/stubs"])
@pytest.mark.parametrize("script", ["true", "ldconfig"])
@pytest.mark.parametrize("name", ["libcuda.so.1", "libcuda.so.999.1"])
def test_its_own_libcuda_comes_back_without_a_gpu(make, folder, script, name):
    container = make("0")
    put(container.rootfs, f"{folder}/{name}", STUB)
    (container.rootfs / f"{folder[1:]}/libcuda.so").symlink_to("libcuda.so.1")
    put(container.rootfs, "/etc/ld.so.conf.d/stubs.conf", "/opt/stubs")
    for _ in range(2):  # the first makes the link that libcuda.so leads to
        run("ldconfig", "-r", container.rootfs)
    container.start()
    for markers in (["0"], [], ["1"], []):
        container.restart(*markers)
        for _ in range(2):
            assert [is_own(container, n) for n in ("libcuda.so.1", "libcuda.so")] == [
                not markers
            ] * 2
            container.sh(script)


def test_without_a_gpu_nothing_of_the_driver_shows(make):
    script = "ldconfig -p; command -v nvidia-smi; find -L /usr /etc -type f -name '*libnv*'; echo"
    container = make().start()
    fresh = container.sh(script)
    assert container.restart("0").sh(script) != fresh
    assert container.restart().sh(script) == fresh


def test_its_own_program_comes_back_when_ours_is_no_longer_brought(make, host):
    container = make("0")
    put(container.rootfs, "/usr/bin/nvidia-smi", "#!/bin/sh\necho own").chmod(0o755)
    assert "simulated" in container.start().sh("/usr/bin/nvidia-smi")
    assert container.restart().sh("nvidia-smi") == "own"
    host.write("/etc/gpuhook/config.toml", 'capabilities = ["compute"]')
    assert container.restart("0").sh("nvidia-smi; test ! -L /usr/bin/nvidia-smi") == "own"


def test_an_entrypoint_writes_at_and_beside_our_places_and_it_stays(make):
    container = make("0").start()
    paths = [
        ICD,
        "/etc/vulkan/icd.d/nvidia_icd.json",
        "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
    ]
    paths += ["/lib/firmware/nvidia/other", f"/lib/firmware/nvidia/{sim.VERSION}/x", f"{LIB}/gbm/x"]
    for path in paths:
        container.sh(f"echo mine >{path}")
    for markers in (["1"], [], ["0"], []):
        container.restart(*markers)
        is_mine = [container.sh(f"cat {path}") == "mine" for path in paths]
        assert is_mine == [not markers] * 3 + [True] * 3  # a manifest describes the host's driver
        assert container.sh(f"cp {ICD} /tmp/a; cat /tmp/a >{ICD} && echo written") == "written"


def test_a_user_who_owns_the_folder_can_write_over_our_manifest(make):
    container = make("0")
    container.config["process"]["user"] = {"uid": 1000, "gid": 1000}
    run("install", "-d", "-o", 1000, container.rootfs / "etc/OpenCL/vendors")
    assert container.start().sh(f"echo mine >{ICD}; cat {ICD}") == "mine"


def test_the_egl_profile_follows_the_gpu(make):
    container = make("0").start()
    assert "0x8]" in container.restart("1").sh("cat /etc/nvidia/*/10-container.conf")


def test_a_vulkan_manifest_that_a_variable_names_is_there(make):
    path = "/usr/share/vulkan/icd.d/nvidia_icd.json"
    assert make("0", env=[f"VK_ICD_FILENAMES={path}"]).start().exists(path)


def test_containers_that_share_a_root_keep_its_files(make):
    first, *others = [make(*["0"] * (number > 0)) for number in range(9)]
    put(first.rootfs, f"{LIB}/libcuda.so.1", STUB)
    for container in others:
        container.config["root"]["path"] = str(first.rootfs)
    first.restart("0").delete()  # the runtime itself cannot make mount points side by side
    (first.rootfs / f"{LIB[1:]}/libcuda.so.1").unlink()
    put(first.rootfs, f"{LIB}/libcuda.so.1", STUB)
    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(lambda c: is_own(c.start(), f"{LIB}/libcuda.so.1"), others))
    assert is_own(first.restart(), f"{LIB}/libcuda.so.1")


@pytest.mark.parametrize(
    "text", ["1", "[1, 2]", '[["/etc/passwd", "\\u0000", "/"], {"/etc/passwd": "x"}]', "[" * 9999]
)
def test_a_forged_list_takes_nothing_away(make, text):
    container = make("0")
    put(container.rootfs, "/usr/lib/gpuhook/placed.json", text)
    assert "root" in container.start().sh("cat /etc/passwd") and notes() == ""


def test_a_mounted_driver_serves_where_the_hosts_is_not_found(make, tmp_path):
    run("rm", "-r", LIBS)
    mount = volume(put(tmp_path, "libcuda", STUB), f"{LIB}/libcuda.so.1")
    container = make("0").with_mount(mount).start()
    assert container.minors() == [2] and is_own(container, "libcuda.so.1")


def test_the_images_link_at_a_manifests_place_is_kept(make):
    place, container = "/etc/OpenCL/vendors/nvidia.icd", make("0")
    (container.rootfs / place[1:]).parent.mkdir(parents=True)
    (container.rootfs / place[1:]).symlink_to("/opt/later.icd")
    assert container.start().sh(f"cat {place}").strip() == "libnvidia-opencl.so.1"
    assert container.restart("1").sh(f"cat {place}").strip() == "libnvidia-opencl.so.1"
    put(container.rootfs, "/opt/later.icd", "its own")
    assert container.restart().sh(f"cat {place}").strip() == "its own"

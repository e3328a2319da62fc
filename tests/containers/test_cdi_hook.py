"""gpuhook-cdi-hook, called as other tools' CDI specs call NVIDIA's."""

import json
import stat

import pytest
from support.container import Refused, volume, with_hooks
from support.hosts import DRIVER, LIBS
from support.images import put, snapshot
from support.programs import CDI_HOOK, gpuhook, log, run

from gpuhook import sim
from gpuhook.sim.library import shared_object

LIB = LIBS.removeprefix(DRIVER)
CUDA = f"libcuda.so.{sim.VERSION}"
COMPAT = "/usr/local/cuda/compat"
PROFILE = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"
USUAL = [
    f"create-symlinks --link libcuda.so.1::{LIB}/libcuda.so --link ../card1::/dev/dri/by-path/x",
    f"enable-cuda-compat --host-driver-version={sim.VERSION}",
    f"update-ldcache --ldconfig-path /nowhere --folder {LIB}",
    "disable-device-node-modification",
    "update-application-profile",
]
both = pytest.mark.parametrize("runtime", ["runc-v2", "crun"], indirect=True)


@pytest.fixture
def by_cdi(make):
    """With a GPU's node and libcuda, as a spec mounts them."""

    def by_cdi(*lines, stage=None, folder=LIB, **options):
        container = make(stage=stage).with_simulated_procfs().with_device("/dev/nvidia3", 195, 3)
        container.with_mount(volume(f"{LIBS}/{CUDA}", f"{folder}/{CUDA}", "ro"))
        return with_hooks(container, *lines, **options)

    return by_cdi


def with_compat(container, version="999.1.1"):
    put(container.rootfs, f"{COMPAT}/libcuda.so.{version}", shared_object("libcuda.so.1"))
    return container


@pytest.mark.parametrize("apart", [False, True])
def test_the_usual_hooks_in_a_row_or_between_those_of_others(by_cdi, apart):
    container = by_cdi()
    for line in USUAL:
        with_hooks(container, line)
        with_hooks(container, *["other"] * apart, path="/bin/true")
    (container.rootfs / "usr/sbin/ldconfig").rename(container.rootfs / "usr/sbin/judge")
    container.start()
    assert container.sh(f"readlink {LIB}/libcuda.so.1; readlink /dev/dri/by-path/x").split() == [
        CUDA,
        "../card1",
    ]
    listed = container.sh("judge -p")
    assert f"=> {LIB}/libcuda.so.1\n" in listed and f"=> {LIB}/libcuda.so\n" in listed
    assert "libc.so.6" in listed and "0x8]" in container.sh(f"cat {PROFILE}")
    assert "ModifyDeviceFiles: 0" in container.sh("cat /proc/driver/nvidia/params")


@both
@pytest.mark.parametrize("users", [False, True])
def test_a_folder_that_the_loader_did_not_know(make, runtime, users):
    container = make(stage=None).with_mount(volume(f"{LIBS}/{CUDA}", f"/odd/{CUDA}", "ro"))
    put(container.rootfs, "/odd/libown.so.2.1", shared_object("libown.so.2"))
    with_hooks(container, "update-ldcache --folder=/odd,/missing").with_device("/dev/full", 1, 7)
    container.config["process"]["user"] = {"uid": 1000 * (not users), "gid": 0}
    container.config["root"]["readonly"] = runtime == ["runc"] and not users
    (container.in_user_namespace() if users else container).start()
    assert [container.dlopen(name) for name in ("libcuda.so.1", "libown.so.2")] == [
        "/odd/libcuda.so.1",
        "/odd/libown.so.2",
    ]
    if users:
        container.sh("ldconfig")
        assert container.dlopen("libcuda.so.1") == "/odd/libcuda.so.1"


def test_a_whole_folder_in_a_volume_is_read_and_not_written(make, host):
    folder = put(host.root, f"own/{CUDA}", shared_object("libcuda.so.1")).parent
    before = snapshot(folder)
    container = make(stage=None).with_mount(volume(folder, "/usr/local/nvidia"))
    lines = [
        "create-symlinks --link a::/usr/local/nvidia/b",
        "chmod --mode 777 --path /usr/local/nvidia",
    ]
    with_hooks(container, *lines, "update-ldcache --folder /usr/local/nvidia").start()
    assert container.dlopen("libcuda.so.1") == f"/usr/local/nvidia/{CUDA}"
    assert snapshot(folder) == before


@pytest.mark.parametrize(("version", "wins"), [("999.1.1", True), ("470.1.1", False)])
def test_the_compat_build_wins_only_if_it_is_newer(by_cdi, host, version, wins):
    container = with_compat(by_cdi(*USUAL), version).start()
    assert (COMPAT in container.dlopen("libcuda.so.1")) == wins
    container.sh("ldconfig")
    assert (COMPAT in container.dlopen("libcuda.so.1")) == wins
    host.write("/etc/gpuhook/config.toml", 'cuda_compat = "never"')
    container.delete()
    assert COMPAT not in container.start().dlopen("libcuda.so.1")


def test_what_our_own_hook_has_served_stays(by_cdi):
    link = f"create-symlinks --link {CUDA}::{LIB}/libcuda.so.1"
    container = by_cdi(link, *USUAL, "update-ldcache --folder /odd", stage="createRuntime")
    put(with_compat(container).rootfs, "/odd/libown.so.2", shared_object("libown.so.2"))
    container.start()
    assert container.sh(f"readlink -f {LIB}/libcuda.so.1") == f"{COMPAT}/libcuda.so.999.1.1"
    assert "gpuhook" in container.dlopen("libcuda.so.1") and container.minors() == [3]
    assert container.dlopen("libown.so.2") == "/odd/libown.so.2"


def test_chmod(by_cdi):
    container = by_cdi("chmod --mode 711 --path /etc --path /missing").start()
    assert container.sh("stat -c %a /etc") == "711"


@pytest.mark.parametrize("place", ["etc", "etc/ld.so.cache", "etc/nvidia", "odd", "usr/lib/x"])
def test_no_link_of_the_image_leads_to_the_host(by_cdi, host, place):
    outside = put(host.root, "outside/ld.so.cache", "theirs").parent
    before = snapshot(outside)
    lines = ["create-symlinks --link a::/usr/lib/x/b", "chmod --mode 700 --path /odd --path /etc"]
    container = by_cdi(*USUAL, *lines, "update-ldcache --folder /odd")
    run("rm", "-rf", container.rootfs / place)
    target = outside / "ld.so.cache" if "cache" in place else outside
    (container.rootfs / place).symlink_to("../" * 12 + str(target))
    try:
        container.start()
    except Refused as error:
        assert "gpuhook: " in str(error) and "Traceback" not in str(error)
    assert snapshot(outside) == before and stat.S_IMODE(outside.stat().st_mode) == 0o755


def test_under_the_name_nvidia_ctk(by_cdi, host):
    (name := host.path("/run/nvidia-ctk")).symlink_to(CDI_HOOK)
    container = by_cdi(f"--debug hook update-ldcache --folder {LIB}", path=str(name)).start()
    assert container.sh(f"readlink {LIB}/libcuda.so.1") == CUDA


@pytest.mark.parametrize(
    "line", ["", "noop", "newer-hook --its-flag x", "--newer-flag", "hook odd"]
)
def test_a_hook_that_it_does_not_know_stops_no_start(by_cdi, line):
    container = by_cdi(line, USUAL[2], line).start()
    assert container.sh(f"readlink {LIB}/libcuda.so.1") == CUDA


@both
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("update-ldcache --odd x", "has no flag '--odd'"),
        ("create-symlinks --link", "--link has no value"),
        ("create-symlinks --link a", "is not TARGET::LINK"),
        ("create-symlinks --link a::/etc", "cannot make the link '/etc'"),
        ("chmod --mode rwx --path /etc", "octal"),
    ],
)
def test_a_wrong_call_names_its_fault(make, line, cause):
    with pytest.raises(Refused, match=cause):
        with_hooks(make(stage=None), line).start()


@both
def test_gdrcopy_and_status_work_with_no_other_hook_of_ours(by_cdi, runtime):
    container = by_cdi(*USUAL)
    container.config["process"]["env"] += ["NVIDIA_GDRCOPY=enabled", "NVIDIA_VISIBLE_DEVICES=void"]
    # The device plugin's spec has this marker, for the toolkit's runtime.
    container.config["mounts"].append(volume("/dev/null", "/var/run/nvidia-container-devices/void"))
    assert container.start().opens("/dev/gdrdrv") == [True] and container.minors() == [3]
    assert container.dlopen("libcuda.so.1") == f"{LIB}/libcuda.so.1"
    (entry,) = json.loads(gpuhook("status", "--json").stdout)["containers"]
    assert (entry["container"], entry["gpus"], entry["lost"]) == (container.id, [sim.uuid(1)], [])
    assert not container.exists("/usr/lib/gpuhook") and len(log()) == 1


@pytest.mark.parametrize("stage", [None, "createRuntime"])
def test_an_images_requirements_are_enforced(by_cdi, nvml, stage):
    def needing(rule):
        container = by_cdi(*USUAL, stage=stage)
        container.config["process"]["env"].append(f"NVIDIA_REQUIRE_CUDA={rule}")
        return container

    assert "this node has cuda 12.4" in needing("cuda>=99").refusal()
    assert needing("cuda>=12.4").start().minors() == [3] and len(log()) == 2

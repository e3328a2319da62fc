"""Finding the driver's files on the host."""

import pytest
from support.container import volume
from support.hosts import DRIVER, LIBS
from support.plans import notes

from gpuhook import sim
from gpuhook.diagnose import containers
from gpuhook.model.errors import Refusal
from gpuhook.sim.library import shared_object


@pytest.mark.parametrize(
    ("root", "folder"),
    [
        ("", "/usr/lib64"),
        ("", "/usr/lib"),
        ("", LIBS.removeprefix(DRIVER) + "/nvidia/current"),
        ("/home/kubernetes/bin/nvidia", "/lib64"),
    ],
)
def test_the_driver_is_found_again_when_it_moves(plan_for, paper, root, folder):
    plan_for("0")
    paper.remove(DRIVER)
    paper.path(DRIVER).mkdir()  # the driver container has stopped
    paper.install_driver(root, folder=folder)
    name = f"libcuda.so.{sim.VERSION}"
    assert plan_for("0").driver.mounts[f"lib/{name}"] == f"{paper.root}{root}{folder}/{name}"


STORE = "/nix/store/abc-nvidia-x11"
MOUNT = "/usr/local/nvidia"


@pytest.mark.parametrize(
    ("root", "libraries", "programs", "data", "firmware"),
    [
        ("/home/kubernetes/bin/nvidia", "/lib64", "/bin", "/share", "/firmware"),
        ("/home/kubernetes/bin/nvidia", "/lib64", "/bin", "", "/firmware"),
        (
            "",
            f"{STORE}/lib",
            "/run/current-system/sw/bin",
            f"{STORE}/share",
            f"{STORE}/lib/firmware",
        ),
        ("", f"{MOUNT}/lib64", f"{MOUNT}/bin", f"{MOUNT}/share", f"{MOUNT}/firmware"),
        ("", "/opt/nv/lib64", "/opt/nv/bin", "/opt/nv/share", "/opt/nv/lib/firmware"),
    ],
)
def test_what_belongs_with_the_libraries_is_found_too(
    plan_for, paper, root, libraries, programs, data, firmware
):
    paper.path(root + libraries).parent.mkdir(parents=True)
    paper.path(LIBS).rename(paper.path(root + libraries))
    paper.remove(DRIVER)
    if libraries.startswith(STORE):
        paper.link("/run/opengl-driver/lib/libcuda.so.1", f"{libraries}/libcuda.so.1")
    elif libraries.startswith("/opt"):
        paper.write("/etc/gpuhook/config.toml", f'library_dirs = ["{libraries}"]')
    paper.write(f"{root}{programs}/nvidia-smi", "")
    paper.write(
        f"{root}{data}/glvnd/egl_vendor.d/10_nvidia.json", '{"ICD": {"library_path": "/x/y"}}'
    )
    paper.write(f"{root}{firmware}/nvidia/{sim.VERSION}/gsp_tu10x.bin", "")
    plan = plan_for("0")
    wanted = {"bin/nvidia-smi", f"firmware/{sim.VERSION}/gsp_tu10x.bin", "lib/libnvcuvid.so.1"}
    assert wanted <= plan.exports.keys()
    assert '"y"' in plan.texts["/usr/share/glvnd/egl_vendor.d/10_nvidia.json"]


def test_settings_name_the_driver_root_and_library_folders(plan_for, paper):
    paper.install_driver("/opt/d", folder="/odd")
    paper.write("/etc/gpuhook/config.toml", 'driver_root = "/opt/d/"\ndevice_root = "/host"')
    with pytest.raises(Refusal, match=r"found no libcuda.* under /opt/d"):
        plan_for("0")
    paper.write("/etc/gpuhook/conf.d/a.toml", 'library_dirs = ["/odd"]')
    plan = plan_for("0")
    assert "/opt/d/odd/" in plan.driver.mounts[f"lib/libcuda.so.{sim.VERSION}"]
    assert plan.device_roots == [f"{paper.root}/host"]


def test_links_in_a_driver_container_resolve_inside_it(plan_for, paper):
    real = paper.write(f"{DRIVER}/usr/lib/nvidia/smi", "inside")
    paper.link(f"{DRIVER}/usr/bin/nvidia-smi", "/usr/lib/nvidia/smi")
    assert plan_for("0").driver.mounts["bin/nvidia-smi"] == str(real)


def test_libraries_of_another_version_are_named(plan_for, paper):
    plan_for("0")
    paper.load_driver("570.86.10")
    with pytest.raises(
        Refusal, match=f"mismatch.*module is 570.86.10.*libraries are {sim.VERSION}"
    ):
        plan_for("0")


def test_a_library_installed_between_two_starts_is_found(plan_for, paper):
    plan_for("0")
    name = f"libnvidia-future.so.{sim.VERSION}"
    paper.write(f"{LIBS}/nvidia/current/{name}", shared_object("libnvidia-future.so.1"))
    assert "lib/libnvidia-future.so.1" in plan_for("0").driver.links


def test_libraries_are_judged_by_their_headers(plan_for, paper):
    for name in ("libGLX_nvidia.so.0", f"libGLX_nvidia.so.{sim.VERSION}"):
        paper.path(f"{LIBS}/{name}").unlink()
    needs = ("libnvidia-gone.so.1", "libnvidia-ngx.so.1", "libX11.so.6")
    paper.write(f"{LIBS}/libGLX_nvidia.so.0", shared_object("libGLX_nvidia.so.0", needs))
    paper.write(f"{LIBS}/libnvidia-egl-gbm.so.1.1.1", shared_object("libnvidia-egl-gbm.so.1"))
    paper.write(f"{LIBS}/libnvidia-cfg.so.{sim.VERSION}", "")
    plan = plan_for("0", env=["NVIDIA_DRIVER_CAPABILITIES=graphics,utility"])
    names = [path.removeprefix("lib/") for path in plan.libraries]
    assert {"libGLX_nvidia.so.0", "libnvidia-egl-gbm.so.1", "libnvidia-ngx.so.1"} <= set(names)
    assert "libnvidia-cfg.so.1" not in names
    assert "libGLX_nvidia.so.0 needs libnvidia-gone.so.1, which the host lacks" in notes(plan)
    assert "libX11.so.6" in plan.image_needs


def test_a_container_with_a_driver_folder_of_its_own_needs_none_of_the_hosts(plan_for, paper):
    config = containers.config([], [], ["0"])
    config["mounts"].append(volume(paper.path("/opt/own"), "/drivers"))
    paper.remove(DRIVER)
    with pytest.raises(Refusal, match="found no libcuda"):
        plan_for(config=config)
    paper.write("/opt/own/lib64/libcuda.so.1", "")
    assert "/dev/nvidia2" in plan_for(config=config).nodes

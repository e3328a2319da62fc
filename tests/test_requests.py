"""Who gets which GPU, and how ids and hosts are read. Plans only: no container is needed."""

import os

import pytest
from harness import ALLOW_ALL, DRIVER, LIBS

from gpuhook import sim, start
from gpuhook.errors import Refusal
from gpuhook.request import marker
from gpuhook.sim import containers
from gpuhook.sim.library import I386, shared_object

INFORMATION = "/proc/driver/nvidia/gpus/{}/information"


def minors(plan):
    return sorted(minor for major, minor in plan.nodes.values() if major == 195 and minor < 248)


def privileged(*env, markers=()):
    config = containers.config([], list(env), list(markers))
    config["process"]["capabilities"] = {"bounding": ["CAP_SYS_ADMIN"]}
    config["linux"]["resources"]["devices"] = list(ALLOW_ALL)
    return config


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("0", [2]),
        ("3", [1]),
        ("003", [1]),
        ("+3", [1]),
        ("ALL", [0, 1, 2, 3]),
        ("None", []),
        ("nvidia.com/gpu=gpu3", [1]),
        ("nvidia.com/gpu=all", [0, 1, 2, 3]),
        ("0:18:0", [3]),
        ("0x0000:0x18:0x00.0", [3]),
        ("GPU-" + sim.uuid(1)[4:].replace("-", ""), [3]),
        (sim.uuid(1), [3]),
        (sim.uuid(1).lower(), [3]),
        (sim.uuid(1) + "::4", [3]),
        ("0000:18:00.0", [3]),
        ("00000000:18:00.0", [3]),
        ("all", [0, 1, 2, 3]),
        ("none", []),
        ("cdi/nvidia.com/gpu/2", [0]),
        ("cdi/nvidia.com/gpu=2", [0]),
        ("runtime.nvidia.com/gpu=2", [0]),
    ],
)
def test_each_form_of_id_by_marker_and_by_env(plan_for, name, expected):
    for plan in (plan_for(name), plan_for(config=privileged(f"NVIDIA_VISIBLE_DEVICES={name}"))):
        assert minors(plan) == expected
        assert "/dev/nvidiactl" in plan.nodes


@pytest.mark.parametrize(
    ("value", "expected"),
    [(" 0 , 1,,", [2, 3]), ("0,0," + sim.uuid(0), [2]), ("none,all", []), ("9,all", [0, 1, 2, 3])],
)
def test_lists_of_ids(plan_for, value, expected):
    plan = plan_for(config=privileged(f"NVIDIA_VISIBLE_DEVICES={value}"))
    assert minors(plan) == expected and len(plan.gpus) == len(expected)


@pytest.mark.parametrize(
    "value", ["", "void", "VOID", "0,void", "/var/run/nvidia-container-devices"]
)
def test_values_that_are_no_request(plan_for, value):
    assert not plan_for(
        config=privileged(f"NVIDIA_VISIBLE_DEVICES={value}", "CUDA_VERSION=9.0")
    ).nodes


def test_a_void_marker_outranks_env(plan_for):
    assert not plan_for(config=privileged("NVIDIA_VISIBLE_DEVICES=all", markers=["void"])).nodes


@pytest.mark.parametrize(
    "name", ["4", "-1", "GPU-12345678", "18:00.0", "\u0663", "9" * 5000, "cdi/x.com/y/0"]
)
def test_an_unknown_id_is_refused_with_the_valid_ones(plan_for, name):
    with pytest.raises(Refusal, match=f"unknown GPU.*valid ids: 0, {sim.uuid(0)}") as caught:
        plan_for(name)
    assert len(str(caught.value)) < 600


def test_an_ambiguous_id_is_refused(plan_for, paper):
    file = paper.path(INFORMATION.format(sim.address(1)))
    file.write_text(file.read_text().replace(sim.uuid(1), sim.uuid(0)))
    with pytest.raises(Refusal, match="several GPUs answer"):
        plan_for(sim.uuid(0))


def test_too_many_ids_are_refused(plan_for):
    with pytest.raises(Refusal, match="at most 4096"):
        plan_for(*["0"] * 4097)


@pytest.mark.parametrize(
    ("change", "granted"),
    [
        ({"source": "/var/lib/kubelet/pods/x/volumes/empty-dir/null"}, False),
        ({"source": "dev/null"}, False),
        ({"destination": "/var/run/nvidia-container-devices0"}, False),
        ({"destination": "/var/run/nvidia-container-devices"}, False),
        ({"destination": "/var/run/nvidia-container-devices/../0"}, False),
        ({"destination": "//var/run//nvidia-container-devices/./0/", "source": "/dev//null"}, True),
    ],
)
def test_a_marker_is_dev_null_below_the_folder(plan_for, change, granted):
    config = containers.config([], [], [])
    config["mounts"].append(marker("0") | change)
    assert minors(plan_for(config=config)) == [2] * granted


@pytest.mark.parametrize(
    ("rules", "granted"),
    [
        ([{"allow": True, "type": "c", "major": 195, "minor": 3, "access": "rw"}], True),
        ([{"allow": True, "type": "c", "major": 195, "access": "rwm"}], True),
        ([{"allow": True, "type": "c", "major": 195, "minor": 3, "access": "r"}], False),
        ([{"allow": True, "type": "b", "major": 195, "minor": 3, "access": "rw"}], False),
        ([{"allow": True, "type": "c", "major": 195, "access": "rw"}, {"allow": False}], False),
        ([], False),
    ],
)
def test_an_engine_node_counts_only_with_a_read_write_rule(plan_for, rules, granted):
    config = containers.config([], ["NVIDIA_VISIBLE_DEVICES=all"], [])
    config["linux"]["devices"] = [{"path": "/dev/anything", "type": "c", "major": 195, "minor": 3}]
    config["linux"]["resources"]["devices"] += rules
    assert minors(plan_for(config=config)) == [3] * granted


@pytest.mark.parametrize(
    ("trust", "traits", "granted"),
    [
        ("privileged", "admin open", True),
        ("privileged", "admin", False),
        ("privileged", "open", False),
        ("privileged", "admin open userns", False),
        ("sys-admin", "admin", True),
        ("sys-admin", "admin userns", False),
        ("sys-admin", "", False),
        ("always", "", True),
    ],
)
def test_whose_env_is_trusted(plan_for, paper, trust, traits, granted):
    paper.write("/etc/gpuhook/config.toml", f'trust_env = "{trust}"')
    config = privileged("NVIDIA_VISIBLE_DEVICES=0")
    if "admin" not in traits:
        config["process"]["capabilities"] = {"effective": ["CAP_SYS_ADMIN"]}
    if "open" not in traits:
        config["linux"]["resources"]["devices"].append({"allow": False, "type": "c", "major": 195})
    if "userns" in traits:
        config["linux"]["namespaces"].append({"type": "user"})
    assert minors(plan_for(config=config)) == [2] * granted


def test_a_legacy_image_asks_for_everything_but_imex(plan_for):
    plan = plan_for(config=privileged("CUDA_VERSION=8.0.61"))
    assert minors(plan) == [0, 1, 2, 3]
    assert "lib/libGLX_nvidia.so.0" in plan.driver.links
    assert not any("imex" in path for path in plan.nodes)
    assert not plan_for(env=["CUDA_VERSION=8.0.61"]).nodes


def test_an_excluded_gpu_has_no_index(plan_for, paper):
    file = paper.path(INFORMATION.format(sim.address(0)))
    file.write_text(file.read_text().replace("Excluded:\t No", "Excluded:\t Yes"))
    assert minors(plan_for("0")) == [3]


def test_a_folder_with_an_odd_name_shifts_no_index(plan_for, paper):
    gpus = paper.path("/proc/driver/nvidia/gpus")
    (gpus / "0000:00:00.0.tmp").mkdir()
    (gpus / sim.address(1)).rename(gpus / "odd")
    assert [minors(plan_for(index)) for index in "0123"] == [[2], [3], [0], [1]]
    (gpus / "odd/information").write_text("Device Minor: 3")  # now its place is unknown
    with pytest.raises(Refusal, match="unknown GPU '2'"):
        plan_for("2")
    assert minors(plan_for(sim.uuid(2))) == [0]


def test_one_faulty_gpu_blocks_only_requests_for_it(plan_for, paper):
    paper.write(INFORMATION.format(sim.address(1)), "")
    assert minors(plan_for("2")) == minors(plan_for(sim.uuid(2))) == [0]
    assert minors(plan_for("all")) == [0, 1, 2]
    with pytest.raises(Refusal, match="nothing usable for GPU 1"):
        plan_for("1")


def test_the_open_module_and_leading_zeros(plan_for, paper):
    line = (
        "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.82.07  Release Build  (a@b.c)"
    )
    paper.write("/proc/driver/nvidia/version", line + "\nGCC version: gcc 12.2.0\n")
    paper.install_driver(version="580.82.07")
    assert plan_for("0").driver.links["lib/libcuda.so.1"] == "libcuda.so.580.82.07"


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
    elif not root:
        paper.write("/etc/gpuhook/config.toml", f'library_dirs = ["{libraries}"]')
    paper.write(f"{root}{programs}/nvidia-smi", "")
    paper.write(
        f"{root}{data}/glvnd/egl_vendor.d/10_nvidia.json", '{"ICD": {"library_path": "/x/y"}}'
    )
    paper.write(f"{root}{firmware}/nvidia/{sim.VERSION}/gsp_tu10x.bin", "")
    plan = plan_for("0")
    wanted = {"bin/nvidia-smi", f"firmware/{sim.VERSION}/gsp_tu10x.bin", "lib/libnvcuvid.so.1"}
    assert wanted <= plan.exports.keys()
    assert '"y"' in plan.defaults["/usr/share/glvnd/egl_vendor.d/10_nvidia.json"]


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
    assert "libGLX_nvidia.so.0 needs libnvidia-gone.so.1, which the host lacks" in plan.notes
    assert "libX11.so.6" in plan.image_needs


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="only x86 has 32-bit libraries")
def test_32_bit_libraries_come_only_with_compat32(plan_for, paper):
    twin = shared_object("libcuda.so.1", machine=I386)
    paper.write(f"{DRIVER}/usr/lib/libcuda.so.{sim.VERSION}", twin)
    assert "lib32/libcuda.so.1" not in plan_for("0").libraries
    plan = plan_for("0", env=["NVIDIA_DRIVER_CAPABILITIES=compute,compat32"])
    assert (plan.libraries["lib32/libcuda.so.1"], plan.libraries["lib/libcuda.so.1"]) == (3, 0x303)


@pytest.mark.parametrize(
    ("value", "further"),
    [
        ("", "nvidia-uvm nvidia-uvm-tools"),
        ("utility", ""),
        ("none", ""),
        ("Video", "nvidia-uvm nvidia-uvm-tools"),
        ("graphics ngx", "dri/card1 dri/renderD128"),
        ("display", "dri/card1 dri/renderD128 nvidia-modeset"),
        ("ALL", "nvidia-uvm nvidia-uvm-tools dri/card1 dri/renderD128 nvidia-modeset"),
    ],
)
def test_capabilities_decide_the_further_nodes_and_no_library(plan_for, value, further):
    plan = plan_for("0", env=[f"NVIDIA_DRIVER_CAPABILITIES={value}"])
    assert {path[5:] for path in plan.nodes} == {"nvidia2", "nvidiactl", *further.split()}
    assert {f"lib/{stem}.so.{sim.VERSION}" for stem in sim.LIBRARIES} <= plan.libraries.keys()


@pytest.mark.parametrize(
    ("allowed", "present", "absent"),
    [
        ("utility", "libnvidia-ml.so.1", "libcuda.so.1"),
        ("video", "libnvcuvid.so.1 libcuda.so.1", "libnvidia-ml.so.1 libEGL_nvidia.so.0"),
        ("display", "libGLX_indirect.so.0 libEGL_nvidia.so.0", "libcuda.so.1"),
        ("ngx", "libnvidia-ngx.so.1", "libcuda.so.1"),
    ],
)
def test_the_administrator_decides_the_libraries(plan_for, paper, allowed, present, absent):
    paper.write("/etc/gpuhook/config.toml", f'capabilities = ["{allowed}"]')
    plan = plan_for("0")
    brought = {path.removeprefix("lib/") for path in plan.libraries}
    assert set(present.split()) <= brought and not brought & set(absent.split())
    assert any("vulkan" in place for place in plan.defaults) == (allowed == "display")


def test_unknown_and_disallowed_capabilities_are_refused(plan_for, paper):
    paper.write("/etc/gpuhook/config.toml", 'capabilities = ["compute", "utility"]')
    for value, fault in (("compote", "is unknown"), ("video", "is not allowed")):
        with pytest.raises(Refusal, match=f"{fault}.*compute, utility"):
            plan_for("0", env=[f"NVIDIA_DRIVER_CAPABILITIES={value}"])


def test_features_are_skipped_with_a_reason(plan_for, paper):
    env = ["NVIDIA_GDRCOPY=enabled"]
    assert "needs a granted GPU" in plan_for("none", env=env).notes[0]
    del paper.majors["gdrdrv"]
    paper.publish_majors()
    plan = plan_for("0", env=env)
    assert "/dev/gdrdrv" not in plan.nodes and "gdrdrv is not loaded" in plan.notes[0]


@pytest.mark.parametrize(
    ("release", "ok"),
    [("5.14.0-427.el9", True), ("6.1", True), ("5.4.0-1", False), ("4.18.0", False)],
)
def test_kernels_from_5_14_on(release, ok, monkeypatch):
    system = os.uname_result(("Linux", "", release, "", "aarch64"))
    monkeypatch.setattr(start.posix, "uname", lambda: system)
    if ok:
        assert start.check_kernel() is None
    else:
        with pytest.raises(Refusal, match=r"too old.*5\.14"):
            start.check_kernel()

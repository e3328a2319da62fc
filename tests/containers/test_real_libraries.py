"""NVIDIA's own libraries, as Debian and conda-forge ship them, in a Debian image."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.container import apply_cdi, volume
from support.hosts import DRIVER, Nvml
from support.images import put
from support.programs import BIN, gpuhook, notes, run
from support.real_files import need

from gpuhook import sim
from gpuhook.base.linux.mounts import mounted
from gpuhook.host.settings.keys import CAPABILITIES
from gpuhook.sim.library import shared_object

LIB = "/usr/lib/x86_64-linux-gnu"
COMPAT = "/usr/local/cuda/compat"
BRANCHES = {470: "debian-12", 535: "debian-12", 550: "debian-13"}
MIG = "MIG-00000000-0000-0000-0000-000000000001"
DRM = [("card", 1), ("card", 2), ("renderD", 128), ("renderD", 129)]
CUDA = {470: 11040, 535: 12020, 550: 12040, 575: 12090, 590: 13010, 595: 13020}


@pytest.fixture
def install(host):
    """Puts a real driver in the simulated one's place, and returns its version."""
    with ExitStack() as stack:

        def install(branch):
            stack.close()
            root = need(BRANCHES[branch])
            for name in ("upper", "work"):
                shutil.rmtree(host.path(name), ignore_errors=True)
                host.path(name).mkdir()
            layers = f"lowerdir={root},upperdir={host.path('upper')},workdir={host.path('work')}"
            stack.enter_context(mounted("overlay", DRIVER, "overlay", layers))
            (library,) = root.glob(f"{LIB[1:]}/nvidia/*/libcuda.so.{branch}.*")
            host.load_driver(version := library.name.removeprefix("libcuda.so."))
            return version

        yield install


@pytest.fixture
def debian(make, image):
    def debian(*markers, env=()):
        container = make(*markers, env=env, image=need("image"))
        shutil.copy(image / "usr/bin/probe", container.rootfs / "usr/bin")
        (container.rootfs / "probe").mkdir()
        return container.with_capabilities("CHOWN", "DAC_OVERRIDE", "FOWNER")

    return debian


def with_compat(container, branch):
    folder = container.rootfs / "usr/local/cuda-x/compat"
    shutil.copytree(need(f"compat-{branch}") / "cuda-compat", folder, symlinks=True)
    (container.rootfs / "usr/local/cuda").symlink_to("/usr/local/cuda-x")
    return container


def cuda(container, *names, env=""):
    """What each name's cuDriverGetVersion says, then how many libcudas the process has mapped."""
    return [int(word) for word in container.sh(f"{env} probe cuda {' '.join(names)}").split()]


@pytest.mark.parametrize("branch", BRANCHES)
def test_the_loaded_modules_libraries_and_programs_arrive(install, debian, branch):
    version = install(branch)
    container = debian("0").start()
    names = ["libcuda.so.1", "libcuda.so", f"libcuda.so.{version}"]
    assert cuda(container, *names, *(f"{LIB}/{name}" for name in names)) == [CUDA[branch]] * 6 + [1]
    assert container.sh(f"grep -c {version} /usr/bin/nvidia-smi") != "0"
    assert "NVIDIA System Management Interface" in container.sh("/usr/bin/nvidia-smi --help")
    # Debian's 535 lies beside it, and is the chosen alternative.
    assert ("current" in container.sh("cat /proc/self/mountinfo")) == (branch != 470)
    assert container.dlopen("libnvcuvid.so.1") != "missing"


def test_every_way_of_finding_the_driver(install, debian):
    version = install(550)
    container = debian("0", env=["NVIDIA_DRIVER_CAPABILITIES=compute,utility"]).start()
    container.sh("echo 'int cuInit(int); int main(void) { return !cuInit(0); }' >/tmp/a.c")
    for flags in ("-l:libcuda.so.1", "-lcuda -lnvidia-ml -lnvidia-encode -lnvcuvid"):
        container.sh(f"gcc -o /tmp/a /tmp/a.c {flags} && /tmp/a")
    container.sh("/lib64/ld-linux-x86-64.so.2 --inhibit-cache /tmp/a")
    for _ in range(2):
        for name in ("libnvidia-encode.so.1", f"libnvidia-ml.so.{version}", "libGLX_nvidia.so.0"):
            assert container.dlopen(name) != "missing"
        assert container.sh("ldconfig") == ""
    manifest = "__EGL_VENDOR_LIBRARY_FILENAMES=/usr/share/glvnd/egl_vendor.d/10_nvidia.json"
    for env, call, library in (
        (manifest, "libEGL.so.1 eglGetDisplay", "libEGL_nvidia"),
        ("", "libvulkan.so.1 vkEnumerateInstanceExtensionProperties", "libGLX_nvidia"),
        ("", "libOpenCL.so.1 clGetPlatformIDs", "libnvidia-opencl"),
    ):
        trace = container.sh(f"{env} LD_DEBUG=libs probe call {call}", check=False)
        assert f"calling init: /usr/lib/gpuhook/lib/{library}" in trace
    assert container.sh("find /etc /usr/share -name 'nvidia_icd*' | wc -l") == "1"
    for path in (
        "vdpau/libvdpau_nvidia.so.1",
        "gbm/nvidia-drm_gbm.so",
        "nvidia/current/libcuda.so",
    ):
        assert container.exists(f"{LIB}/{path}")
    assert container.exists(f"/lib/firmware/nvidia/{version}/gsp_ga10x.bin")
    assert container.exists("/usr/share/nvidia/nvoptix.bin") and notes() == ""


def test_a_command_that_names_nvidia_smi_by_its_path(install, debian):
    install(535)
    container = debian("0").write_config()
    container.config["process"]["args"] = ["/usr/bin/nvidia-smi", "--help"]
    output = container.write_config().call("run", "--bundle", container.bundle, container.id).stdout
    assert "NVIDIA System Management Interface" in output


@pytest.mark.parametrize(
    ("branch", "compat", "wins"),
    [(550, 595, False), (535, 595, True), (550, 590, True), (550, 575, True), (470, 575, False)],
)
def test_a_compat_build_wins_only_on_the_branches_that_it_lists(
    install, debian, branch, compat, wins
):
    version = install(branch)
    container = with_compat(debian("0"), compat).start()
    names = ["libcuda.so", "libcuda.so.1", f"{LIB}/libcuda.so.1", f"libcuda.so.{version}"]
    for _ in range(2):
        found = cuda(container, *names, env="LD_LIBRARY_PATH=/usr/local/lib")
        assert found == [CUDA[compat if wins else branch]] * 4 + [1]
        assert container.sh("ldconfig") == ""
    assert ("does not support driver branch" in notes()) != wins


def test_compats_companions_load_by_full_name_and_go_when_it_loses(install, debian, host):
    install(535)
    container = with_compat(debian("0"), 595)
    name = "libnvidia-gpucomp.so.595.45.04"  # NVIDIA's package has it; conda-forge's does not
    put(container.rootfs, f"/usr/local/cuda-x/compat/{name}", shared_object(name))
    assert container.start().dlopen(name) != "missing"
    assert "595" in container.sh(f"readlink -f {LIB}/libnvidia-ptxjitcompiler.so.1")
    container.sh("ldconfig")
    host.write("/etc/gpuhook/config.toml", 'cuda_compat = "never"')
    container.restart("0")
    assert cuda(container, "libcuda.so.1", f"{LIB}/libcuda.so") == [CUDA[535]] * 2 + [1]
    assert "595" not in container.sh(f"ldconfig -p; ls {LIB}; readlink -f {LIB}/libnv*")


def test_packages_install_at_and_beside_our_places(install, debian):
    install(550)
    container = debian("0").start()
    container.sh("dpkg -i /debs/firmware-misc-nonfree_*")
    container.sh("dpkg --force-depends --unpack /debs/nvidia-egl-*; dpkg -x /debs/libcuda1_* /")
    container.sh("dpkg --force-depends -i /debs/nvidia-opencl-common_*; ldconfig")
    container.restart("0")
    assert cuda(container, "libcuda.so.1", f"{LIB}/libcuda.so.1") == [CUDA[550]] * 2 + [1]
    assert container.restart().sh("dpkg --verify firmware-misc-nonfree nvidia-opencl-common") == ""
    assert cuda(container, f"{LIB}/nvidia/current/libcuda.so.1") == [CUDA[535], 1]


def test_a_restart_on_another_driver_keeps_nothing_of_the_first(install, debian):
    first = install(550)
    container = debian("0").start()
    container.sh("ldconfig")
    install(535)
    container.restart("1")
    assert cuda(container, "libcuda.so.1", f"{LIB}/libcuda.so") == [CUDA[535]] * 2 + [1]
    assert first not in container.sh("ldconfig -p; find /usr /etc -xdev -type l")
    manifest = Path(DRIVER, "usr/share/vulkan/icd.d/nvidia_icd.json").read_text()
    assert json.loads(container.sh("cat /etc/vulkan/icd.d/*")) == json.loads(manifest)


def test_a_libcuda_mounted_by_hand_gets_the_rest_of_the_driver(install, debian):
    version = install(550)
    mount = volume(
        f"{DRIVER}{LIB}/nvidia/current/libcuda.so.{version}", f"{LIB}/libcuda.so.1", "ro"
    )
    container = debian("0").with_mount(mount).start()
    for name in ("libnvcuvid.so.1", "libnvidia-ptxjitcompiler.so.1"):
        assert container.dlopen(name) != "missing"
    names = ("libcuda.so", "libcuda.so.1", f"{LIB}/libcuda.so.1")
    assert cuda(container, *names) == [CUDA[550]] * 3 + [1]
    mount["source"] = str((need("compat-575") / "cuda-compat/libcuda.so.1").resolve())
    assert cuda(container.restart("0"), *names) == [CUDA[575]] * 3 + [1]


@pytest.mark.parametrize("branch", [470, 550])
def test_libcuda_tells_the_cuda_version_with_no_gpu(install, debian, branch):
    install(branch)
    found = f"has cuda {CUDA[branch] // 1000}.{CUDA[branch] % 1000 // 10},"
    assert found in debian("0", env=["NVIDIA_REQUIRE_CUDA=cuda>=12.6"]).refusal()


def test_verify_loads_the_real_libraries_in_its_own_root(install, runtime):
    install(550)
    output = gpuhook("verify").stdout
    assert "nvmlInit_v2 returns" in output and "cuInit returns" in output and "0 failed" in output


@pytest.fixture
def toolkits_spec(install, host):
    """Its mock NVML reports a version, and the files are those of the real driver of that one."""
    if not os.environ.get("GPUHOOK_PEER"):
        pytest.skip("GPUHOOK_PEER names no ready-built NVIDIA toolkit")
    peer = Path(os.environ["GPUHOOK_PEER"])
    version = install(550)
    real = Path(f"{DRIVER}{LIB}/nvidia/current/libnvidia-ml.so.{version}")
    for name, minor in {"nvidiactl": 255, **{f"nvidia{n}": n for n in range(8)}}.items():
        run("mknod", f"{DRIVER}/dev/{name}", "c", 195, minor)
    uvm = host.majors["nvidia-uvm"]
    for name, pair in {"uvm": (uvm, 0), "uvm-tools": (uvm, 1), "modeset": (195, 254)}.items():
        run("mknod", f"{DRIVER}/dev/nvidia-{name}", "c", *pair)
    with mounted(peer / real.name, real):
        generate = ["cdi", "generate", "--format=json", f"--driver-root={DRIVER}"]
        generate.append(f"--nvidia-cdi-hook-path={peer}/nvidia-cdi-hook")
        return json.loads(run(peer / "nvidia-ctk", *generate).stdout)


@pytest.mark.parametrize("compat", [None, 575, 595])
def test_the_toolkits_spec_gives_the_same_container_through_our_hook(toolkits_spec, debian, compat):
    def seen(hook):
        container = debian().with_simulated_procfs()
        del container.config["hooks"]["createRuntime"]
        apply_cdi(container.config, toolkits_spec, "0")
        for entry in container.config["hooks"]["createContainer"]:
            entry["path"] = hook or entry["path"]
        (with_compat(container, compat) if compat else container).start()
        cache = container.sh("ldconfig -p | grep ' => '").replace("=> /lib/", "=> /usr/lib/")
        cache = cache.replace("/cuda-x/", "/cuda/")
        # Of two entries with one name, the loader takes the first.
        entries = dict(line.strip().split(" => ") for line in reversed(cache.splitlines()))
        files = container.sh(r"find /usr /etc /dev -printf '%p %y %l\n' | grep -v /ld.so.conf.d/")
        profile = container.sh("cat /etc/nvidia/*.d/10-container.conf | tr -d ' \\n'")
        params = container.sh("cat /proc/driver/nvidia/params")
        ours = ("/dev/.gpuhook", "/etc/.ld.so.cache.own", "/etc/ld.so.cache")  # kept, and covered
        files = {line for line in files.splitlines() if not line.startswith(ours)}
        return entries, files, profile, params, cuda(container, "libcuda.so.1")

    for ours, theirs in zip(seen(str(BIN / "gpuhook-cdi-hook")), seen(None), strict=True):
        assert ours == theirs


def test_each_path_of_the_toolkits_spec_works_here(toolkits_spec, debian):
    edits = toolkits_spec["containerEdits"]
    sources = {mount["containerPath"]: mount["hostPath"] for mount in edits["mounts"]}
    words = [word for hook in edits["hooks"] for word in hook["args"]]
    links = [word.partition("::")[2] for word in words if "::" in word]
    assert len(sources) > 30 and len(links) > 20
    container = debian("0").start()
    assert [path for path in (*sources, *links) if not container.exists(path)] == []
    for path, source in sources.items():
        if not path.endswith(".json"):
            digest = subprocess.check_output(["md5sum", source], text=True).split()[0]
            assert container.sh(f"md5sum {path}").split()[0] == digest


@pytest.fixture
def toolkits_runtime(toolkits_spec, monkeypatch, host, nvml_library):
    """In its default mode. Both ask our stand-in for NVML, since the mock has no MIG devices."""
    peer = Path(os.environ["GPUHOOK_PEER"])
    (real,) = Path(f"{DRIVER}{LIB}/nvidia/current").glob("libnvidia-ml.so.*.*")
    shutil.copy(nvml_library, real)
    nvml = Nvml(host, nvml_library, "/unused", real.name.partition(".so.")[2])
    nvml.add_mig(1, 0, gi=5, uuid=MIG)
    caps = [sim.cap_minor(3, 5), sim.cap_minor(3, 5, 0)]
    nodes = {f"nvidia-caps/nvidia-cap{n}": (host.majors["nvidia-caps"], n) for n in caps}
    nodes |= {f"dri/{kind}{n}": (226, n) for kind, n in DRM}
    for name, pair in nodes.items():
        Path(DRIVER, "dev", name).parent.mkdir(exist_ok=True)
        run("mknod", f"{DRIVER}/dev/{name}", "c", *pair)
    Path(DRIVER, "dev/dri/by-path").mkdir()
    for index, (name, number) in enumerate(DRM):
        link = f"pci-{sim.address(index % 2)}-{name.removesuffix('D')}"
        Path(DRIVER, "dev/dri/by-path", link).symlink_to(f"../{name}{number}")
    text = f'nvidia-container-cli.root = "{DRIVER}"\nnvidia-ctk.path = "{peer}/nvidia-cdi-hook"\n'
    text += 'nvidia-container-runtime.runtimes = ["runc"]\n'
    monkeypatch.setenv("NVIDIA_CTK_CONFIG_FILE_PATH", str(put(Path("/run"), "peer.toml", text)))
    return [peer / "nvidia-container-runtime"]


@pytest.mark.parametrize("layout", [f"{LIB}/nvidia/current", LIB, "/usr/lib64"])
def test_what_the_toolkits_runtime_gives_works_here(toolkits_runtime, make, layout):
    """Debian's files, also where Ubuntu and RHEL keep theirs."""

    def seen(gpu, capability, *markers, **how):
        env = [f"NVIDIA_VISIBLE_DEVICES={gpu}", f"NVIDIA_DRIVER_CAPABILITIES={capability}"]
        container = make(*markers, env=env, image=need("image"), **how).with_simulated_procfs()
        paths = container.start().sh("find /usr /etc /dev -xtype f -o -xtype c").split()
        names = container.sh("ldconfig -p | grep ' => ' | cut -d' ' -f1").split()
        return {name for name in (*paths, *names) if "-nvcr-" not in name}

    if not layout.endswith("/current"):
        xorg = f".{LIB}/nvidia/xorg" if layout == LIB else ".$0/xorg/modules/drivers"
        script = f"""cp -a --remove-destination .{LIB}/nvidia/current/lib* .$0/
            mkdir -p {xorg}; cd usr/lib/nvidia/current; mv nvidia_drv.so libglxs* "$OLDPWD"/{xorg}
            cd - ; rm -r .{LIB}/nvidia/current; echo $0 >>etc/ld.so.conf; ldconfig -r ."""
        run("sh", "-ec", script, layout, cwd=DRIVER)
    cases = [("0", capability) for capability in (*CAPABILITIES, "all")]
    for gpu, capability in (*cases, (MIG, "compute"), (MIG, "graphics")):
        theirs = seen(gpu, capability, stage=None, runtime=toolkits_runtime)
        assert len(theirs) > 1000 and ("/dev/nvidia2" if gpu == "0" else "/dev/nvidia3") in theirs
        displays = {p for p in theirs if p.startswith(("/dev/dri/", "/dev/nvidia-modeset"))}
        shows = capability in ("graphics", "display", "all")
        assert len(displays) >= 3 or gpu != "0"
        assert theirs - seen(gpu, capability, gpu) == (set() if shows else displays)


def test_games_and_xorg_find_their_parts(install, debian):
    version = install(550)
    container = debian("0", env=["NVIDIA_DRIVER_CAPABILITIES=all"]).start()
    beside = container.sh(f"dirname $(readlink -f {LIB}/libGLX_nvidia.so.0)")
    modules = container.sh("grep -ho '/usr/lib/gpuhook[a-z/]*' /etc/X11/xorg.conf.d/*")
    for path in (
        f"{beside}/nvidia/wine/nvngx.dll",
        f"{LIB}/nvidia/wine/_nvngx.dll",
        f"/usr/share/nvidia/nvidia-application-profiles-{version}-rc",
        f"{modules}/nvidia_drv.so",
        f"{modules}/libglxserver_nvidia.so",
        "/usr/bin/nvidia-xconfig",
    ):
        assert container.exists(path), path
    elf_class = "od -An -j4 -N1 -tu1 {}/gbm/nvidia-drm_gbm.so"
    assert [container.sh(elf_class.format(f)) for f in ("/usr/lib/i386-linux-gnu", LIB)] == [
        "1",
        "2",
    ]

"""Hosts that were set up for NVIDIA's toolkit, moved over as docs/migration.md says."""

import json
import os
import tomllib
from functools import partial
from pathlib import Path

import pytest
from support import control_plane, cri
from support.container import apply_cdi, open_minors
from support.cri import CRI_3, TOP, V3
from support.images import put
from support.programs import BIN, PROJECT, gpuhook, run

from gpuhook import sim
from gpuhook.base.linux.mounts import mounted
from gpuhook.setup import links

ROOT = Path("/")
NAMES = {
    "nvidia-container-runtime": "gpuhook-runc",
    "nvidia-container-runtime-hook": "gpuhook-hook",
    "nvidia-cdi-hook": "gpuhook-cdi-hook",
    "nvidia-ctk": "gpuhook-cdi-hook",
}
FOLDER = Path("/usr/local/sbin")
DAEMON = "/etc/docker/daemon.json"
THEIRS = {"runtimes": {"nvidia": {"path": "nvidia-container-runtime", "args": []}}}
RUNTIME = f"""[{V3}.containerd.runtimes.%s]
runtime_type = "io.containerd.runc.v2"
options.BinaryName = "%s"
"""
pytestmark = pytest.mark.parametrize("runtime", ["runc"], indirect=True)


@pytest.fixture
def toolkit(engine_files, runtime):
    """Its programs, as far as an engine can tell: this one gives no GPU."""
    for name in NAMES:
        put(
            FOLDER, name, '#!/bin/sh\nexec runc "$@"' if name.endswith("runtime") else "#!/bin/sh"
        ).chmod(0o755)


def install_names():
    for name, program in NAMES.items():
        (FOLDER / name).unlink(missing_ok=True)
        (FOLDER / name).symlink_to(BIN / program)


def single_tenant():
    put(ROOT, "/etc/gpuhook/conf.d/50.toml", (PROJECT / "config/single-tenant.toml").read_text())


def gets(docker, *options):
    return open_minors(
        docker("run", "--rm", "--network=none", *options, cri.IMAGE, *cri.PROBE).stdout
    )


@pytest.fixture
def dockerd(toolkit, newer, archive):
    return partial(cri.dockerd, newer, archive)


def test_docker_step_by_step(dockerd):
    put(ROOT, DAEMON, json.dumps(THEIRS))
    as_ecs_does = ["--runtime=nvidia", f"--env=NVIDIA_VISIBLE_DEVICES={sim.uuid(1)}"]
    with dockerd() as docker:
        docker("run", "--detach", "--network=none", "--name=old", *as_ecs_does, cri.IMAGE)
        single_tenant()
        install_names()
        assert open_minors(docker("exec", "old", *cri.PROBE).stdout) == []
        assert gets(docker, *as_ecs_does) == [3] and gets(docker) == []
        said = gpuhook("setup", "docker", "--keep-default").stdout
        assert "Taking over the runtime nvidia" in said
        docker("stop", "--time=0", "old")
    with dockerd() as docker:
        docker("start", "old")
        assert open_minors(docker("exec", "old", *cri.PROBE).stdout) == [3]
        assert gets(docker) == [] and gpuhook("doctor", check=False).returncode == 0
    gpuhook("setup", "docker", "--undo")
    assert json.loads(Path(DAEMON).read_text()) == THEIRS


def test_the_toolkits_names_keep_our_policy(dockerd):
    install_names()
    gpuhook("setup", "docker", "--nvidia-runtime")
    with dockerd() as docker:
        assert gets(docker, "--runtime=nvidia") == [] and gets(docker, "--gpus=1") == [2]
        assert gets(docker, "--runtime=nvidia", f"--volume=/dev/null:{cri.MARKERS}/1") == [3]


@pytest.fixture(scope="session")
def compose():
    return control_plane.programs("compose", "docker-compose") / "docker-compose"


def test_compose(compose, dockerd):
    def reserving(**wish):
        device = {"driver": "nvidia", "capabilities": ["gpu"]} | wish
        return {"deploy": {"resources": {"reservations": {"devices": [device]}}}}

    cases = [
        (reserving(count=1), [2]),
        (reserving(count="all"), [0, 1, 2, 3]),
        (reserving(), [0, 1, 2, 3]),
        (reserving(device_ids=["1", "3"], capabilities=["gpu", "utility"]), [1, 3]),
        ({"gpus": "all"}, [0, 1, 2, 3]),
        ({"runtime": "nvidia", "environment": {"NVIDIA_VISIBLE_DEVICES": "2"}}, []),
        ({}, []),
    ]
    install_names()
    gpuhook("setup", "docker", "--keep-default")
    with dockerd():
        for wish, minors in cases:
            service = {"image": cri.IMAGE, "network_mode": "none", "command": cri.PROBE} | wish
            file = put(ROOT, "/run/app/compose.yaml", json.dumps({"services": {"app": service}}))
            command = [compose, "-f", file, "run", "--rm", "-T", "app"]
            assert open_minors(run(*command, env={"DOCKER_CONFIG": "/run/cli"}).stdout) == minors


def test_containerd_step_by_step(toolkit, newer, archive):
    main = f'version = 3\n{TOP}imports = ["/etc/containerd/conf.d/*.toml"]\n{CRI_3}'
    put(ROOT, "/etc/containerd/config.toml", main + RUNTIME % ("runc", "runc"))
    theirs = f'version = 3\n[{V3}.containerd]\ndefault_runtime_name = "nvidia"\n'
    theirs += "".join(
        RUNTIME % (n, FOLDER / "nvidia-container-runtime") for n in ("nvidia", "nvidia-cdi")
    )
    drop_in = put(ROOT, "/etc/containerd/conf.d/99-nvidia.toml", theirs)

    def each_runtime_serves():
        with cri.containerd(newer / "bin", archive) as engine:
            for handler in ("", "nvidia", "nvidia-cdi"):
                assert engine.minors(engine.start("1", pod=engine.pod(handler=handler))) == [3]
                assert engine.minors(engine.start(pod=engine.pod(handler=handler))) == []
            assert gpuhook("doctor", check=False).returncode == 0

    assert gpuhook("setup", "containerd").stdout.count("Taking over") == 2
    each_runtime_serves()
    for path in (drop_in, *(FOLDER / name for name in NAMES)):
        path.unlink()
    each_runtime_serves()
    assert "nothing to change" in gpuhook("setup", "containerd").stdout


@pytest.mark.parametrize("options", [["--nvidia-runtime"], ["--keep-default", "--via=shim"]])
def test_containerd_gets_a_new_runtime(containerd, options):
    gpuhook("setup", "containerd", *options)
    with containerd() as engine:
        assert engine.minors(engine.start("1", pod=engine.pod(handler="nvidia"))) == [3]
        assert engine.minors(engine.start("1")) == [3] * ("--keep-default" not in options)


@pytest.mark.parametrize("is_there", [False, True])
def test_podman_gets_the_runtime(toolkit, is_there):
    if is_there:
        theirs = f'[engine.runtimes]\nnvidia = ["{FOLDER}/nvidia-container-runtime"]'
        put(ROOT, "/etc/containers/containers.conf", theirs)
    said = gpuhook("setup", "podman", *["--nvidia-runtime"] * (not is_there)).stdout
    assert ("Taking over" in said) == is_there
    podman = ["podman", "--root=/run/p", "--storage-driver=vfs", "--runtime=nvidia"]
    assert "gpuhook-runc" in run(*podman, "info", "--format={{.Host.OCIRuntime.Path}}").stdout
    assert ("runtime nvidia" in gpuhook("setup", "podman", "--undo").stdout) != is_there


def test_crio_keeps_the_rest_of_a_runtimes_table(toolkit):
    table = '[crio.runtime.runtimes.%s]\nruntime_path = "%s"\nmonitor_path = "/my/conmon"\n'
    theirs = table % ("crun", "/usr/bin/crun") + table % (
        "old",
        FOLDER / "nvidia-container-runtime",
    )
    put(ROOT, "/etc/crio/crio.conf.d/10.conf", theirs)
    assert "Taking over the runtime old" in gpuhook("setup", "crio", "--nvidia-runtime").stdout
    ours = tomllib.loads(Path("/etc/crio/crio.conf.d/zz-gpuhook.conf").read_text())
    runtimes = ours["crio"]["runtime"]["runtimes"]
    assert runtimes["nvidia"] == {"runtime_path": "/usr/bin/crun", "monitor_path": "/my/conmon"}
    assert "crun version" in run(runtimes["old"]["runtime_path"], "--version").stdout
    assert "nothing to change" in gpuhook("setup", "crio", "--nvidia-runtime").stdout


def test_nvidia_ctk(toolkit, make):
    install_names()
    ctk = partial(run, FOLDER / "nvidia-ctk", check=False)
    path = put(ROOT, "/etc/cdi/nvidia.yaml", "kind: nvidia.com/gpu")
    assert (
        ctk("cdi", "generate", f"--output={path}", "--mode", "auto", "--driver-root=/").returncode
        == 0
    )
    container = make(stage=None)
    apply_cdi(container.config, json.loads(path.read_text()), "1")
    assert container.start().minors() == [3]
    spec = json.loads(ctk("cdi", "generate", "--vendor=a.b", "--output=", "--device-id=0,2").stdout)
    assert (spec["kind"], [device["name"] for device in spec["devices"]]) == ("a.b/gpu", ["0", "2"])
    for words, advice in {
        "runtime configure --runtime=docker": "gpuhook setup ENGINE --nvidia-runtime",
        "cdi list": "gpuhook list",
        "cdi generate --driver-root=/odd": 'driver_root = "/odd"',
        "cdi generate --mode=gds": "no mode 'gds'",
        "": "gpuhook --help",
    }.items():
        result = ctk(*words.split())
        assert result.returncode == 1 and advice in result.stderr
    assert "gpuhook" in ctk("--version").stdout and not os.path.exists("/run/cdi")


def test_a_runtime_is_known_by_every_program_of_its_name(engine_files, runtime):
    """An engine's PATH may be in another order than ours."""
    put(Path("/usr/local/sbin"), "runc", "#!/bin/sh").chmod(0o755)
    for program, check in {
        "nvidia-container-runtime": links.is_toolkits,
        "amd-container-runtime": links.is_gpu_wrapper,
        "crun": links.is_crun,
    }.items():
        (target := put(Path("/run"), program, "#!/bin/sh")).chmod(0o755)
        with mounted("tmpfs", "/usr/local/bin", "tmpfs"):
            assert not check("runc")
            Path("/usr/local/bin/runc").symlink_to(target)
            assert check("runc")


def test_nvidia_ctk_takes_the_flags_of_the_real_one(host, runtime):
    flags = ["--csv.file=a.csv", "--csv.ignore-pattern", "*", "--csv.compat-container-root=/a"]
    said = gpuhook("ctk", "--", "--config", "/a.toml", "cdi", "generate", *flags).stdout
    assert json.loads(said)["kind"] == "nvidia.com/gpu"


def test_nvidia_ctk_takes_the_variables_of_the_real_one(host, runtime):
    top = "NVIDIA_CTK_CDI_GENERATE"
    env = os.environ | {f"{top}_VENDOR": "a.b", f"{top}_CLASS": "c", f"{top}_DEVICE_IDS": "0,2"}
    spec = json.loads(gpuhook("ctk", "--", "cdi", "generate", env=env).stdout)
    assert (spec["kind"], [device["name"] for device in spec["devices"]]) == ("a.b/c", ["0", "2"])
    env["NVIDIA_CTK_DRIVER_ROOT"] = "/odd"
    assert "/odd" in gpuhook("ctk", "--", "cdi", "generate", env=env, check=False).stderr

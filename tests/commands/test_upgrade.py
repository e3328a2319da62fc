"""What each earlier release wrote keeps working, once today's release is installed in its place."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import real_files
from support.container import revoke
from support.images import put
from support.programs import BIN, PROJECT, run

from gpuhook import __version__, sim

UV = PROJECT / ".tools/bin/uv"
SETTINGS = 'trust_env = "sys-admin"\nshared_devices = ["gds"]\ncuda_compat = "never"\n'
CONTAINERD = """version = 2
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"  # mine
"""
ENGINES = {"/etc/containerd/config.toml": CONTAINERD, "/etc/docker/daemon.json": '{"debug": true}'}


class Installation:
    """By pip, on the distribution's own older Python."""

    def __init__(self, folder, version):
        self.folder = folder
        self.install(real_files.release(version), "/usr/bin/python3")
        assert self("--version").stdout.split()[1] == version

    def install(self, source, python):
        options = [
            "--frozen",
            "--no-default-groups",
            "--no-editable",
            "--reinstall-package=gpuhook",
        ]
        env = os.environ | {"UV_PROJECT_ENVIRONMENT": str(self.folder), "UV_LINK_MODE": "copy"}
        run(UV, "sync", *options, "--python", python, cwd=source, env=env, timeout=600)

    def upgrade(self):
        self.install(PROJECT, os.path.realpath(BIN / "python"))
        assert self("--version").stdout.split()[1] == __version__

    def entry(self):
        return json.loads(self("hook-config").stdout)["hook"]

    def __call__(self, *words, **options):
        return run(self.folder / "bin/gpuhook", *words, **options)


@pytest.fixture(params=real_files.RELEASES)
def installed(request, scratch):
    if not UV.exists():
        pytest.skip("needs scripts/test's tools")
    if run("/usr/bin/python3", "-V").stdout.split()[1][:4] not in ("3.11", "3.12", "3.13"):
        pytest.skip("the earlier releases need /usr/bin/python3 to be 3.11 to 3.13")
    yield Installation(scratch / "installed", request.param)
    shutil.rmtree(scratch / "installed")


def with_hook(container, entry):
    container.config["hooks"] = {"createRuntime": [entry]}
    return container


@pytest.mark.parametrize("runtime", ["runc-v1", "runc-v2"], indirect=True)
def test_settings_and_a_running_container(installed, make, host):
    host.write("/etc/gpuhook/config.toml", SETTINGS)
    host.write("/etc/gpuhook/conf.d/10.toml", 'log_file = "/var/log/other.log"')
    running = with_hook(make("0"), installed.entry()).start()
    settings = json.loads(installed("config", "--json").stdout)

    installed.upgrade()
    with_hook(running, entry := installed.entry())
    now = json.loads(installed("config", "--json").stdout)["settings"]
    assert {key: now[key] for key in settings["settings"]} == settings["settings"]
    (record,) = json.loads(installed("status", "--json").stdout)["containers"]
    assert (record["container"], record["gpus"], record["lost"]) == (running.id, [sim.uuid(0)], [])
    revoke(running)
    assert running.minors() == [] and "Restored" in installed("repair").stdout
    assert running.minors() == [2]
    by_env = make(env=["NVIDIA_VISIBLE_DEVICES=1"]).with_capabilities("SYS_ADMIN")
    assert with_hook(by_env, entry).start().minors() == [3]
    assert by_env.id in Path("/var/log/other.log").read_text()
    # Its files too: the restart finds the links that the old release left in the image.
    assert running.restart("1").minors() == [3] and running.dlopen("libcuda.so.1") != "missing"


def test_engines_that_it_set_up_and_its_undo_records(installed, make, engine_files):
    if not shutil.which("ctr"):
        pytest.skip("containerd is not installed")
    for path, text in ENGINES.items():
        put(Path("/"), path, text)
    engines = ("containerd", "docker", "crio")
    for engine in engines:
        installed("setup", engine)

    installed.upgrade()
    for engine in engines:  # the old entries name the old Python's folder
        installed("setup", engine)
    base = json.loads(Path("/etc/containerd/gpuhook-base-spec.json").read_text())
    hooks_d = json.loads(Path("/etc/containers/oci/hooks.d/nvidia-gpu.json").read_text())
    for entry in (*base["hooks"]["createRuntime"], hooks_d["hook"]):
        assert with_hook(make("1"), entry).start().minors() == [3]
    shim = json.loads(Path("/etc/docker/daemon.json").read_text())["runtimes"]["gpuhook"]["path"]
    assert make("2", stage=None, runtime=[shim]).start().minors() == [0]
    for engine in engines:
        assert "nothing to change" in installed("setup", engine).stdout
        installed("setup", engine, "--undo")
    assert {path: Path(path).read_text() for path in ENGINES} == ENGINES
    left = [p for top in ("containerd", "containers", "crio") for p in Path("/etc", top).rglob("*")]
    assert [str(path) for path in left if path.is_file()] == ["/etc/containerd/config.toml"]


def test_a_hook_entry_outlasts_a_move_to_another_python(make, scratch):
    """The venv's folders are renamed as for 3.16, and the interpreter says that it is that."""
    venv = scratch / "moved"
    run(UV, "venv", "--python", BIN / "python", venv)
    run(UV, "pip", "install", "--python", venv / "bin/python", "--link-mode=copy", PROJECT)
    command = run(venv / "bin/python3.15", venv / "bin/gpuhook", "hook-config")
    entry = json.loads(command.stdout)["hook"]
    (venv / "lib/python3.15").rename(venv / "lib/python3.16")
    (venv / "bin/python3.15").unlink()
    at = entry["args"].index("-c") + 1
    entry["args"][at] = f"import sys;sys.version_info=(3,16,0);{entry['args'][at]}"
    assert with_hook(make("1"), entry).start().minors() == [3]

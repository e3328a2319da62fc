"""What a newcomer meets first: the install, the help and the demo."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.programs import BIN, PROJECT, TESTS, as_nobody, gpuhook, hook_entry, run

from gpuhook import __version__
from gpuhook.apply.cgroup.group import MOUNT as CGROUPS
from gpuhook.cli import COMMANDS


def test_help_version_and_the_shipped_hook_file():
    assert gpuhook("--version").stdout == f"gpuhook {__version__}\n"
    listing = gpuhook("--help").stdout
    assert "Examples" in listing and all(name in listing for name in COMMANDS if name != "retire")
    assert "usage" in run(BIN / "gpuhook-hook", "--help").stdout
    shipped = json.loads((PROJECT / "hooks.d/nvidia-gpu.json").read_text())
    printed = json.loads(gpuhook("hook-config").stdout)
    printed["hook"] |= {
        "path": "/usr/bin/gpuhook-hook",
        "args": ["/usr/bin/gpuhook-hook", "createRuntime"],
    }
    assert shipped == printed and "-IS" in hook_entry()["args"]


def test_colour_is_for_terminals_only():
    def on_a_terminal(**env):
        ours, theirs = os.openpty()
        subprocess.run(
            [BIN / "gpuhook", "inspect", "--simulate", TESTS / "bundles/crio-envvar-one-gpu"],
            stdout=theirs,
            env=env,
            check=True,
        )
        return os.read(ours, 4096)

    assert b"\x1b[" in on_a_terminal() and b"\x1b[" not in on_a_terminal(NO_COLOR="1")


@pytest.mark.parametrize("words", ["report", "repair", "watch", "setup docker"])
def test_commands_say_when_they_need_root(words):
    result = as_nobody(*words.split())
    assert result.returncode == 1 and "only root can" in result.stderr


def test_the_demo_runs_containers_and_leaves_nothing(scratch, tmp_path):
    mounts = Path("/proc/self/mountinfo").read_text()
    lines = gpuhook("demo", env=os.environ | {"TMPDIR": str(tmp_path)}).stdout.splitlines()
    assert [line.split()[-6:] for line in lines[-3:]] == [
        ["denied", "open", "denied", "denied", "denied", "loads"],
        ["denied", "denied", "denied", "denied", "denied", "absent"],
        ["denied", "denied", "open", "open", "open", "loads"],
    ]
    assert not os.listdir(tmp_path) and Path("/proc/self/mountinfo").read_text() == mounts
    assert not list(Path(CGROUPS).rglob("gpuhook-demo-*"))
    assert "/dev/gdrdrv" in as_nobody("demo").stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_outside_the_checkout(scratch, tmp_path, source):
    uv = shutil.which("uv", path=f"{PROJECT}/.tools/bin")
    if not uv or not (PROJECT / ".git").exists():
        pytest.skip("needs scripts/test's tools, and a git checkout")
    package = f"gpuhook @ git+file://{PROJECT}"
    if source == "wheel":
        run(uv, "build", "--wheel", "--out-dir", tmp_path, PROJECT)
        (package,) = tmp_path.glob("*.whl")
    run(uv, "venv", "--python", BIN / "python", tmp_path / "venv")
    run(uv, "pip", "install", "--python", tmp_path / "venv/bin/python", package, cwd=tmp_path)
    assert "loads" in run(tmp_path / "venv/bin/gpuhook", "demo", cwd="/").stdout
    assert run(tmp_path / "venv/bin/gpuhook-runc", "--version").stdout.startswith("runc version")


def test_what_outlives_a_simulated_host_cannot_reach_the_real_one(scratch):
    script = """
from gpuhook.sim import namespace
with namespace.private("gpuhook-test-"):
    for path in ("/dev/nvidia0", "/run/gpuhook", "/var/log/gpuhook.log"):
        open(path, "x").close()
"""
    check = "! ls -d /dev/nvidia0 /run/gpuhook /var/log/gpuhook.log | grep ."
    outer = 'for top in /dev /run /var/log; do mount -t tmpfs tmpfs $top; done; "$@" && '
    run("unshare", "--mount", "sh", "-c", outer + check, "-", sys.executable, "-c", script)

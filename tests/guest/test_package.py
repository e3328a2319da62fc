"""The RPM: what it ships, and that containers start at every moment of its life."""

import json
import os
import subprocess
from pathlib import Path

from support.programs import gpuhook, run, wait_for

HOOKS_FILE = Path("/usr/share/containers/oci/hooks.d/nvidia-gpu.json")


def test_what_it_ships(host):
    assert json.loads(gpuhook("hook-config").stdout) == json.loads(HOOKS_FILE.read_text())
    assert run("rpm", "-q", "--configfiles", "gpuhook").stdout.split() == [
        "/etc/gpuhook/config.toml"
    ]
    listed = run("rpm", "-ql", "gpuhook").stdout
    for part in (
        "man1/gpuhook-cdi-generate.1",
        "man1/gpuhook-runc.1",
        "completions/gpuhook",
        "_gpuhook",
        "gpuhook.fish",
        "pydantic/__pycache__",
    ):
        assert part in listed
    completion = {
        "_GPUHOOK_COMPLETE": "bash_complete",
        "COMP_WORDS": "gpuhook doc",
        "COMP_CWORD": "1",
    }
    assert "doctor" in gpuhook(env=completion).stdout
    run("rpm", "--verify", "--nodeps", "gpuhook")


def test_watch_wakes_for_a_kernel_event(host):
    spec = Path("/run/cdi/gpuhook-nvidia.json")
    gpuhook("cdi", "generate")
    run("systemctl", "start", "gpuhook-watch")
    run(
        "systemd-run",
        "--unit=slow-watch",
        "gpuhook",
        "watch",
        "--interval=3600",
        "--metrics=/run/gpuhook.prom",
    )
    wait_for(Path("/run/gpuhook.prom").exists)
    run("systemctl", "is-active", "gpuhook-watch")
    run("systemctl", "stop", "gpuhook-watch")
    host.add_gpu(12)
    run("modprobe", "dummy")
    wait_for(lambda: "/dev/nvidia12" in spec.read_text())
    run("systemctl", "stop", "slow-watch")


def test_containers_start_throughout_upgrade_removal_and_install(make):
    Path("/etc/gpuhook/config.toml").write_text("debug = false\n")
    gpuhook("setup", "docker")
    shim = json.loads(Path("/etc/docker/daemon.json").read_text())["runtimes"]["gpuhook"]["path"]

    def start_containers_during(command, *markers):
        count = 0
        with subprocess.Popen(command, shell=True, stderr=subprocess.PIPE, text=True) as rpm:
            while rpm.poll() is None:
                container = make(*markers, stage=None, runtime=[shim])
                try:  # as an engine with hooks.d does
                    container.config["hooks"] = {
                        "createRuntime": [json.loads(HOOKS_FILE.read_text())["hook"]]
                    }
                except FileNotFoundError:
                    pass
                with container.cleanup:
                    assert container.start().minors() == [2] * len(markers)
                count += 1
            assert rpm.returncode == 0 and count > 1
            return rpm.stderr.read()

    start_containers_during("rpm --upgrade --nodeps /payload/dist/gpuhook-[0-9]*-2.*.rpm", "0")
    assert len(os.listdir("/usr/lib64/gpuhook")) == 1
    assert Path("/etc/gpuhook/config.toml").read_text() == "debug = false\n"
    warnings = start_containers_during("rpm --erase --nodeps gpuhook")
    assert "/etc/docker/daemon.json still names gpuhook" in warnings
    assert not os.path.exists("/usr/lib64/gpuhook") and not HOOKS_FILE.exists()
    start_containers_during("rpm --install --nodeps /payload/dist/gpuhook-[0-9]*-1.*.rpm")
    assert make("0", stage=None, runtime=[shim]).start().minors() == [2]

"""The RPM: what it ships, and its units under systemd."""

import json
import shutil
from pathlib import Path

from support.hosts import swap_minors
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


def test_the_settings_are_validated_at_boot_and_after_each_edit(settings):
    def snapshot():
        path = Path("/run/gpuhook/settings.json")
        return json.loads(path.read_text())["value"] if path.exists() else {}

    wanted = run("systemctl", "show", "-P", "Wants", "multi-user.target").stdout.split()
    assert {"gpuhook-warm.service", "gpuhook-warm.path"} <= set(wanted)
    assert "crio.service" in run("systemctl", "show", "-P", "Before", "gpuhook-warm").stdout
    settings.write_text("debug = true")
    wait_for(lambda: snapshot() == {"debug": True})
    wait_for(
        lambda: run("systemctl", "is-active", "gpuhook-warm", check=False).stdout == "inactive\n"
    )
    shutil.rmtree("/run/gpuhook")  # as at a boot
    run("systemctl", "start", "multi-user.target")
    wait_for(lambda: snapshot() == {"debug": True})


def test_a_cdi_spec_comes_back_at_boot_and_follows_a_drivers_reload(host, make):
    spec = Path("/run/cdi/gpuhook-nvidia.json")
    gpuhook("cdi", "generate")
    run("systemctl", "daemon-reload")
    shutil.rmtree(spec.parent)  # as at a boot
    run("systemctl", "start", "multi-user.target")
    wait_for(spec.exists)
    before = run("systemctl", "show", "-P", "Before", "gpuhook-cdi").stdout.split()
    assert {"docker.service", "podman-restart.service"} <= set(before)
    wait_for(
        lambda: run("systemctl", "is-active", "gpuhook-cdi", check=False).stdout == "inactive\n"
    )
    # The guest has no GPU's module, so the rule is given another.
    rule = Path("/etc/udev/rules.d/90-gpuhook-cdi.rules")
    rule.write_text(rule.read_text().replace("|xe", "|xe|bonding"))
    shipped = Path("/usr/lib/udev/rules.d/90-gpuhook.rules")
    rule.with_name(shipped.name).write_text(shipped.read_text().replace("|xe", "|xe|bonding"))
    run("udevadm", "control", "--reload")
    container = make("0").start()
    spec.unlink()
    swap_minors(host)
    run("modprobe", "bonding")
    wait_for(spec.exists)
    wait_for(lambda: container.minors(4) == [])
    swap_minors(host)

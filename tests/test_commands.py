"""inspect, list, demo, status, repair, cdi and watch, as people run them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BIN, PROJECT, TESTS, deny_major, gpuhook, hook_entry, log, put, run, wait_for

from gpuhook import __version__, cgroup, sim
from gpuhook.cli import COMMANDS
from gpuhook.linux import bpf
from gpuhook.sim import containers

EXPECTED = json.loads((TESTS / "bundles/expected.json").read_text())
both_cgroups = pytest.mark.parametrize("runtime", ["runc-v1", "runc-v2"], indirect=True)


def as_nobody(*words):
    # Only the capability to read a checkout that lies in root's home.
    drop = [
        "setpriv",
        "--reuid=65534",
        "--clear-groups",
        "--inh-caps=+dac_read_search",
        "--ambient-caps=+dac_read_search",
    ]
    return run(*drop * (os.geteuid() == 0), BIN / "gpuhook", *words, check=False)


@pytest.mark.parametrize("name", EXPECTED)
def test_inspect_gives_the_expected_grant(name):
    report = json.loads(gpuhook("inspect", TESTS / "bundles" / name, "--simulate", "--json").stdout)
    paths = [device["path"] for device in report["devices"]]
    assert [n for n in range(8) if f"/dev/nvidia{n}" in paths] == EXPECTED[name]["gpus"]
    assert ("/dev/gdrdrv" in paths) == EXPECTED[name]["gdrdrv"]
    assert len(report["rules"]) == len(paths)


def test_inspect_explains_a_request_without_a_gpu_and_changes_nothing(bare_host):
    result = gpuhook("inspect", TESTS / "bundles/podman-marker/config.json", check=False)
    assert result.returncode == 1 and "--simulate" in result.stderr
    assert "trusted" in result.stdout and "ignored: nvidia markers='0' came first" in result.stdout
    bare_host.with_nvidia([0])
    assert "starts with 1 GPU" in gpuhook("inspect", TESTS / "bundles/podman-marker").stdout
    assert not os.path.exists("/run/gpuhook") and not log()


def test_inspect_without_root_decides_as_the_hook_would():
    result = as_nobody("inspect", TESTS / "bundles/podman-env-only", "--simulate")
    assert result.returncode == 0 and "starts with no GPUs" in result.stdout
    rootless = as_nobody("inspect", TESTS / "bundles/podman-env-only", "--simulate", "--rootless")
    assert "starts with no GPUs" in rootless.stdout


def test_text_from_a_bundle_stays_text(tmp_path):
    config = containers.config([], ["NVIDIA_VISIBLE_DEVICES=\x1b[2J\n\u202e\ud800"], ["\x07\x9b"])
    put(tmp_path, "config.json", json.dumps(config))
    for options in ([], ["--json"]):
        result = gpuhook(
            "inspect", tmp_path, "--simulate", *options, check=False, env={"LC_ALL": "C"}
        )
        assert result.returncode == 1 and len(result.stderr.splitlines()) == 1
        assert (result.stdout + result.stderr).replace("\n", "").isprintable()


@pytest.mark.parametrize("major", ["195", 195.0])
def test_inspect_names_a_field_that_the_runtime_would_reject(tmp_path, major):
    config = containers.config([], [], [])
    config["linux"]["devices"] = [{"type": "c", "major": major, "minor": 0}]
    put(tmp_path, "config.json", json.dumps(config))
    result = gpuhook("inspect", tmp_path, "--simulate", check=False)
    assert result.returncode == 1 and f"linux.devices.0.major is {major!r}" in result.stderr


def test_bundles_as_people_save_them(tmp_path):
    config = containers.config([], ["GRÜSSE=é"], ["1"]) | {"annotations": None, "hooks": None}
    config["linux"] |= {"devices": None, "resources": None}
    config["process"]["capabilities"] = None
    text = json.dumps(config, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    put(tmp_path, "config.json", text.encode("utf-8-sig"))
    report = json.loads(
        gpuhook("inspect", tmp_path, "--simulate", "--json", env={"LC_ALL": "C"}).stdout
    )
    assert report["gpus"] == [sim.uuid(1)]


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


@pytest.mark.parametrize("words", ["status", "repair", "watch", "setup docker"])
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
    assert not list(Path(cgroup.MOUNT).rglob("gpuhook-demo-*"))
    assert "/dev/gdrdrv" in as_nobody("demo").stdout


def test_each_listed_id_is_one_that_a_request_may_use(make, host, nvml):
    nvml.add_mig(1, 0, 3, "MIG-abc")
    report = json.loads(gpuhook("list", "--json").stdout)
    assert report["driver"]["root"] == sim.OPERATOR_ROOT and report["features"]["gdrcopy"]
    gpu, mig = report["gpus"][1:3]
    assert mig["ids"] == ["1:0", f"MIG-{sim.uuid(1)}/3/0", "MIG-abc"]
    assert [make(name).start().minors() for name in gpu["ids"] + mig["ids"]] == [[3]] * 6
    assert "MIG-abc" in gpuhook("list").stdout


def revoke(container):
    """As when a runtime applies its own list again."""
    if cgroup.is_unified():
        group = os.open(f"{cgroup.MOUNT}/{container.id}", os.O_RDONLY)
        bpf.prog_attach(group, bpf.prog_load(deny_major(195), "revoker"))
    else:
        Path(cgroup.MOUNT, "devices", container.id, "devices.deny").write_text("c 195:2 rwm")


@both_cgroups
def test_status_sees_a_loss_and_repair_mends_it(make):
    first = make("0")
    first.config["annotations"] = {
        "io.kubernetes.pod.name": "train",
        "io.kubernetes.container.name": "app",
    }
    first.restricted().start()
    second, ended = make("0", "1").start(), make("2").start()
    ended.delete()
    second.call("pause", second.id)
    report = json.loads(gpuhook("status", "--json").stdout)
    assert [(c["pod"], c["name"]) for c in report["containers"]] == [("train", "app"), (None, None)]
    assert report["shared"] == {sim.uuid(0): [first.id, second.id]}
    second.call("resume", second.id)

    mounts = first.sh("cat /proc/self/mountinfo")
    revoke(first)
    assert first.minors() == []
    result = gpuhook("status", check=False)
    assert result.returncode == 1 and result.stdout.count("LOST") == 1
    assert "train has lost /dev/nvidia2" in gpuhook("doctor", check=False).stdout
    assert "Restored" in gpuhook("repair").stdout and log()[-1]["event"] == "repaired"
    assert first.minors() == [2] and second.minors() == [2, 3]
    assert "LOST" not in gpuhook("status").stdout
    assert first.sh("cat /proc/self/mountinfo") == mounts


@both_cgroups
def test_repair_gives_nothing_to_a_reused_pid(make):
    old, new = make("0").start(), make().start()
    record = Path(f"/run/gpuhook/container-{old.state()['pid']}")
    forged = json.loads(record.read_text()) | {"pid": new.state()["pid"]}
    forged["cgroup"]["path"] = forged["cgroup"]["path"].replace(old.id, new.id)
    put(record.parent, f"container-{forged['pid']}", json.dumps(forged))
    assert "No grant is lost" in gpuhook("repair").stdout
    assert new.minors() == []


def test_repair_does_not_grant_a_number_that_changed_hands(make, host):
    container = make("0").start()
    revoke(container)
    host.majors["nvidia-uvm"] = 400
    host.publish_majors()
    assert "nvidia-uvm was reloaded" in gpuhook("repair", check=False).stdout
    assert container.minors() == []


def test_cdi_has_the_usual_names_and_spares_other_tools_specs(host, nvml):
    nvml.add_mig(1, 0, 3, "MIG-abc")
    spec = json.loads(gpuhook("cdi", "generate", "-o", "-").stdout)
    names = {device["name"] for device in spec["devices"]}
    assert spec["kind"] == "nvidia.com/gpu" and {"0", sim.uuid(0), "1:0", "MIG-abc", "all"} <= names
    theirs = host.write("/run/cdi/nvidia.yaml", "cdiVersion: 0.5.0\nkind: nvidia.com/gpu\n")
    for options, message in (
        (["-o", "/run/cdi/nvidia.yaml"], "not written by gpuhook"),
        ([], "defines nvidia.com/gpu too"),
    ):
        assert message in gpuhook("cdi", "generate", *options, check=False).stderr
    assert os.listdir("/run/cdi") == ["nvidia.yaml"] and theirs.read_text().startswith("cdiVersion")


def test_watch_repairs_and_keeps_caches_specs_and_metrics_current(make, host, nvml):
    container = make("0").start()
    gpuhook("cdi", "generate")
    spec, metrics = Path("/run/cdi/gpuhook-nvidia.json"), Path("/run/gpuhook.prom")
    with subprocess.Popen(
        [BIN / "gpuhook", "watch", "--interval=0.2", f"--metrics={metrics}"],
        stdout=subprocess.DEVNULL,
    ) as watcher:
        try:
            revoke(container)
            nvml.add_mig(1, 0, 3, "MIG-abc")
            wait_for(lambda: "MIG-abc" in spec.read_text(), 20)
            wait_for(
                lambda: metrics.exists() and "gpuhook_repairs_total 1\n" in metrics.read_text(), 20
            )
        finally:
            watcher.terminate()
    assert container.minors() == [2] and "gpuhook_lost_grants 0\n" in metrics.read_text()
    calls = nvml.calls()
    make("MIG-abc", env=["NVIDIA_REQUIRE_CUDA=cuda>=12"]).start()
    assert nvml.calls() == calls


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

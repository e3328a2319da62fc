"""`gpuhook inspect`."""

import json
import os

import pytest
from support.images import put
from support.programs import TESTS, as_nobody, gpuhook, log

from gpuhook import sim
from gpuhook.diagnose import containers

EXPECTED = json.loads((TESTS / "bundles/expected.json").read_text())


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

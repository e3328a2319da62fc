"""Imports are what a start costs. These are all that the warm paths may load."""

from pathlib import Path

import pytest
from support.programs import SHIM, gpuhook, hook_entry, log, run

NO_GPU = {"_json", "gc"}
GPU = NO_GPU | {"os", "stat", "posixpath", "genericpath", "_collections_abc"}
GPU |= {"abc", "_abc", "errno", "_struct", "_ctypes", "_stat", "prctl", "_prctl"}
FIRST = {"hook", "oci", "oci.bundle", "core", "core.requests", "vendors", "base", "base.fastjson"}
FIRST |= {"base.cpython", "model", "model.errors", "model.rules", "model.spec"}


def imported(text):
    return {
        line.split("|")[-1].strip() for line in text.splitlines() if line.startswith("import time")
    }


def beyond_the_interpreter(text):
    python = hook_entry()["path"]
    return imported(text) - imported(
        run(python, "-IS", "-X", "importtime", "-c", "pass", env={"LC_ALL": "C"}).stderr
    )


def hook_imports(container):
    entry = container.config["hooks"]["createRuntime"][0]
    python, *rest = entry["args"]
    entry |= {
        "path": "/bin/sh",
        "args": ["sh", "-c", 'exec "$@" 2>/run/imports', "-", python, "-X", "importtime", *rest],
    }
    container.start()
    return beyond_the_interpreter(open("/run/imports").read())


def test_a_container_that_asks_for_nothing(make):
    assert hook_imports(make()) <= NO_GPU | {"gpuhook", *(f"gpuhook.{name}" for name in FIRST)}


@pytest.mark.parametrize("markers", [[], ["0"], ["1:0"]])
def test_a_container_that_asks(make, host, nvml, markers):
    nvml.add_mig(1, 0, 1, "MIG-a")
    host.write("/etc/gpuhook/config.toml", "debug = false")
    env = [
        "NVIDIA_VISIBLE_DEVICES=all",
        "NVIDIA_DRIVER_CAPABILITIES=all",
        "NVIDIA_GDRCOPY=enabled",
        "NVIDIA_REQUIRE_CUDA=cuda>=12",
    ]
    make(*markers, env=env).start()
    modules = hook_imports(make(*markers, env=env))
    assert {name for name in modules if not name.startswith("gpuhook")} <= (
        GPU if markers else NO_GPU
    )
    assert ("gpuhook.vendors.dispatch" in modules) == bool(markers)


def test_the_shims_pass_through(host):
    host.write("/etc/gpuhook/config.toml", 'runtime = "true"')
    run(SHIM, "state", "x")
    python, flags, dash_c, code, _ = hook_entry()["args"]
    code = code.replace("gpuhook.hook", "gpuhook.shim").replace(
        ";main()", f";sys.argv[0]={SHIM!r};main()"
    )
    modules = beyond_the_interpreter(
        run(
            python, "-X", "importtime", flags, dash_c, code, "state", "x", env={"LC_ALL": "C"}
        ).stderr
    )
    assert {name for name in modules if not name.startswith("gpuhook")} <= NO_GPU
    assert "gpuhook.shim" in modules and "gpuhook.oci.bundle" not in modules


@pytest.mark.parametrize("trust", ["privileged", "sys-admin"])
def test_a_container_that_is_granted_nothing_never_loads_pydantic(make, host, trust):
    host.write("/etc/gpuhook/config.toml", f'trust_env = "{trust}"\nlog_file = "/run/log"')
    assert "pydantic" not in hook_imports(make(env=["NVIDIA_VISIBLE_DEVICES=all"]))
    assert "ignored" in Path("/run/log").read_text()
    assert "pydantic" in hook_imports(make("0"))


def test_the_shim_finds_its_runtime_without_pydantic(host):
    host.write("/etc/gpuhook/config.toml", 'runtime = "echo"')
    result = run(SHIM, "state", "x", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.stdout == "state x\n" and {"tomllib", "pydantic"} & imported(result.stderr) == {
        "tomllib"
    }


def test_warming_spares_the_first_gpu_container_too(make, host):
    host.write("/etc/gpuhook/config.toml", "debug = true")
    gpuhook("config", "warm")
    assert not {"pydantic", "tomllib"} & hook_imports(make("0"))


def test_unchecked_settings_grant_nothing(make, host):
    host.write("/etc/gpuhook/config.toml", 'trust_env = "always"\ndebug = 3')
    make(env=["NVIDIA_VISIBLE_DEVICES=0"]).start()
    assert [entry["event"] for entry in log()] == ["ignored"] and "debug" in log()[0]["reason"]

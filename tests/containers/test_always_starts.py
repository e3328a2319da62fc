"""A container that is granted nothing starts, whatever is wrong; one that asks is told why not."""

import json
import sys

import pytest
from support.images import put
from support.programs import SHIM, log, run

ALL = ["NVIDIA_VISIBLE_DEVICES=all"]
DAMAGE = {
    "missing": "mv config.json elsewhere",
    "cut short": "truncate -s 20 config.json",
    "a folder": "rm config.json; mkdir config.json",
    "a pipe": "rm config.json; mkfifo config.json",
    "of another shape": """echo '{"mounts": {}}' >config.json""",
}


def before_the_hook(container, script):
    container.config["hooks"]["prestart"] = [{"path": "/bin/sh", "args": ["sh", "-c", script]}]
    return container


def with_setup_code(container, code):
    args = container.config["hooks"]["createRuntime"][0]["args"]
    args[3] = args[3].replace(";from gpuhook.hook", f"\n{code}\nfrom gpuhook.hook")
    return container


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_unreadable_bundle_stops_only_those_with_a_sign_of_a_request(make, damage):
    plain = make(env=ALL).with_device("/dev/dri/renderD128", 226, 128)
    assert before_the_hook(plain, DAMAGE[damage]).start().minors() == []
    assert log()[-1]["event"] == "skipped" and "config.json" in log()[-1]["reason"]
    for asking in (make("0"), make().with_device("/dev/nvidia2", 195, 2)):
        assert "config.json" in before_the_hook(asking, DAMAGE[damage]).refusal()


@pytest.mark.parametrize("runtime", ["crun-v1", "crun-v2"], indirect=True)
def test_crun_with_a_user_namespace_and_a_device(make):
    for markers, minors in (([], []), (["0"], [2])):
        container = make(*markers).in_user_namespace().with_device("/dev/null2", 1, 3)
        assert container.start().minors() == minors
    assert [entry["event"] for entry in log()] == ["granted"]


def test_the_images_own_config_json_is_never_taken_for_the_bundle(make):
    container = make()
    put(container.rootfs, "config.json", json.dumps(make("0").config | {"root": {"path": "."}}))
    entry = container.config["hooks"]["createRuntime"][0]
    lie = """sed 's|"bundle":"[^"]*"|"bundle":"/"|' | "$@" """
    entry |= {"path": "/bin/sh", "args": ["sh", "-c", lie, "-", *entry["args"]]}
    assert container.start().minors() == []


@pytest.mark.parametrize(
    "code",
    [
        "import _json; _json.make_scanner = _json.make_encoder = lambda *_: 1 / 0",
        "import json, _json; del _json.make_scanner, _json.encode_basestring_ascii",
        "import ctypes, _ctypes; del _ctypes.dlsym",
        "import struct, signal, _struct, _signal; del _struct.unpack_from, _signal.alarm",
    ],
)
def test_a_private_module_that_changes_costs_only_time(make, code):
    if "lambda" in code:
        code = "import json; " + code + "; json.encoder.c_make_encoder = None"
    assert with_setup_code(make(), code).start().minors() == []
    container = with_setup_code(make("0"), code).start()
    assert container.minors() == [2] and container.dlopen("libcuda.so.1") != "missing"
    assert log()[-1]["event"] == "granted"


SLOW = """import gpuhook.base.deadline as d, gpuhook.host.settings.reader as r, time
d.arm.__defaults__ = (1,); r.tomllib.loads = lambda _: time.sleep(9)"""


@pytest.mark.parametrize("code", [SLOW, "sys.modules['pydantic'] = None"], ids=["slow", "broken"])
def test_a_passing_fault_in_reading_the_settings_is_not_remembered(make, host, code):
    host.write("/etc/gpuhook/config.toml", "debug = false")
    assert with_setup_code(make(env=ALL), code).start().minors() == []
    assert "reading them failed" in with_setup_code(make("0"), code).refusal()
    assert make("0").start().minors() == [2]


def test_watch_reports_a_deadline(host):
    host.write("/etc/gpuhook/config.toml", "debug = false")
    code = "import gpuhook.base.deadline as d, gpuhook.vendors.nvidia.search as s, time\n"
    code += "d.arm.__defaults__ = (1,); s.search = lambda *_: time.sleep(9)\n"
    code += "from gpuhook.cli import main; main()"
    assert "gave up after" in run(sys.executable, "-c", code, "watch", "--once").stdout


def test_a_rejected_runtime_is_not_run(host):
    put(host.root, "/run/bin/evil", "#!/bin/sh\necho evil").chmod(0o755)
    host.write("/etc/gpuhook/config.toml", 'runtime = "bin/evil"')
    assert run(SHIM, "--version", cwd="/run").stdout.startswith("runc version")


def test_the_shim_leaves_an_unreadable_bundle_without_a_request_to_the_runtime(host, tmp_path):
    host.write("/etc/gpuhook/config.toml", 'runtime = "true"')
    put(tmp_path, "config.json", "{")
    run(SHIM, "create", "-b", tmp_path, "id")
    put(tmp_path, "config.json", '{"destination": "/var/run/nvidia-container-devices/0"')
    assert "not valid JSON" in run(SHIM, "create", "-b", tmp_path, "id", check=False).stderr


def test_an_unforeseen_error_is_logged_with_its_traceback_and_shown_without(make):
    code = "import gpuhook.apply.nodes as nodes; nodes.add = lambda *_, **__: 1 / 0"
    assert "internal error ZeroDivisionError" in with_setup_code(make("0"), code).refusal()
    assert "apply/__init__.py" in log()[-1]["traceback"]
    assert make("9").refusal() and "traceback" not in log()[-1]

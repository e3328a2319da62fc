"""Bad states and bundles, and the limits of size and nesting."""

import json
import os
import resource

import pytest
from support.container import GPU_BY_ENV, is_whole
from support.images import put
from support.programs import HOOK, SHIM, gpuhook, log, run

from gpuhook.diagnose import containers

pytestmark = pytest.mark.usefixtures("warmth")


def call_hook(state, *args, **options):
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_AS, (256 << 20, 256 << 20))

    text = state if isinstance(state, str) else json.dumps(state)
    return run(HOOK, *args, input=text, check=False, timeout=10, preexec_fn=cap_memory, **options)


def one_line(result):
    assert result.returncode == 1 and result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.isprintable() and "; " in line and "internal error" not in line
    return line


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ("", "standard input is empty"),
        ("{", "cannot read the container's state"),
        ("[" * 100000, "cannot read the container's state"),
        ("[]", "names no bundle"),
    ],
    ids=range(4),
)
def test_bad_state(host, state, cause):
    assert cause in one_line(call_hook(state))
    assert len(log()) == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ('{\n"a": 1,}', "line 2"),
        ("[]", "top level must be a dict"),
        ('{"process": {"env": [1]}}', "process.env must be a list of str"),
        ('{"mounts": {}}', "mounts must be a list"),
    ],
)
def test_bad_config(host, tmp_path, text, cause):
    put(tmp_path, "config.json", text)
    assert call_hook({"bundle": str(tmp_path)}).returncode == 0 and cause in log()[-1]["reason"]
    assert cause in one_line(gpuhook("inspect", tmp_path, check=False))


@pytest.mark.parametrize("path", ["/no\x1b[2Jwhere\n", "a\0b", 5])
def test_a_bundle_that_is_nowhere_is_logged_as_text(host, path):
    assert call_hook({"bundle": path, "pid": None}, cwd="/run").returncode == 0
    assert log()[-1]["event"] == "skipped" and log()[-1]["reason"].isprintable()


def test_a_bad_pid_or_stage_matters_only_with_a_request(make):
    gpu, plain = (str(make(*markers).write_config().bundle) for markers in (["0"], []))
    assert "no usable pid" in one_line(call_hook({"bundle": gpu}, "createRuntime"))
    assert "has ended" in one_line(call_hook({"bundle": gpu, "pid": 2**22 + 1}))
    assert "unknown hook stage" in one_line(call_hook({"bundle": gpu, "pid": 2}, "poststart"))
    assert call_hook({"bundle": plain}, "poststart").returncode == 0


@pytest.mark.parametrize(
    ("padding", "cause"),
    [('"' + "x" * (33 << 20) + '"', "32 MiB"), ("[" * 10**6 + "]" * 10**6, "nested")],
    ids=["size", "depth"],
)
def test_limits_refuse_only_containers_that_want_a_gpu(host, tmp_path, padding, cause):
    for env, markers in (([], []), (GPU_BY_ENV, []), ([], ["0"])):
        text = json.dumps(containers.config([], env, markers) | {"hooks": {}})
        put(tmp_path, "config.json", f'{{"x": {padding}, {text[1:]}')
        result = call_hook({"bundle": str(tmp_path)}, "createRuntime")
        assert cause in one_line(result) if markers else result.returncode == 0, result.stderr


def test_500_levels_are_within_the_limit(make):
    container = make("0", stage=None, runtime=[SHIM])
    container.config["x"] = json.loads("[" * 499 + "]" * 499)
    assert is_whole(container.start())


def test_an_oversized_loader_cache_is_refused(make):
    container = make("0")
    os.truncate(container.rootfs / "etc/ld.so.cache", 1 << 30)
    assert "larger than 16 MiB" in container.refusal()


@pytest.mark.parametrize("text", ['[["/a"], {', "[1 2]", "[[], {}] x", '["\\x"]', "\xff"])
def test_a_torn_list_of_our_places_in_the_image(make, text):
    container = make("0")
    put(container.rootfs, "usr/lib/gpuhook/placed.json", text.encode("latin-1"))
    assert is_whole(container.start())

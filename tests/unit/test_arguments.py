"""The command lines of runc and crun."""

import pytest

from gpuhook.oci import arguments


@pytest.mark.parametrize(
    ("line", "command", "container", "options"),
    [
        ("--root /r --debug create -b B id other", "create", "id", {"root": "/r", "bundle": "B"}),
        ("--root=/r run --detach --bundle=B id", "run", "id", {"root": "/r", "bundle": "B"}),
        ("-root /r -log L state --root x id", "state", "", {"root": "/r", "log": "L"}),
        ("--log L --log-f json create id", "create", "id", {"log": "L", "log-format": "json"}),
        ("--ro create --bun B id", "create", "id", {"bundle": "B"}),
        ("create -bundle B -pid-file P id", "create", "id", {"bundle": "B", "pid-file": "P"}),
        ("run -db B -fC id", "run", "id", {"bundle": "B", "config": "C"}),
        ("run -b=B -d id", "run", "id", {"bundle": "B"}),
        ("run -detach -debug id", "run", "id", {}),
        ("-b create id", "create", "id", {}),
        ("-broot create id", "create", "id", {}),
        ("create -- -b", "create", "-b", {}),
        ("create -- -- id", "create", "--", {}),
        ("-- create -b B id", "create", "id", {"bundle": "B"}),
        ("create - id", "create", "-", {}),
        ("create id -b", "create", "id", {"bundle": ""}),
        ("update --memory 5 -r - id", "update", "id", {"resources": "-"}),
        ("update --cpu-share=5 --res=F id", "update", "id", {"resources": "F"}),
        ("update --help id", "update", "id", {}),
    ],
)
def test_a_call(line, command, container, options):
    call = arguments.parse(words := line.split())
    assert (call.command, call.container, call.options) == (command, container, options)
    assert words[call.command_at] == command and call.wants_help == ("--help" in words)
    assert all(words[call.positions[name]].endswith(value) for name, value in options.items())


@pytest.mark.parametrize(
    ("line", "path"),
    [("run id", "./config.json"), ("run -b B id", "B/config.json"), ("run -b B -f C id", "C")],
)
def test_where_the_config_is(line, path):
    assert arguments.parse(line.split()).config_path() == path

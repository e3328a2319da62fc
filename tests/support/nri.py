"""containerd 2 with its default settings, and our plugin beside it."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from . import cri
from .images import put
from .programs import BIN, log, wait_for

both = pytest.mark.parametrize("runtime", ["runc", "crun"], indirect=True)
one = pytest.mark.parametrize("runtime", ["runc"], indirect=True)
RUNTIME = """[{0}.containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.BinaryName = "{1}"
"""
# Debian 12's crun rejects the version number of containerd 2's specs.
OLD_CRUN = """#!/bin/sh
for word; do
    [ "$last" = --bundle ] && sed -i 's/\\("ociVersion":"\\)[^"]*/\\11.0.2/' "$word/config.json"
    last=$word
done
exec crun "$@"
"""


def configure(binary, more=""):
    if binary == "crun":
        (binary := put(Path("/run"), "crun", OLD_CRUN)).chmod(0o755)
    text = f"version = 3\n{cri.TOP}{cri.CRI_3}{RUNTIME.format(cri.V3, binary)}"
    put(Path("/"), "/etc/containerd/config.toml", text + more)


def events(name):
    return [entry for entry in log() if entry["event"] == name]


def await_connection(count):
    wait_for(lambda: len(events("connected")) >= count, 20)


@contextmanager
def plugin(*options, connected=True, program=BIN / "gpuhook"):
    before = len(events("connected"))
    with subprocess.Popen([program, "nri", *options], stdout=subprocess.DEVNULL) as process:
        try:
            await_connection(before + connected)
            yield process
        finally:
            process.kill()


def is_running(engine, container):
    status = cri.fields(engine.call("ContainerStatus", cri.field(1, container))[1][0])
    return status.get(3) == [1]


VOIDING = """#!{python} -IS
import json, os, sys
if "--bundle" in sys.argv:
    config = json.load(open(path := sys.argv[sys.argv.index("--bundle") + 1] + "/config.json"))
    env, linux = config["process"]["env"], config["linux"]
    if config["annotations"]["io.kubernetes.cri.container-type"] == "container":
        env[:] = [e for e in env if "NVIDIA_VISIBLE" not in e] + ["NVIDIA_VISIBLE_DEVICES=void"]
        for name, minor in {adds}.items():
            node = dict(type="c", major=195, minor=minor)
            linux.setdefault("devices", []).append(node | dict(path=name))
            linux["resources"]["devices"].append(node | dict(allow=True, access="rwm"))
        json.dump(config, open(path, "w"))
os.execvp("runc", sys.argv)
"""


def voiding_wrapper(adds):
    """`adds` are the paths and minors of the nodes that it gives each container."""
    (path := put(Path("/run"), "wrapper", VOIDING.format(python=sys.executable, adds=adds))).chmod(
        0o755
    )
    return path

"""Running gpuhook and other programs, and reading what they logged."""

import json
import os
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

TESTS = Path(__file__).parents[1]
PROJECT = TESTS.parent
BIN = Path(os.environ.get("GPUHOOK_BIN", Path(sys.executable).parent))
SHIM = str(BIN / "gpuhook-runc")
HOOK = str(BIN / "gpuhook-hook")
CDI_HOOK = str(BIN / "gpuhook-cdi-hook")


def run(*command, check=True, timeout=120, **options):
    words = [str(word) for word in command]
    options.setdefault("input", None if "stdin" in options else "")
    result = subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)
    assert not (check and result.returncode), f"{words}: {result.stdout}{result.stderr}"
    return result


def gpuhook(*words, **options):
    return run(BIN / "gpuhook", *words, **options)


@cache
def _hook_config(stage):
    return gpuhook("hook-config", "--stage", stage).stdout


def hook_entry(stage="createRuntime"):
    return json.loads(_hook_config(stage))["hook"]


def log():
    path = Path("/var/log/gpuhook.log")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def notes():
    return "\n".join(log()[-1]["notes"])


def children(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(seconds / 200)
    return result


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

"""NVIDIA's real files, and newer engines, fetched from packages once and kept outside the project.

Run as a program, this fetches all that the tests on this machine use.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "gpuhook"
RECIPE = Path(__file__).with_name("build-real-files")
PARTS = (
    "debian-11",
    "debian-12",
    "debian-13",
    "image",
    "engines",
    "compat-575",
    "compat-590",
    "compat-595",
)


def built(name, recipes, build):
    """The folder that `build` fills, made again only when one of `recipes` has changed."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in recipes)).hexdigest()[:12]
    folder = CACHE / f"{name}-{digest}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f".{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            print(f"Building {name}", file=sys.stderr, flush=True)
            for stale in CACHE.glob(f"{name}-{'?' * len(digest)}"):
                shutil.rmtree(stale)
            folder.mkdir()
            build(folder)
            (folder / "complete").touch()
    return folder


def lack(name):
    """Why this machine cannot have that part, if so."""
    tool = "micromamba" if name.startswith("compat") else "mmdebstrap"
    if os.uname().machine != "x86_64" or not shutil.which(tool):
        return f"real drivers and engines are fetched with {tool}, on x86-64"
    return ""


def part(name):
    def build(folder):
        subprocess.run(["unshare", "--mount", RECIPE, name, folder / "root"], check=True)

    return built(name, [RECIPE], build) / "root"


def need(name):
    """For tests, which skip without it."""
    import pytest

    return pytest.skip(reason) if (reason := lack(name)) else part(name)


RELEASES = {"0.1.0": "5083f2e", "0.2.0": "4f2137c"}


def release(version):
    """Its source, from this project's history."""
    import pytest

    command = ["git", "archive", RELEASES[version]]
    archive = subprocess.run(command, cwd=RECIPE.parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"release {version} is not in this checkout's history")
    return built(
        f"release-{version}",
        [],
        lambda to: subprocess.run(["tar", "-xC", to], input=archive.stdout, check=True),
    )


if __name__ == "__main__":
    for name in PARTS:
        if not lack(name):
            part(name)

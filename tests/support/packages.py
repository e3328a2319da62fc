"""The packages of this checkout, and roots to install them in."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from gpuhook.base.linux.mounts import mounted

from . import real_files
from .images import put
from .programs import PROJECT, run

HOOKS_FILE = "usr/share/containers/oci/hooks.d/nvidia-gpu.json"
# The simulated host's folders go along. The root becomes the namespace's, as on a real node.
ENTER = """#!/bin/sh
[ "$1" = --entering ] || exec unshare --mount "$0" --entering "$@"
shift; cd {root}
for top in /proc /sys /dev /run /var/log {scratch}; do
    mkdir -p .$top && mount --rbind $top .$top
done
pivot_root . mnt && exec "$@"
"""


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def dist(*options, name="packages"):
    """The output of scripts/package, built again when anything that goes into it has changed."""
    tops = ("src", "packaging", "config", "hooks.d", "docs")
    inputs = [p for top in tops for p in sorted((PROJECT / top).rglob("*")) if p.is_file()]
    inputs = [PROJECT / "uv.lock", *(path for path in inputs if path.suffix != ".pyc")]

    def build(folder):
        run(PROJECT / "scripts/package", "--output", folder, *options, timeout=900)

    return real_files.built(name, inputs, build)


def one(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


class Node:
    """A copy of a root file system, in which programs run as if it were the host's."""

    def __init__(self, root, scratch):
        self.root = root
        self.enter = put(root.parent, "enter", ENTER.format(root=root, scratch=scratch))
        self.enter.chmod(0o755)

    def path(self, path):
        return self.root / path.lstrip("/")

    def run(self, *command, **options):
        return run(self.enter, *command, timeout=600, **options)

    def container(self, make, *markers, runtime="runc", **options):
        """With the hook that its hooks.d has at this moment, as an engine would."""
        container = make(*markers, stage=None, runtime=[self.enter, runtime], **options)
        try:
            entry = json.loads(self.path(HOOKS_FILE).read_text())["hook"]
            container.config["hooks"] = {"createRuntime": [entry]}
        except FileNotFoundError:
            pass
        return container

    def starts_throughout(self, command, make, *markers, **options):
        """Returns what the command printed."""
        count, output = 0, self.root.parent / "output"
        with output.open("w") as file:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        with process:
            while process.poll() is None:
                container = self.container(make, *markers, **options)
                with container.cleanup:
                    minors = container.start().minors()
                assert minors == [2] * len(markers)
                count += 1
        assert process.returncode == 0 and count > 1, output.read_text()
        return output.read_text()


@contextmanager
def node(base, scratch):
    folder = scratch / "node"
    for name in ("root", "upper", "work"):
        os.makedirs(folder / name)
    layers = f"lowerdir={base},upperdir={folder}/upper,workdir={folder}/work"
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder)
        stack.enter_context(mounted("overlay", folder / "root", "overlay", layers))
        yield Node(folder / "root", scratch)


def second_release():
    """Its packages and its image, as its own script builds them."""
    source = real_files.release("0.2.0")

    def build(folder):
        shutil.copytree(
            source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("complete", ".venv")
        )
        run(Path(folder, "scripts/package"), "deb", "rpm", "oci", timeout=900)

    return real_files.built("packages-0.2", [], build) / "dist"


def first_release_rpm():
    """For this machine's Python, as that release's own script builds it."""
    source = real_files.release("0.1.0")

    def build(folder):
        shutil.copytree(
            source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("complete")
        )
        run(Path(folder, "scripts/rpm"), "--nodeps", timeout=900)

    return one(real_files.built("rpm-0.1", [], build), "dist/gpuhook-0*.rpm")

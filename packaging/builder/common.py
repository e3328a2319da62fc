"""What each step of the build shares."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import time
from dataclasses import dataclass
from pathlib import Path

PACKAGING = Path(__file__).resolve().parents[1]
PROJECT = PACKAGING.parent
sys.path.append(str(PROJECT / "src"))  # for the launchers, which the chart's pod writes too
VERSION = re.search(r'__version__ = "(.*)"', (PROJECT / "src/gpuhook/__init__.py").read_text())[1]
PYTHON = "python{}.{}".format(*sys.version_info)
GLIBC = (2, 28)
GO_ARCH = {"x86_64": "amd64", "aarch64": "arm64"}
NOW = int(os.environ.get("SOURCE_DATE_EPOCH") or time.time())
UV = PROJECT / ".tools/bin/uv"


@dataclass
class Build:
    work: Path
    output: Path
    arch: str
    release: int
    for_rpmbuild: list[str]

    @property
    def name(self):
        return f"gpuhook-{VERSION}-linux-{self.arch}"

    @property
    def folder(self):
        return self.work / self.name


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def run_with_tools(script, *words):
    """In an environment that has the dependency group `package`."""
    options = ["--isolated", "--frozen", "--no-default-groups", "--group=package"]
    run(UV, "run", *options, f"--python={sys.executable}", PACKAGING / script, *words, cwd=PROJECT)


def write(path, content, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(mode)


def copy(source, target):
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)
    else:
        write(target, source.read_bytes(), source.stat().st_mode & 0o755)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def tool(name, arch):
    return name if arch == os.uname().machine else f"{arch}-linux-gnu-{name}"


def write_tar(path, mode, folder, name, **options):
    """In order of name, and all root's, whoever builds it."""

    def as_roots(entry):
        entry.uid, entry.gid, entry.uname, entry.gname, entry.mtime = 0, 0, "root", "root", NOW
        entry.mode = 0o777 if entry.issym() else 0o755 if entry.mode & 0o100 else 0o644
        return entry

    with tarfile.open(path, mode, format=tarfile.GNU_FORMAT, **options) as archive:
        archive.add(folder, name, filter=as_roots)
    return path

"""Other people's parts of the packages, each checked by its hash."""

import json
import re
import sys
import tomllib
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import Distribution
from pathlib import Path

from common import GLIBC, PACKAGING, PROJECT, PYTHON, UV, copy, run, tool, write

CHANNEL = "https://conda.anaconda.org/conda-forge"
SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
PRCTL = "python-prctl"


@dataclass
class Component:
    name: str
    version: str
    licence: str
    address: str
    folder: Path
    texts: list[Path]  # of its licence


def _fetch(pins, work):
    def unpack(pin):
        folder = work / "components" / pin[1].rpartition("/")[2]
        if not folder.exists():
            run(PACKAGING / "fetch", *pin, folder)
        return pin[1], folder

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(unpack, pins))


def from_index(wanted, arch, work):
    """The hash and address of the newest build of `wanted`, such as python=3.15."""
    name, _, series = wanted.partition("=")
    top, index = f"{CHANNEL}/{SUBDIRS[arch]}", work / f"repodata-{arch}.zst"
    if not index.exists():
        run("curl", "--fail", "--location", "--retry", "3", "-o", index, f"{top}/repodata.json.zst")
    found = [
        (list(map(int, facts["version"].split("."))), facts["build_number"], facts["sha256"], file)
        for file, facts in json.loads(zstd.decompress(index.read_bytes()))["packages.conda"].items()
        if facts["name"] == name and re.fullmatch(rf"{re.escape(series)}(\.\d+)*", facts["version"])
        # Neither a free-threaded build, nor a debug build, nor an SQLite that needs ICU.
        if not re.search(r"cp\d+t|debug|\bicu\b", " ".join([facts["build"], *facts["depends"]]))
    ]
    if not found:
        sys.exit(f"conda-forge's index has no {wanted} for {arch}")
    *_, digest, file = max(found)
    return digest, f"{top}/{file}"


def conda(use, build):
    rows = map(str.split, (PACKAGING / "runtime.lock").read_text().splitlines())
    pins = [
        from_index(row[3], build.arch, build.work) if row[2] == "index" else row[2:]
        for row in rows
        if row[0] in (build.arch, "any") and row[1] == use
    ]
    for address, folder in _fetch(pins, build.work):
        facts = json.loads((folder / "info/index.json").read_text())
        texts = [path for path in folder.glob("*/licenses/**/*") if path.is_file()]
        yield Component(facts["name"], facts["version"], facts["license"], address, folder, texts)


def wheels(build, site):
    """Install gpuhook's dependencies in `site`, as uv.lock has them."""
    export = ["export", "--frozen", "--no-default-groups", "--no-emit-project"]
    locked = run(UV, *export, f"--no-emit-package={PRCTL}", cwd=PROJECT)
    platform = "--python-platform={}-manylinux_{}_{}".format(build.arch, *GLIBC)
    options = ["--require-hashes", "--no-deps", "--only-binary=:all:", "--link-mode=copy", platform]
    run(
        UV,
        "pip",
        "install",
        f"--python={sys.executable}",
        f"--target={site}",
        *options,
        "-r",
        "-",
        input=locked,
    )
    for about in sorted(site.glob("*.dist-info")):
        facts = Distribution.at(about).metadata
        name, version = facts["Name"], facts["Version"]
        licence = facts.get("License-Expression") or facts.get("License") or "see its text"
        texts = [path for path in about.rglob("LICEN*", case_sensitive=False) if path.is_file()]
        address = f"https://pypi.org/project/{name}/{version}"
        yield Component(name, version, licence, address, site, texts or [_leading_comment(site)])


def prctl(build, runtime, site):
    """It has no wheel. It is compiled against the bundled CPython and libcap."""
    packages = tomllib.loads((PROJECT / "uv.lock").read_text())["package"]
    (locked,) = [package for package in packages if package["name"] == PRCTL]
    pin = (locked["sdist"]["hash"].removeprefix("sha256:"), locked["sdist"]["url"])
    ((address, source),) = _fetch([pin], build.work)
    top = {part.name: part.folder for part in runtime}
    flags = ["-shared", "-fPIC", "-O2", "-w", f"-I{top['python']}/include/{PYTHON}"]
    flags += [f"-I{top['libcap']}/include", f"-L{top['libcap']}/lib"]
    run(
        tool("gcc", build.arch),
        source / "_prctlmodule.c",
        *flags,
        "-lcap",
        "-o",
        site / "_prctl.so",
    )
    copy(source / "prctl.py", site / "prctl.py")
    # The GPL asks that its text and the source go along.
    (gpl,) = conda("gpl", build)
    texts = [*gpl.texts, source / "_prctlmodule.c", source / "securebits.h"]
    return Component(PRCTL, locked["version"], "GPL-3.0-only", address, source, texts)


def _leading_comment(folder):
    """NVIDIA's bindings have their licence only there."""
    lines = (folder / "pynvml.py").read_text().partition("\n\n")[0].splitlines()
    (folder / "LICENSE").write_text("".join(line.lstrip("#") + "\n" for line in lines))
    return folder / "LICENSE"


def credit(components, folder):
    """Their licences, and a list of their versions."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "COMPONENTS", "a") as listing:
        for part in components:
            if not part.texts and part.licence != "blessing":  # SQLite is in the public domain
                sys.exit(f"found no licence in {part.address}")
            for text in part.texts:
                write(folder / part.name / text.name, text.read_bytes())
            print(part.name, part.version, part.licence, part.address, sep="\t", file=listing)

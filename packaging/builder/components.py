"""Other people's parts of the packages, each pinned by its hash."""

import json
import re
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from email import message_from_bytes
from pathlib import Path

from common import GLIBC, PACKAGING, PROJECT, run, write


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


def conda(use, build):
    rows = map(str.split, (PACKAGING / "runtime.lock").read_text().splitlines())
    pins = [row[2:] for row in rows if row[:2] == [build.arch, use]]
    for address, folder in _fetch(pins, build.work):
        facts = json.loads((folder / "info/index.json").read_text())
        texts = [path for path in folder.glob("*/licenses/**/*") if path.is_file()]
        yield Component(facts["name"], facts["version"], facts["license"], address, folder, texts)


def wheels(group, arch, work):
    """gpuhook's dependencies, or those of one of its groups, with all that they need on Linux."""
    locked = {p["name"]: p for p in tomllib.loads((PROJECT / "uv.lock").read_text())["package"]}
    ours = locked["gpuhook"]
    needs = list(ours["dev-dependencies"][group] if group else ours["dependencies"])
    for need in filter(_applies, needs):  # grows
        package = locked[need["name"]]
        needs += package.get("dependencies", [])
        needs += [n for e in need.get("extra", []) for n in package["optional-dependencies"][e]]
    names = sorted({need["name"] for need in filter(_applies, needs)})
    for address, folder in _fetch([_wheel(locked[name], arch) for name in names], work):
        (about,) = folder.glob("*.dist-info")
        facts = message_from_bytes((about / "METADATA").read_bytes())
        licence = facts["License-Expression"] or facts["License"] or "see its text"
        texts = [path for path in about.rglob("*") if path.name.upper().startswith("LICEN")]
        texts = [path for path in texts if path.is_file()] or [_leading_comment(folder)]
        yield Component(facts["Name"], facts["Version"], licence, address, folder, texts)


def _applies(need):
    """A marker reads as Python, once its versions are tuples. An unknown name fails the build."""
    marker = re.sub(r"'(\d+)\.(\d+)'", r"(\1, \2)", need.get("marker", "True"))
    return eval(marker, {"sys_platform": "linux", "python_full_version": sys.version_info[:2]})


def _leading_comment(folder):
    """NVIDIA's bindings have their licence only there."""
    lines = (folder / "pynvml.py").read_text().partition("\n\n")[0].splitlines()
    (folder / "LICENSE").write_text("".join(line.lstrip("#") + "\n" for line in lines))
    return folder / "LICENSE"


def _wheel(package, arch):
    python = "cp{}{}".format(*sys.version_info)
    platforms = {"any", *(f"manylinux_2_{minor}_{arch}" for minor in range(GLIBC[1] + 1))}
    for wheel in package.get("wheels", []):
        abi, theirs = wheel["url"].removesuffix(".whl").split("-")[-2:]
        if abi in (python, "abi3", "none") and platforms & set(theirs.split(".")):
            return wheel["hash"].removeprefix("sha256:"), wheel["url"]
    sys.exit(f"uv.lock has no wheel of {package['name']} for {python} on {arch}")


def credit(components, folder):
    """Their licences, and a list of their versions."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "COMPONENTS", "a") as listing:
        for part in components:
            if not part.texts:
                sys.exit(f"found no licence in {part.address}")
            for text in part.texts:
                write(folder / part.name / text.name, text.read_bytes())
            print(part.name, part.version, part.licence, part.address, sep="\t", file=listing)

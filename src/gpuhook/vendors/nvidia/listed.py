"""Jetson and WSL 2, where a list names the driver's nodes and files. Runs when those change."""

import csv
import glob
import os

from ...base import files
from ...host import Host
from ...model.errors import Refusal
from .search import Root, library_at
lazy from .shapes import Listing

WSL = "/usr/lib/wsl"
KINDS = ("dev", "lib", "sym", "dir")
MAX_BYTES, MAX_FILES = 1 << 20, 900  # each takes a descriptor, and a hook may have only 1,024


def of_wsl(host: Host) -> Listing:
    """Windows keeps a folder for each driver that it has had. The libraries in lib/ choose one."""
    root = Root(host.prefix, {})
    stores = [f"{WSL}/drivers/{name}" for name in root.names(f"{WSL}/drivers")]
    lines = [("dev", "/dev/dxg"), ("lib", f"{WSL}/lib/*")]
    for store in (store for store in stores if root.file(f"{store}/libcuda.so.1.1")):
        lines += [("lib", f"{glob.escape(store)}/{name}") for name in ("*.so*", "*.bin", "*.dll")]
    return _expand([*lines, ("lib", f"{WSL}/drivers/nv*/nvidia-smi")], root, [])


def of_jetson(paths: list[str], host: Host) -> Listing:
    root, lines = Root(host.prefix, {}), [("lib", "/etc/nv_tegra_release")]
    skipped: list[str] = []
    for path in filter(root.file, paths):
        with open(root.watch(path) or "", encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_BYTES)
            if file.read(1):
                raise Refusal(f"{path} is larger than 1 MiB", "correct the file", "driver-files")
        good, bad = [], []
        for number, line in enumerate((x.partition(" #")[0].strip() for x in text.splitlines()), 1):
            kind, place, *_ = (
                *map(str.strip, next(csv.reader([line[:4096]], skipinitialspace=True))),
                "",
                "",
            )
            if kind.lower() in KINDS and place.startswith("/") and place.isprintable():
                good.append((kind.lower(), place))
            elif kind and not kind.startswith("#"):
                bad.append(f"line {number} of {path} is not KIND, PATH")
        if bad and not good:
            raise Refusal(bad[0], f"save it as UTF-8, with one of {KINDS} first", "driver-files")
        lines, skipped = lines + good, skipped + bad[:1]
    return _expand(lines, root, skipped)


def _expand(lines: list[tuple[str, str]], root: Root, skipped: list[str]) -> Listing:
    found: Listing = {
        "nodes": [],
        "files": {},
        "libraries": [],
        "skipped": skipped,
        "stamps": root.stamps,
    }
    for kind, pattern in lines:  # grows by what each folder holds
        names = glob.glob(os.path.normpath(pattern).lstrip("/"), root_dir=root.path or "/")
        for folder in {os.path.dirname(path) for path in (pattern, *(f"/{n}" for n in names))}:
            root.watch(folder)
        for place in (f"/{name}" for name in sorted(names, key=len, reverse=True)):
            if kind == "dev":
                found["nodes"].append(place)
            elif real := root.file(place):
                found["files"].setdefault(place, real)
            elif kind != "lib" or not os.path.islink(root.path + place):
                lines.append(("lib", f"{glob.escape(place)}/*"))
        if len(found["files"]) > MAX_FILES:
            raise Refusal(
                f"{pattern} brings more than {MAX_FILES} files", "list fewer", "driver-files"
            )
    for real in dict.fromkeys(found["files"].values()):
        root.stamps[real] = files.stamp(real)
        if ".so" in (name := os.path.basename(real)) and (library := library_at(root, real, name)):
            found["libraries"].append(library)
    return found

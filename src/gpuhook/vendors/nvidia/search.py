"""Search a driver root for the files that belong to the loaded driver."""

import json
import os

from ... import elf, files, ldcache
from ...errors import Refusal
from ...fastjson import Json
from ...host import Host
from ...linux import RESOLVE_IN_ROOT, openat2
from . import driver
from .payload import LIBRARIES, OWN_VERSIONS, PROGRAMS

FAMILY = ("libcuda", "libnv", "libvdpau_nvidia", "libglxserver_nvidia")
MAX_MANIFEST = 1 << 20


class Root:
    """A driver root. It may be another container's root, so its links resolve inside it."""

    def __init__(self, path: str, stamps: dict[str, Json]) -> None:
        self.path = path
        self.stamps = stamps  # of all that the search has seen: a change there outdates it

    def real(self, path: str) -> str | None:
        try:
            top = os.open(self.path or "/", os.O_PATH)
            try:
                fd = openat2(top, path, os.O_PATH, RESOLVE_IN_ROOT)
            finally:
                os.close(top)
        except OSError:
            return None
        try:
            return os.readlink(f"/proc/self/fd/{fd}")
        finally:
            os.close(fd)

    def watch(self, path: str) -> str | None:
        """Stamp `path`; or, where it is missing, the folder in which it would appear."""
        real = self.real(path)
        if real:
            self.stamps.setdefault(real, files.stamp(real))
        elif (above := os.path.dirname(path)) == "/" or above == path:
            self.stamps.setdefault(self.path + path, files.stamp(self.path + path))
        else:
            self.watch(above)
        return real

    def names(self, folder: str) -> list[str]:
        real = self.watch(folder)
        return files.names(real) if real else []

    def file(self, path: str) -> str | None:
        real = self.real(path)
        return real if real and os.path.isfile(real) else None


def search(host: Host, version: str) -> Json:
    stamps: dict[str, Json] = {}
    others: dict[str, str] = {}
    for path in driver.roots(host):
        root = Root(host.prefix + path, stamps)
        listing = {folder: root.names(folder) for folder in _library_folders(root, host)}
        versions = {
            name.partition(".so.")[2]
            for names in listing.values()
            for name in names
            if name.startswith(("libcuda.so.", "libnvidia-ml.so.")) and name.count(".") > 2
        }
        if version in versions:
            found = {
                "root": path,
                "libraries": _libraries(root, listing, version),
                "programs": _programs(root),
                "firmware": _firmware(root, host, version),
                **_data(root),
            }
            return found | {"stamps": list(stamps.items())}
        others |= dict.fromkeys(versions, path or "/")
    if others:
        listed = ", ".join(f"{other} under {path}" for other, path in others.items())
        raise Refusal(
            f"driver/library version mismatch: the loaded module is {version}, "
            f"but the libraries are {listed}",
            "reboot or reload the module after a driver upgrade",
        )
    raise Refusal(
        f"found no libcuda.so.{version} or libnvidia-ml.so.{version} under "
        + " or ".join(path or "/" for path in driver.roots(host)),
        "install the driver's libraries, or set driver_root or library_dirs",
    )


def _library_folders(root: Root, host: Host) -> list[str]:
    folders = driver.library_folders(host)
    path = root.watch("/etc/ld.so.cache")
    if path and os.path.isfile(path):
        cache = ldcache.Cache(files.read(path))
        for name in ("libcuda.so.1", "libnvidia-ml.so.1", "libGLX_nvidia.so.0"):
            folders += [os.path.dirname(root_path) for root_path in cache.lookup(name)]
    return list(dict.fromkeys(folders))


def _libraries(root: Root, listing: dict[str, list[str]], version: str) -> list[Json]:
    found: dict[tuple[str, bool], Json] = {}
    ranked = [
        (rank, folder, name)
        for folder, names in listing.items()
        for name in names
        if (rank := _rank(name, version)) is not None
    ]
    for rank, folder, name in sorted(ranked, key=lambda row: row[0]):
        path = root.file(f"{folder}/{name}")
        stem = name.partition(".so")[0]
        # A short name that is a link belongs to whichever version it points at.
        if not path or (rank == 2 and os.path.basename(path) != name):
            continue
        try:
            with open(path, "rb") as file:
                library = elf.read(file.fileno())
        except PermissionError:
            continue
        if library and library.flags in elf.RUNS_HERE:
            soname = library.soname if library.soname and "/" not in library.soname else name
            names = {"stem": stem, "name": name, "path": path, "soname": soname}
            facts = {"flags": library.flags, "wide": library.wide, "needed": library.needed}
            found.setdefault((stem, library.wide), names | facts)
    return sorted(found.values(), key=lambda entry: not entry["wide"])


def _rank(name: str, version: str) -> int | None:
    """Lower is a surer sign that the file belongs to the loaded driver; None: it does not."""
    stem, so, suffix = name.partition(".so")
    if suffix == f".{version}" and (stem in LIBRARIES or stem.startswith(FAMILY)):
        return 0
    if so and stem in OWN_VERSIONS and suffix.count(".") <= 3:
        return 1 if suffix.count(".") == 1 else 3  # the SONAME's link picks among several
    if so and stem in LIBRARIES and suffix.count(".") <= 1:
        return 2
    return None


def _programs(root: Root) -> dict[str, str]:
    listing = {folder: root.names(folder) for folder in driver.PROGRAM_FOLDERS}
    found: dict[str, str] = {}
    for folder, names in listing.items():
        for name in PROGRAMS.keys() & set(names):
            if path := root.file(f"{folder}/{name}"):
                found.setdefault(name, path)
    return found


def _firmware(root: Root, host: Host, version: str) -> list[str]:
    release = os.uname().release
    custom = host.text("/sys/module/firmware_class/parameters/path").strip()
    places = [(Root(host.prefix, root.stamps), custom)] if custom.startswith("/") else []
    places += [(root, top + sub) for top in driver.FIRMWARE_TOPS for sub in (f"/{release}", "")]
    for where, top in places:
        folder = f"{top}/nvidia/{version}"
        paths = [where.file(f"{folder}/{n}") for n in where.names(folder) if n.startswith("gsp")]
        if any(paths):
            return [path for path in paths if path]
    return []


def _data(root: Root) -> Json:
    """Manifests, rewritten to name their library as the container's loader will find it."""
    manifests: dict[str, str] = {}
    data: dict[str, str] = {}
    for top in driver.DATA_TOPS:
        for folder in driver.DATA_FOLDERS:
            for name in root.names(f"{top}/{folder}"):
                path = root.file(f"{top}/{folder}/{name}")
                if path and name == "nvoptix.bin":
                    data.setdefault(f"{folder}/{name}", path)
                elif path and "nvidia" in name and name.endswith(".json") and folder != "nvidia":
                    root.watch(f"{top}/{folder}/{name}")
                    # Without the path, Fedora's nvidia_icd.x86_64.json and .i686.json are one.
                    if text := _portable(path):
                        manifests.setdefault(f"{folder}/{name.partition('.')[0]}.json", text)
    return {"manifests": manifests, "data": data}


def _portable(path: str) -> str:
    def shorten(table: dict[str, Json]) -> dict[str, Json]:
        table.pop("library_arch", None)
        if isinstance(table.get("library_path"), str):
            table["library_path"] = os.path.basename(table["library_path"])
        return table

    try:
        with open(path, "rb") as file:
            return json.dumps(json.loads(file.read(MAX_MANIFEST), object_hook=shorten), indent=2)
    except (OSError, ValueError, RecursionError):
        return ""

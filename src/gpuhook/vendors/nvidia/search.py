"""Search a driver root for the files that belong to the loaded driver."""

import json
import os

from ...base import elf, files, ldcache
from ...base.linux import RESOLVE_IN_ROOT, openat2
from ...host import Host
from ...model.errors import Refusal
from . import catalog
lazy from .shapes import DriverFiles, Library

MULTIARCH = f"{os.uname().machine}-linux-gnu"
LIBRARY_TOPS = (
    f"/usr/lib/{MULTIARCH}",
    "/usr/lib64",
    "/usr/lib",
    "/lib64",
    "/lib",
    "/usr/local/lib",
    "/usr/lib/i386-linux-gnu",
    "/usr/lib32",
    "/run/opengl-driver/lib",  # NixOS, which has no loader cache
    "/run/opengl-driver-32/lib",
)
LIBRARY_SUBFOLDERS = ("", "/nvidia", "/vdpau", "/xorg/modules/drivers", "/xorg/modules/extensions")
MOUNTED = ("/usr/local/nvidia/lib64", "/usr/local/nvidia/lib")  # as clouds hand a driver over
PREFIXES = ("/usr", "", "/usr/local", "/opt", "/run/current-system/sw")
MAX_MANIFEST = 1 << 20


class Root:
    """A driver root. It may be another container's root, so its links resolve inside it."""

    def __init__(self, path: str, stamps: dict[str, list[int] | None]) -> None:
        self.path = path
        self.stamps = stamps  # of all that the search has seen: a change there outdates it
        self.foreign: set[str] = set()  # the folders of other versions of the driver

    def real(self, path: str) -> str | None:
        try:
            with files.Owner() as opened:
                top = opened.own(os.open(self.path or "/", os.O_PATH))
                fd = opened.own(openat2(top, path, os.O_PATH, RESOLVE_IN_ROOT))
                return os.readlink(f"/proc/self/fd/{fd}")
        except OSError:
            return None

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

    def inside(self, real: str) -> str:
        """A path on the host, as seen from within this root."""
        return "/" + os.path.relpath(real, self.real("/"))

    def file(self, path: str) -> str | None:
        real = self.real(path)
        return real if real and os.path.isfile(real) else None

    def own_file(self, path: str) -> str | None:
        """A file whose name tells no version, unless it lies with another driver."""
        real = self.file(path)
        return real if real and os.path.dirname(self.inside(real)) not in self.foreign else None


def search(host: Host, roots: list[str], version: str) -> DriverFiles:
    stamps: dict[str, list[int] | None] = {}
    others: dict[str, str] = {}
    for path in roots:
        root = Root(host.prefix + path, stamps)
        listing = {folder: root.names(folder) for folder in _library_folders(root, host)}
        homes = _homes(root, listing)
        if ours := homes.pop(version, None):
            root.foreign = {f for folders in homes.values() for f in _beside(folders)}
            root.foreign -= {*_beside(ours), *LIBRARY_TOPS}
            for folder in (home + sub for home in ours for sub in LIBRARY_SUBFOLDERS):
                listing[folder] = root.names(folder)
            prefixes = list(dict.fromkeys([*map(_prefix, ours), *PREFIXES]))
            manifests, data = _data(root, ours, prefixes, version)
            return {
                "root": path,
                "libraries": _libraries(root, listing, version),
                "programs": _programs(root, _beside(ours), prefixes),
                "firmware": _firmware(root, host, version, prefixes),
                "manifests": manifests,
                "data": data,
                "stamps": stamps,
            }
        others |= dict.fromkeys(homes, path or "/")
    where = " or ".join(path or "/" for path in roots)
    cause = f"found no libcuda.so.{version} or libnvidia-ml.so.{version} under {where}"
    remedy = "install the driver's libraries, or set driver_root or library_dirs"
    if others:
        cause = f"driver/library version mismatch: the loaded module is {version}, but the "
        cause += "libraries are " + ", ".join(f"{v} under {path}" for v, path in others.items())
        remedy = "reboot or reload the module after a driver upgrade"
    raise Refusal(cause, remedy, "driver-files")


def _library_folders(root: Root, host: Host) -> list[str]:
    folders = list(host.settings.library_dirs)
    for top in LIBRARY_TOPS:
        folders += [top + sub for sub in LIBRARY_SUBFOLDERS]
        # Debian keeps each flavour of the driver in a folder of its own.
        folders += [f"{top}/nvidia/{name}" for name in root.names(f"{top}/nvidia")]
    folders += MOUNTED
    path = root.watch("/etc/ld.so.cache")
    if path and os.path.isfile(path):
        cache = ldcache.Cache(files.read(path))
        for name in ("libcuda.so.1", "libnvidia-ml.so.1", "libGLX_nvidia.so.0"):
            folders += [os.path.dirname(root_path) for root_path in cache.lookup(name)]
    return list(dict.fromkeys(folders))


def _homes(root: Root, listing: dict[str, list[str]]) -> dict[str, list[str]]:
    """For each version of the driver, the folders that hold it or a link to it."""
    homes: dict[str, list[str]] = {}
    for folder, names in listing.items():
        for name in names:
            if name.startswith(("libcuda.so.", "libnvidia-ml.so.")):
                real_folder, real_name = os.path.split(root.file(f"{folder}/{name}") or "")
                version = real_name.partition(".so.")[2]
                if "." in version:
                    found = homes.setdefault(version, [])
                    found += {root.inside(real_folder)}.difference(found)
                    found += {folder}.difference(found) if name == real_name else ()
    return homes


def _beside(folders: list[str]) -> list[str]:
    """Debian's programs for /usr/lib/ARCH/nvidia/FLAVOUR are in /usr/lib/nvidia/FLAVOUR."""
    return [*folders, *(folder.replace(f"/{MULTIARCH}/", "/") for folder in folders)]


def _prefix(folder: str) -> str:
    """The installation that a library folder is part of: /opt/nvidia for /opt/nvidia/lib64."""
    parts = folder.split("/")
    found = [at for at, part in enumerate(parts) if part in ("lib", "lib64", "lib32")]
    return "/".join(parts[: found[-1]]) if found else folder


def _libraries(root: Root, listing: dict[str, list[str]], version: str) -> list[Library]:
    found: dict[tuple[str, bool], Library] = {}
    ranked = [
        (rank, folder, name)
        for folder, names in listing.items()
        for name in names
        if (rank := _rank(name, version)) is not None
    ]
    for rank, folder, name in sorted(ranked, key=lambda row: row[0]):
        path = root.own_file(f"{folder}/{name}") if rank else root.file(f"{folder}/{name}")
        stem = name.partition(".so")[0]
        # A short name that is a link belongs to whichever version it points at.
        if not path or (rank == 2 and os.path.basename(path) != name):
            continue
        if library := library_at(root, path, name):
            found.setdefault((stem, library["wide"]), library)
    return sorted(found.values(), key=lambda entry: not entry["wide"])


def library_at(root: Root, path: str, name: str) -> Library | None:
    try:
        with open(path, "rb") as file:
            library = elf.read(file.fileno())
    except PermissionError:
        return None
    if not library or library.flags not in elf.RUNS_HERE:
        return None
    (home, real_name), stem = os.path.split(root.inside(path)), name.partition(".so")[0]
    return {
        "stem": stem,
        "name": real_name if real_name.startswith(f"{stem}.so") else name,
        "soname": library.soname if library.soname and "/" not in library.soname else name,
        "aliases": [f"{stem}.so"] if root.file(f"{home}/{stem}.so") == path else [],
        "path": path,
        "folder": home,
        "flags": library.flags,
        "wide": library.wide,
        "needed": library.needed,
    }


def _rank(name: str, version: str) -> int | None:
    """Lower is surer that the file belongs to the loaded driver; None: it does not."""
    stem, so, suffix = name.partition(".so")
    if suffix == f".{version}" and (stem in catalog.LIBRARIES or stem.startswith(catalog.FAMILY)):
        return 0
    if so and stem in catalog.OWN_VERSIONS and suffix.count(".") <= 3:
        return 1 if suffix.count(".") == 1 else 3  # the SONAME's link picks among several
    if so and stem in catalog.LIBRARIES and suffix.count(".") <= 1:
        return 2
    return None


def _programs(root: Root, homes: list[str], prefixes: list[str]) -> dict[str, list[str]]:
    """Each program's file on the host, and its place in the root."""
    found: dict[str, list[str]] = {}
    for folder in (*homes, *(prefix + sub for prefix in prefixes for sub in ("/bin", "/sbin"))):
        for name in sorted(catalog.PROGRAMS.keys() & set(root.names(folder))):
            if path := root.own_file(f"{folder}/{name}"):
                found.setdefault(name, [path, root.inside(path)])
    return found


def _firmware(root: Root, host: Host, version: str, prefixes: list[str]) -> list[list[str]]:
    custom = host.text("/sys/module/firmware_class/parameters/path").strip()
    customs = [(Root(host.prefix, root.stamps), custom)] if custom.startswith("/") else []
    tops = [top + sub for top in ("", *prefixes) for sub in ("/lib/firmware", "/firmware")]
    release = os.uname().release
    subs = (f"/updates/{release}", "/updates", f"/{release}", "")
    for where, top in (*customs, *((root, top + sub) for top in tops for sub in subs)):
        folder = f"{top}/nvidia/{version}"
        names = [f"{folder}/{name}" for name in where.names(folder) if name.startswith("gsp")]
        if found := [[path, name] for name in names if (path := where.file(name))]:
            return found
    return []


def _data(
    root: Root, homes: list[str], prefixes: list[str], version: str
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Manifests, rewritten to name their library as the container's loader will find it."""
    tops = [prefix + sub for prefix in prefixes for sub in ("/etc", "/share", "")]
    tops.sort(key=lambda top: top != "/etc")  # the administrator's first
    manifests: dict[str, list[str]] = {}
    for top, folder in ((top, folder) for top in tops for folder in catalog.MANIFEST_FOLDERS):
        for name in root.names(f"{top}/{folder}"):
            place = f"{top}/{folder}/{name}"
            if "nvidia" in name and (path := root.own_file(place)) and root.watch(place):
                if name.endswith(".conf"):
                    manifests.setdefault(f"{folder}/{name}", [files.text(path), place])
                elif name.endswith(".json") and (text := _portable(path)):
                    # Without the path, Fedora's nvidia_icd.x86_64.json and .i686.json are one.
                    manifests.setdefault(f"{folder}/{name.partition('.')[0]}.json", [text, place])
    data: dict[str, str] = {}
    wanted = {"nvoptix.bin", f"nvidia-application-profiles-{version}-rc"}
    for folder in (*homes, *(f"{top}/nvidia" for top in (*homes, *tops))):
        dlls = (f"wine/{name}" for name in root.names(f"{folder}/wine") if name.endswith(".dll"))
        for name in (*wanted.intersection(root.names(folder)), *dlls):
            if path := root.own_file(f"{folder}/{name}"):
                data.setdefault(f"nvidia/{name}", path)
    return manifests, data


def _portable(path: str) -> str:
    def shorten(table: dict[str, object]) -> dict[str, object]:
        table.pop("library_arch", None)
        if isinstance(library := table.get("library_path"), str):
            table["library_path"] = os.path.basename(library)
        return table

    try:
        with open(path, "rb") as file:
            return json.dumps(json.loads(file.read(MAX_MANIFEST), object_hook=shorten), indent=2)
    except OSError, ValueError, RecursionError:
        return ""

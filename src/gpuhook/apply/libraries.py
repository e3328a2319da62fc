"""What ldconfig would do for libraries that another tool has mounted: links, and the cache."""

import os

from ..base import elf, files
from ..base.ldcache import Cache, sort_key
from ..model.spec import Spec, clean
from . import loader
from .places import Places

CONF = "/etc/ld.so.conf.d/00-gpuhook-cdi.conf"
Entry = tuple[str, int, str]  # name, flags and path, as the cache has them


def register(preferred: list[str], folders: list[str], places: Places, spec: Spec) -> None:
    """Of two libraries with one name, that of the earlier folder wins.

    The `preferred` ones come first. They are the image's own, and named to its loader already.
    """
    image, cache = places.image, Cache(places.read(loader.CACHE))
    points = [os.path.split(clean(mount.destination)) for mount in spec.mounts]
    entries: list[Entry] = []
    new = []
    for folder in dict.fromkeys(map(clean, [*preferred, *folders])):
        mounted = [name for above, name in points if above == folder]
        # The cache has the image's own libraries of such a folder, which can be thousands.
        is_known = folder == image.library_folder() or cache.has_folder(folder)
        is_known &= folder not in preferred
        new += [] if is_known or folder in preferred else [folder]
        own = image.names(folder, mounted=True) if not is_known or image.is_mounted(folder) else []
        names = [*mounted, *sorted(own, key=lambda name: sort_key(os.fsencode(name)), reverse=True)]
        entries += _entries(folder, names, places, cache)
    if entries:
        places.supply(loader.CACHE, cache.merged(entries, [])[0])
    listed = (image.read(CONF, loader.MAX_CONF) or b"").decode(errors="replace").splitlines()
    if new := [folder for folder in new if folder not in listed]:
        loader.name_folders(image, CONF, [*listed, *new])


def _entries(folder: str, names: list[str], places: Places, cache: Cache) -> list[Entry]:
    image, home = places.image, places.home
    found: dict[str, Entry] = {}
    for name in (name for name in names if name.startswith(("lib", "ld-")) and ".so" in name):
        if (fd := image.open_regular(f"{folder}/{name}", mounted=True)) is None:
            continue
        with files.Descriptor(fd):
            library = elf.read(fd, only_soname=True)
        soname = library and (library.soname or name)
        if not library or not soname or soname in found or "/" in soname:
            continue
        if home and any(path.startswith(home) for path in cache.lookup(soname)):
            continue
        path = f"{folder}/{soname if _link(places, folder, soname, name) else name}"
        found[soname] = (soname, library.flags, path)
        for_builds = f"{soname.partition('.so')[0]}.so"
        if for_builds != soname and image.lstat(f"{folder}/{for_builds}"):
            found[for_builds] = (for_builds, library.flags, f"{folder}/{for_builds}")
    return list(found.values())


def _link(places: Places, folder: str, soname: str, name: str) -> bool:
    """Whether `soname` leads to `name` now. A volume is never written to."""
    place, image = f"{folder}/{soname}", places.image
    there = image.lstat(place) and image.stat(place)
    wanted = there and image.stat(f"{folder}/{name}")
    try:
        if not (there and wanted and os.path.samestat(there, wanted)):
            places.link(place, name)
    except OSError:
        return False
    return True

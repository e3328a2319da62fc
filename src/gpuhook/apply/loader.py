"""Make the container's dynamic loader find our libraries, without running ldconfig."""

import errno
import os

from ..base.ldcache import Cache
from ..model.errors import Refusal
from ..model.plan import HOME, Plan
from . import trees
from .image import Image
from .places import Places
from .target import Target

CACHE = "/etc/ld.so.cache"
CONF = "/etc/ld.so.conf"
OUR_CONF = "/etc/ld.so.conf.d/0-gpuhook.conf"  # sorts before images' own "00-" files
MAX_CACHE = 16 << 20
MAX_CONF = 1 << 20
MUSL = f"ld-musl-{os.uname().machine}"
MUSL_DEFAULTS = b"/lib\n/usr/local/lib\n/usr/lib\n"


def register(plan: Plan, target: Target, places: Places, unlinked: dict[str, OSError]) -> None:
    try:
        _update_cache(plan, target, places)
    except OSError as error:
        # The loader searches the image's library folder when the cache has no answer.
        faults = (unlinked[path] for path in plan.libraries if path in unlinked)
        if fault := next((f for f in faults if f.errno != errno.EEXIST), None):
            raise Refusal(
                f"the container's loader cannot be told of the driver: {CACHE}: "
                f"{error.strerror}, and {places.image.library_folder()}: {fault.strerror}",
                "leave one of them writable and free of volumes",
            ) from None
        plan.note("loader", f"the driver is not in {CACHE}: {error.strerror}")
    folders = dict.fromkeys(f"{places.home}/{path.partition('/')[0]}" for path in plan.libraries)
    try:
        name_folders(places.image, OUR_CONF, list(folders))
    except OSError as error:
        plan.note("loader", f"left the loader's settings alone: {error.strerror}")
    if places.image.stat(f"/lib/{MUSL}.so.1"):
        plan.note("loader", "the image has musl; the driver is for glibc and may need gcompat")


def name_folders(image: Image, conf: str, folders: list[str]) -> None:
    """For when the container runs ldconfig itself, and for musl, which has no cache."""
    listing = os.fsencode("".join(f"{folder}\n" for folder in folders))
    try:
        _survive_ldconfig(image, conf, listing)
    finally:
        _tell_musl(image, listing)


def _update_cache(plan: Plan, target: Target, places: Places) -> None:
    image = target.image
    cache = Cache(image.read(CACHE, MAX_CACHE) or b"")
    for name, purpose in plan.image_needs.items():
        if not cache.lookup(name):
            plan.note("loader", f"the image seems to lack {name}, needed for {purpose}")
    entries = [
        (path.partition("/")[2], flags, f"{places.home}/{path}")
        for path, flags in plan.libraries.items()
    ]
    merged, displaced = cache.merged(entries, places.withdrawn)
    try:
        if places.home != HOME:
            image.write(CACHE, merged)
            return
        plan.driver.files["ld.so.cache"] = merged
        places.link(CACHE, "ld.so.cache")
    except OSError as error:
        if error.errno != errno.EROFS:
            raise
        # Only here: a mount on the file would make the image's own ldconfig fail.
        trees.cover_file(target.own(image.open(CACHE, os.O_PATH)), merged, target)
    # Once the container has run ldconfig, its own cache names our mount, with a GPU or without.
    for ours, theirs in displaced.items():
        if not theirs.startswith(places.home) and image.stat(theirs):
            try:
                places.keep_link(ours.removeprefix(f"{places.home}/"), theirs)
            except OSError:  # where we cannot write, neither can ldconfig
                pass


def _survive_ldconfig(image: Image, path: str, listing: bytes) -> None:
    if image.read(path, MAX_CONF) != listing:
        image.write(path, listing)
    conf = image.read(CONF, MAX_CONF) or b""
    lines = (line.partition(b"#")[0].split() for line in conf.splitlines())
    first = next(filter(None, lines), [])
    patterns = (b"ld.so.conf.d/*.conf", b"/etc/ld.so.conf.d/*.conf", path.encode())
    if len(first) != 2 or first[0] != b"include" or first[1] not in patterns:
        line = b"include %b\n" % path.encode()
        image.write(CONF, line + conf.replace(line, b""))


def _tell_musl(image: Image, listing: bytes) -> None:
    if image.stat(f"/lib/{MUSL}.so.1"):
        # This file replaces musl's default folders.
        paths = image.read(f"/etc/{MUSL}.path", MAX_CONF) or MUSL_DEFAULTS
        ours = set(listing.splitlines())
        others = (line for line in paths.splitlines(keepends=True) if line.strip() not in ours)
        if not paths.startswith(listing):
            image.write(f"/etc/{MUSL}.path", listing + b"".join(others))

"""Make the container's dynamic loader find our libraries, without running ldconfig."""

import errno
import os

from ..base.ldcache import Cache
from ..model.errors import Refusal
from ..model.plan import Plan
from .image import Image
from .places import OURS, Places, put_link

CACHE = "/etc/ld.so.cache"
CONF = "/etc/ld.so.conf"
OUR_CONF = "/etc/ld.so.conf.d/0-gpuhook.conf"  # sorts before images' own "00-" files
MAX_CONF = 1 << 20
MUSL = f"ld-musl-{os.uname().machine}"
MUSL_DEFAULTS = b"/lib\n/usr/local/lib\n/usr/lib\n"


def register(plan: Plan, places: Places, unlinked: dict[str, OSError]) -> None:
    image = places.image
    try:
        _update_cache(plan, places)
    except OSError as error:
        # The loader searches the image's library folder when the cache has no answer.
        faults = (unlinked[path] for path in plan.libraries if path in unlinked)
        if fault := next((f for f in faults if f.errno != errno.EEXIST), None):
            raise Refusal(
                f"the container's loader cannot be told of the driver: {CACHE}: "
                f"{error.strerror}, and {image.library_folder()}: {fault.strerror}",
                "leave one of them writable and free of volumes",
            ) from None
        plan.note("loader", f"the driver is not in {CACHE}: {error.strerror}")
    folders = dict.fromkeys(f"{places.home}/{path.partition('/')[0]}\n" for path in plan.libraries)
    plan.driver.files["ld.so.conf"] = listing = "".join(folders).encode()
    try:
        _tell_musl(image, listing)
        places.link(OUR_CONF, f"{places.home}/ld.so.conf")  # so it counts only with our mount
        _include(image, OUR_CONF)
    except OSError as error:
        plan.note("loader", f"left the loader's settings alone: {error.strerror}")
    if image.stat(f"/lib/{MUSL}.so.1"):
        plan.note("loader", "the image has musl; the driver is for glibc and may need gcompat")


def name_folders(image: Image, conf: str, folders: list[str]) -> None:
    """For when the container runs ldconfig itself, and for musl, which has no cache."""
    listing = os.fsencode("".join(f"{folder}\n" for folder in folders))
    _tell_musl(image, listing)
    image.write(conf, listing)
    _include(image, conf)


def _update_cache(plan: Plan, places: Places) -> None:
    image, home = places.image, places.home
    is_free = places.is_free(CACHE)
    cache = Cache(b"" if is_free else places.read(CACHE))
    for name, purpose in plan.image_needs.items():
        if not cache.lookup(name):
            plan.note("loader", f"the image seems to lack {name}, needed for {purpose}")
    entries = [(p.partition("/")[2], flags, f"{home}/{p}") for p, flags in plan.libraries.items()]
    merged, displaced = cache.merged(entries, places.withdrawn)
    if is_free:
        plan.driver.files["ld.so.cache"] = merged
        places.link(CACHE, f"{home}/ld.so.cache")
    else:
        places.supply(CACHE, merged)
    # Once the container has run ldconfig, its own cache names our mount, with a GPU or without.
    for ours, theirs in displaced.items():
        is_ours = theirs.startswith(OURS) or image.link_at(theirs).startswith(OURS)
        if not is_ours and image.stat(theirs):
            try:
                put_link(image.folder(os.path.dirname(ours)), os.path.basename(ours), theirs)
            except OSError:  # where we cannot write, neither can ldconfig
                pass


def _include(image: Image, path: str) -> None:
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

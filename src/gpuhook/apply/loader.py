"""Make the container's dynamic loader find our libraries, without running ldconfig."""

import errno
import os

from ..base import files, linux
from ..base.ldcache import Cache
from ..model.errors import Refusal
from ..model.plan import HOME, Plan
from .image import Image
from .places import Places
from .target import Target
from .trees import SEALED

CACHE = "/etc/ld.so.cache"
CONF = "/etc/ld.so.conf"
OUR_CONF = "/etc/ld.so.conf.d/0-gpuhook.conf"  # sorts before images' own "00-" files
MAX_CACHE = 16 << 20
MAX_CONF = 1 << 20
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
    folders = dict.fromkeys(path.partition("/")[0] for path in plan.libraries)
    listing = "".join(f"{places.home}/{folder}\n" for folder in folders).encode()
    for step in (_survive_ldconfig, _tell_musl):
        try:
            step(plan, places.image, listing)
        except OSError as error:
            plan.note("loader", f"left the loader's settings alone: {error.strerror}")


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
        target.hold(spare := target.new_tmpfs())
        files.create("ld.so.cache", merged, 0o444, spare)
        copy = target.own(linux.open_tree("ld.so.cache", spare))
        linux.mount_setattr(copy, SEALED)
        linux.move_mount(copy, target.own(image.open(CACHE, os.O_PATH)))
    # Once the container has run ldconfig, its own cache names our mount, with a GPU or without.
    for ours, theirs in displaced.items():
        if not theirs.startswith(places.home) and image.stat(theirs):
            try:
                places.keep_link(ours.removeprefix(f"{places.home}/"), theirs)
            except OSError:  # where we cannot write, neither can ldconfig
                pass


def _survive_ldconfig(_plan: Plan, image: Image, listing: bytes) -> None:
    if image.read(OUR_CONF, MAX_CONF) != listing:
        image.write(OUR_CONF, listing)
    conf = image.read(CONF, MAX_CONF) or b""
    lines = (line.partition(b"#")[0].split() for line in conf.splitlines())
    first = next(filter(None, lines), [])
    patterns = (b"ld.so.conf.d/*.conf", b"/etc/ld.so.conf.d/*.conf", OUR_CONF.encode())
    if len(first) != 2 or first[0] != b"include" or first[1] not in patterns:
        image.write(CONF, b"include %b\n%b" % (OUR_CONF.encode(), conf))


def _tell_musl(plan: Plan, image: Image, listing: bytes) -> None:
    name = f"ld-musl-{os.uname().machine}"
    if image.stat(f"/lib/{name}.so.1"):
        # This file replaces musl's default folders.
        paths = image.read(f"/etc/{name}.path", MAX_CONF) or MUSL_DEFAULTS
        if not paths.startswith(listing):
            image.write(f"/etc/{name}.path", listing + paths)
        plan.note("loader", "the image has musl; the driver is for glibc and may need gcompat")

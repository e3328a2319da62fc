"""Make the container's dynamic loader find our libraries, without running ldconfig."""

import errno
import os

from .. import files, linux
from ..errors import Refusal
from ..ldcache import Cache
from ..plan import Plan
from .container import Container
from .image import Image
from .trees import SEALED

CACHE = "/etc/ld.so.cache"
CONF = "/etc/ld.so.conf"
OUR_CONF = "/etc/ld.so.conf.d/0-gpuhook.conf"  # sorts before images' own "00-" files
MAX_CACHE = 16 << 20
MAX_CONF = 1 << 20
MUSL_DEFAULTS = b"/lib\n/usr/local/lib\n/usr/lib\n"


def register(plan: Plan, container: Container, home: str) -> None:
    image = container.image
    entries = [
        (name, flags, os.path.join(home, folder, name)) for name, flags, folder in plan.libraries
    ]
    folders = list(dict.fromkeys(os.path.join(home, folder) for _, _, folder in plan.libraries))
    listing = os.fsencode("".join(folder + "\n" for folder in folders))
    try:
        _update_cache(plan, container, entries)
    except OSError as error:
        _link_into_default_folder(image, entries, error)
        plan.notes.append(f"linked the driver into a system folder, as {CACHE}: {error.strerror}")
    for step in (_survive_ldconfig, _tell_musl):
        try:
            step(plan, image, listing)
        except OSError as error:
            plan.notes.append(f"left the loader's settings alone: {error.strerror}")


def _update_cache(plan: Plan, container: Container, entries: list[tuple[str, int, str]]) -> None:
    image = container.image
    cache = Cache(image.read(CACHE, MAX_CACHE) or b"")
    for name, purpose in plan.image_needs.items():
        if not cache.lookup(name):
            plan.notes.append(f"the image seems to lack {name}, needed for {purpose}")
    if all(path in cache.lookup(name)[:2] for name, _, path in entries):
        return
    merged = cache.merged(entries)
    try:
        image.write(CACHE, merged)
    except OSError as error:
        if error.errno != errno.EROFS:
            raise
        # Only here: a mount on the file would make the image's own ldconfig fail.
        container.hold(spare := container.new_tmpfs())
        files.create("ld.so.cache", merged, 0o444, spare)
        copy = linux.open_tree("ld.so.cache", spare)
        linux.mount_setattr(copy, SEALED)
        linux.move_mount(copy, image.open(CACHE, os.O_PATH))


def _link_into_default_folder(
    image: Image, entries: list[tuple[str, int, str]], why: OSError
) -> None:
    """The loader searches its built-in folders when the cache has no answer."""
    native = entries[0][1]
    folder = image.library_folder()
    try:
        for name, flags, path in reversed(entries):  # the first of a name wins
            if flags == native:
                image.link(f"{folder}/{name}", path)
    except OSError as error:
        raise Refusal(
            f"the container's loader cannot be told of the driver: {CACHE}: {why.strerror}, "
            f"and {folder}: {error.strerror}",
            "leave one of them writable and free of volumes",
        ) from None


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
        plan.notes.append("the image has musl; the driver is built for glibc and may need gcompat")

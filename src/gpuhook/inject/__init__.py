"""The applier: carries a plan out inside a container. It knows nothing of vendors."""

import errno
import os

from .. import linux
from ..bundle import Bundle
from ..errors import Refusal
from ..plan import HOME, Plan
from . import nodes, trees
from .container import Container
from .image import FOLDER, Image

# The second serves a root that is mounted read-only, or has a volume in the way.
HOMES = (HOME, "/dev/gpuhook")
STAMP = ".gpuhook"  # tells our mount from a volume
MOUNT_POINT = FOLDER | os.O_NOFOLLOW  # a link could steer the mount over the root itself


def apply(
    plan: Plan, container: Container, bundle: Bundle, rootless: bool, privileged: bool
) -> None:
    if plan.libraries:
        from . import loader  # no imports work inside the container
    # Mounts over /proc stop a nested sandbox from mounting its own, so an unmasked one stays so.
    procfs = plan.procfs if bundle.get(list, "linux", "maskedPaths") else {}
    binds = nodes.host_nodes(plan) if rootless else {}
    sources = trees.open_sources(plan.driver)
    procfs_sources = {path: trees.open_sources(tree) for path, tree in procfs.items()}
    with container as image:
        nodes.place(plan, container, binds, privileged)
        if any(image.stat(f"{home}/{STAMP}") for home in HOMES if image.is_mounted(home)):
            return  # registered twice, say in hooks.d and in a CDI spec
        if sources:
            home, target = _find_home(image)
            linux.move_mount(tmpfs := container.new_tmpfs(), target)
            os.mknod(STAMP, 0o444, dir_fd=tmpfs)
            trees.fill(tmpfs, plan.driver, sources)
            if plan.libraries:
                loader.register(plan, container, home)
            _export(plan, image, home, tmpfs)
        for path, tree in procfs.items():
            try:
                target = linux.openat2(image.root, path[1:], FOLDER, linux.RESOLVE_NO_SYMLINKS)
            except OSError:  # no /proc, or this part of it is masked already
                continue
            linux.move_mount(tmpfs := container.new_tmpfs(), target)
            trees.fill(tmpfs, tree, procfs_sources[path])


def _find_home(image: Image) -> tuple[str, int]:
    faults = []
    for home in HOMES:
        try:
            image.folder(home)
            return home, image.open(home, MOUNT_POINT)
        except OSError as error:
            faults.append(f"{home}: {error.strerror}")
    raise Refusal(
        f"no place for the driver's files in the container ({', '.join(faults)})",
        "give it a tmpfs at /dev",
    )


def _export(plan: Plan, image: Image, home: str, tmpfs: int) -> None:
    """A hook cannot set PATH or any other variable, so links go where programs look anyway."""
    unlinked = {}
    for path, places in plan.exports.items():
        for place in places:
            try:
                if place.startswith("$LIB"):
                    place = image.library_folder() + place.removeprefix("$LIB")
                image.link(place, f"{home}/{path}")
                break
            except OSError as error:
                fault = error
        else:
            unlinked[path] = fault
    programs = [p for p, e in unlinked.items() if p.startswith("bin/") and e.errno == errno.EROFS]
    if programs and _mount_programs(image, tmpfs):
        unlinked = {path: fault for path, fault in unlinked.items() if path not in programs}
    for path, fault in unlinked.items():
        plan.notes.append(f"no link to {home}/{path} at {plan.exports[path][0]}: {fault.strerror}")


def _mount_programs(image: Image, tmpfs: int) -> bool:
    """On a read-only root, an empty folder of the usual PATH can take our programs."""
    for folder in ("/usr/local/bin", "/usr/local/sbin"):
        try:
            target = image.open(folder, MOUNT_POINT)
        except OSError:
            continue
        if not image.names(folder):
            linux.move_mount(linux.open_tree("bin", tmpfs, recursive=True), target)
            return True
    return False

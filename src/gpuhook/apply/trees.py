"""Build one of the plan's trees: a tmpfs of our own, with host files bound into it."""

import os
from stat import S_IFDIR, S_ISDIR

from ..base import files, linux
from ..model.errors import Refusal
from ..model.plan import Tree
from .image import Image
from .target import Target

SEALED = linux.MOUNT_ATTR_RDONLY | linux.MOUNT_ATTR_NOSUID | linux.MOUNT_ATTR_NODEV


def open_sources(tree: Tree, owner: files.Owner) -> dict[str, int]:
    """Take the host's files while still in the host's mount namespace."""
    try:
        sources = tree.mounts | tree.shared
        return {path: owner.own(linux.open_tree(source)) for path, source in sources.items()}
    except FileNotFoundError as error:
        cause = f"{error.filename} vanished while the container was starting"
        raise Refusal(cause, "start it again once the driver is installed") from None


def mount(tree: Tree, sources: dict[str, int], point: int, target: Target) -> int:
    """Returns its tmpfs. That is read-only from the first moment at which the container sees it."""
    tmpfs, made = target.new_tmpfs(), {""}
    for path in (*tree.files, *tree.links, *sources):
        _make_folder(tmpfs, path.rpartition("/")[0], made)
    for path, data in tree.files.items():
        files.create(path, data, 0o644, tmpfs)
    for path, link in tree.links.items():
        os.symlink(link, path, dir_fd=tmpfs)
    for path, source in sources.items():
        files.make(path, S_IFDIR | 0o755 if S_ISDIR(os.fstat(source).st_mode) else 0o444, tmpfs)
    linux.mount_setattr(tmpfs, SEALED)
    linux.move_mount(tmpfs, point)  # before Linux 6.15 nothing can be mounted on a detached one
    for path in tree.mounts:
        linux.move_mount(sources[path], tmpfs, path)
    linux.mount_setattr(tmpfs, SEALED)
    for path in tree.shared:
        linux.mount_setattr(sources[path], SEALED ^ linux.MOUNT_ATTR_RDONLY)
        linux.move_mount(sources[path], tmpfs, path)
    for place, path in tree.covers.items():
        with files.Descriptor(linux.open_tree(path, tmpfs)) as cover:
            linux.mount_setattr(cover, 0, linux.MOUNT_ATTR_RDONLY)  # entrypoints write manifests
            _cover(place, cover, target.image)
    return tmpfs


def _cover(place: str, cover: int, image: Image) -> None:
    above, name = os.path.split(place)
    in_proc = place.startswith("/proc/")  # which is a mount, and no volume
    with files.Descriptor(image.open(above, cross_mounts=in_proc)) as folder:
        while linux.umount(name, folder):  # an earlier cover
            pass
        linux.move_mount(cover, folder, name)


def _make_folder(tmpfs: int, path: str, made: set[str]) -> None:
    if path not in made:
        _make_folder(tmpfs, path.rpartition("/")[0], made)
        os.mkdir(path, 0o755, dir_fd=tmpfs)
        made.add(path)

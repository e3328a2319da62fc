"""Build one of the plan's trees: a tmpfs of our own, with host files bound into it."""

import os
from stat import S_ISDIR

from ..base import files, linux
from ..model.errors import Refusal
from ..model.plan import Tree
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


def fill(tmpfs: int, tree: Tree, sources: dict[str, int]) -> None:
    """`tmpfs` is attached already: before Linux 6.15 nothing can be mounted on a detached one."""
    made = {""}
    for path in (*tree.files, *tree.links, *sources):
        _make_folder(tmpfs, path.rpartition("/")[0], made)
    for path, data in tree.files.items():
        files.create(path, data, 0o444, tmpfs)
    for path, target in tree.links.items():
        os.symlink(target, path, dir_fd=tmpfs)
    for path, source in sources.items():
        if S_ISDIR(os.fstat(source).st_mode):
            os.mkdir(path, 0o755, dir_fd=tmpfs)
        else:
            os.mknod(path, 0o444, dir_fd=tmpfs)
        if path in tree.mounts:
            linux.move_mount(source, tmpfs, path)
    linux.mount_setattr(tmpfs, SEALED)
    for path in tree.shared:
        linux.mount_setattr(sources[path], SEALED ^ linux.MOUNT_ATTR_RDONLY)
        linux.move_mount(sources[path], tmpfs, path)


def cover_file(file: int, data: bytes, target: Target) -> None:
    """Mount a read-only file with `data` over the one that `file` holds open."""
    target.hold(spare := target.new_tmpfs())
    files.create("file", data, 0o444, spare)
    copy = target.own(linux.open_tree("file", spare))
    linux.mount_setattr(copy, SEALED)
    linux.move_mount(copy, file)


def _make_folder(tmpfs: int, path: str, made: set[str]) -> None:
    if path not in made:
        _make_folder(tmpfs, path.rpartition("/")[0], made)
        os.mkdir(path, 0o755, dir_fd=tmpfs)
        made.add(path)

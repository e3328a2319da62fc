"""An image that was committed from a GPU container, made to look as a fresh one does."""

import os
from stat import S_ISREG
lazy from collections.abc import Iterator

from ..base import files, linux
from ..model.plan import HOME
from ..model.spec import clean
from .places import OURS, aside
from .target import Target

KEPT = f"{HOME}/image"  # where release 0.2 kept the image's files, with "!" for each "/"


def mend(target: Target) -> None:
    """Call it before anything else reads the image."""
    lifted = list(_misplaced(target))
    if lifted or target.image.stat(HOME):
        try:
            target.enter()
            for end, point in lifted:
                linux.move_mount(target.own(linux.open_tree("", end)), point)
            _put_back(target)
        finally:
            target.leave()


def _misplaced(target: Target) -> Iterator[tuple[int, int]]:
    """Each file that the runtime has mounted at the end of a link, and that link."""
    image, spec = target.image, target.spec
    for mount in (mount for mount in spec.mounts if mount.is_bind):
        link = image.link_at(place := clean(mount.destination))
        name = os.path.basename(place)
        if not link or not (link.startswith(OURS) or link == aside(name) or ".so" in name):
            continue
        source = files.stat(os.path.join(spec.folder, mount.source))
        if source and S_ISREG(source.st_mode) and image.stat(place):
            end = target.own(image.open(place, os.O_PATH, cross_mounts=True))
            if os.path.samestat(os.fstat(end), source):
                yield end, target.own(image.open(place, os.O_PATH | os.O_NOFOLLOW))


def _put_back(target: Target) -> None:
    bare = target.bare_image()  # a volume may cover them
    for kept in bare.names(KEPT):
        above, name = os.path.split(place := kept.replace("!", "/"))
        if bare.link_at(place) == f"{KEPT}/{kept}" and target.image.link_at(place):
            with files.Descriptor(bare.open(above)) as folder:
                os.rename(kept, name, src_dir_fd=bare.folder(KEPT), dst_dir_fd=folder)

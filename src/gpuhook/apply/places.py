"""Our links and files in the image, under one rule: what the image has, only a mount may hide.

A free name gets a link or a file. A taken one stays the image's: its entry moves to `.NAME.own` in
the same folder, a link leads there, and we mount over that. So a package can replace the name, and
wherever the mount is absent, as in a committed image, it leads to what it did before.
"""

import errno
import os
from stat import S_ISLNK, S_ISREG

from ..base import fastjson, files, linux
from ..model.errors import Refusal
from ..model.plan import HOME, Tree
from ..model.spec import CDI_HOME
from .image import Image

# The second serves a root that is mounted read-only, or has a volume in the way.
HOMES = (HOME, "/dev/gpuhook")
OURS = tuple(f"{home}/" for home in (*HOMES, CDI_HOME))
LIST = "placed.json"  # below our mount: what the next start may take back
MAX_FILE = 16 << 20
MAX_PLACES = 8192


def aside(name: str) -> str:
    """No loader's pattern matches it."""
    return f".{name}.own"


class Places:
    """Use it before our mount covers `home`. Mounting `tree` then covers the taken names."""

    def __init__(self, image: Image, home: str, tree: Tree) -> None:
        self.image, self.home, self.tree = image, home, tree
        self.withdrawn: list[str] = []  # an earlier start's links, which are gone now

    def link(self, place: str, target: str) -> None:
        above, _, name = place.rpartition("/")
        folder = self.image.folder(above or "/")
        try:
            os.symlink(target, name, dir_fd=folder)
        except FileExistsError:
            if self.image.link_at(place) == target:
                return
            if self.is_free(place):
                put_link(folder, name, target)
            # A file of the image's that is named for this very build serves as well as ours.
            elif "." not in name.partition(".so.")[2] or not self._has_file(place):
                self._cover(place, target)

    def supply(self, place: str, data: bytes) -> None:
        """A file that entrypoints and packages write too, so it is a file and no link."""
        above, _, name = place.rpartition("/")
        info = os.fstat(folder := self.image.folder(above))
        # Whoever could have made this file in a fresh image may write over ours.
        is_open = info.st_mode & 0o022 or info.st_uid != os.fstat(self.image.root).st_uid
        try:
            files.create(name, data, mode := 0o666 if is_open else 0o644, folder)
        except FileExistsError:
            if self.is_free(place):
                self.image.write(place, data, mode)
            elif not self.holds(place, data):
                self._cover(place, data)

    def is_free(self, place: str) -> bool:
        above, _, name = place.rpartition("/")
        if not self.image.lstat(place):
            return True
        link = self.image.link_at(place)
        return link.startswith(OURS) or (
            link == aside(name) and not self.image.lstat(f"{above}/{link}")
        )

    def holds(self, place: str, data: bytes) -> bool:
        info = self.image.stat(place)
        return bool(info and info.st_size == len(data)) and self.read(place) == data

    def read(self, place: str) -> bytes:
        """What the container will find there, unless that lies in a volume."""
        above, name = os.path.split(place)
        link = self.image.link_at(place)
        ours = f"{above}/{link}" if link == aside(name) else link if link.startswith(OURS) else ""
        coming = self.tree.files.get(self.tree.covers.get(ours, ""))
        if ours and not self.image.link_at(ours):
            return coming or self.image.read(ours, MAX_FILE, mounted=True) or b""
        return coming or self.image.read(place, MAX_FILE) or b""

    def _has_file(self, place: str) -> bool:
        info = self.image.lstat(place)
        return bool(info and S_ISREG(info.st_mode) and info.st_size)

    def _cover(self, place: str, content: str | bytes) -> None:
        """With a link's target, or with a file's data."""
        above, name = os.path.split(place)
        folder = self.image.folder(above)
        with files.Descriptor(os.open(".", os.O_RDONLY, dir_fd=folder)) as lock:
            linux.flock(lock)  # containers can share a rootfs, and must not keep each other's link
            mode, link = os.lstat(name, dir_fd=folder).st_mode, self.image.link_at(place)
            if not (S_ISLNK(mode) or S_ISREG(mode)):
                raise OSError(errno.EEXIST, "the image has something else there")
            if not link and self.image.is_mounted(place):  # by its spec, which knows best
                return
            if link == aside(name) or _set_aside(folder, name):
                place = f"{above}/{aside(name)}"
        self.tree.cover(place, content)

    def renew(self, links: list[str], texts: dict[str, str]) -> None:
        """Take back what an earlier start placed and this one does not, and list what comes."""
        old_links, old_texts = self._listed()
        for place in {*old_links, *old_texts}.difference(links):
            if place not in old_texts or old_texts[place] != texts.get(place):
                self._withdraw(place, old_texts.get(place))
        ours = {p: text for p, text in texts.items() if old_texts.get(p) == text or self.is_free(p)}
        if (links, ours) != (old_links, old_texts):
            try:
                self.image.write(f"{self.home}/{LIST}", fastjson.dumps([links, ours]))
            except OSError:  # then the places cannot be written either, and each will say why
                pass

    def _listed(self) -> tuple[list[str], dict[str, str]]:
        """The list is the image's, so it can say anything."""
        try:
            links, texts = fastjson.loads(self.image.read(f"{self.home}/{LIST}", 1 << 20) or b"[]")
            words = [*links, *texts.keys(), *texts.values()]
            if len(words) <= MAX_PLACES and all(isinstance(word, str) for word in words):
                return list(links), texts
        except OSError, ValueError, TypeError, AttributeError, RecursionError, Refusal:
            pass
        return [], {}

    def _withdraw(self, place: str, text: str | None) -> None:
        """Remove our link, or our file with `text`, unless the container has changed it."""
        above, name = os.path.split(place)
        try:
            with files.Descriptor(self.image.open(above)) as folder:
                if (link := self.image.link_at(place)) == aside(name):
                    os.rename(link, name, src_dir_fd=folder, dst_dir_fd=folder)
                    self.withdrawn.append(f"{self.home}/lib/{name}")
                elif link.startswith(OURS) or (text and self.holds(place, text.encode())):
                    os.unlink(name, dir_fd=folder)
                    self.withdrawn += [place, link]
        except OSError, ValueError, Refusal:
            pass


def _set_aside(folder: int, name: str) -> bool:
    """At no moment is the name missing. False where it cannot move, as in a read-only root."""
    try:
        put_link(folder, aside(name), aside(name))
        try:
            linux.exchange(name, aside(name), folder)
        except OSError:
            os.unlink(aside(name), dir_fd=folder)
            raise
    except OSError:
        return False
    return True


def put_link(folder: int, name: str, target: str) -> None:
    """In one step, in place of whatever is there."""
    draft = f".{os.urandom(4).hex()}.tmp"
    os.symlink(target, draft, dir_fd=folder)
    try:
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError:
        files.remove(draft, folder)
        raise

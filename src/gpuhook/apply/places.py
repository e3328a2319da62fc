"""Our links and files in the image, placed so that nothing of the image's own is lost.

What stood at a link's place is kept in the folder that our mount covers, and the link leads to
that same path. With the mount it finds the driver. Without it, as in a committed image that is
run with no GPU, it finds the image's own file. A list in that folder lets the next start take
back what it no longer needs.
"""

import errno
import os
from stat import S_ISLNK, S_ISREG

from ..base import fastjson, files, linux
from ..model.errors import Refusal
from ..model.plan import HOME
from .image import Image

# The second serves a root that is mounted read-only, or has a volume in the way.
HOMES = (HOME, "/dev/gpuhook")
KEPT = "image"
LIST = "placed.json"
MAX_FILE = 1 << 20
MAX_PLACES = 8192
_OURS = tuple(f"{home}/" for home in HOMES)


class Places:
    """Use it before our mount covers `home`."""

    def __init__(self, image: Image, home: str) -> None:
        self.image = image
        self.home = home
        self.detours: dict[str, str] = {}  # links that our mount needs, where a kept file lies
        self.withdrawn: list[str] = []  # an earlier start's links, which are gone now

    def renew(self, links: list[str], defaults: dict[str, str]) -> tuple[dict[str, str], list[str]]:
        """Take back what is outdated, and list what comes.

        Returns the `defaults` to write, and those to link, where the image has a link to nothing.
        """
        old_links, old_files = self._listed()
        for place, text in old_files.items():
            if defaults.get(place) != text:
                self._attempt_withdrawal(place, text)
        taken = [p for p in defaults if self.image.link_at(p) and not self._has_file(p)]
        for place in set(old_links).difference(links := links + taken):
            self._attempt_withdrawal(place, None)
        missing = {p: text for p, text in defaults.items() if not (p in taken or self._has_file(p))}
        ours = {p: text for p, text in defaults.items() if p in missing or old_files.get(p) == text}
        if (links, ours) != (old_links, old_files):
            try:
                self.image.write(f"{self.home}/{LIST}", fastjson.dumps([links, ours]))
            except OSError:  # then the places cannot be written either, and each will say why
                pass
        return missing, taken

    def link(self, place: str, path: str) -> None:
        """Lead `place` to `path` on our mount."""
        above, _, name = place.rpartition("/")
        folder = self.image.folder(above or "/")
        try:
            os.symlink(f"{self.home}/{path}", name, dir_fd=folder)
            return
        except FileExistsError:
            pass
        with files.Descriptor(self.image.open(self.home, os.O_RDONLY | os.O_DIRECTORY)) as lock:
            linux.flock(lock)  # containers can share a rootfs, and must not keep each other's link
            self._replace(place, folder, path)

    def keep_link(self, path: str, target: str) -> None:
        """Let `path` on our mount lead to the image's `target` whenever the mount is absent."""
        above, name = os.path.split(f"{self.home}/{path}")
        put_link(self.image.folder(above), name, target)

    def _replace(self, place: str, folder: int, path: str) -> None:
        above, name = os.path.split(place)
        info = os.lstat(name, dir_fd=folder)
        present = os.readlink(name, dir_fd=folder) if S_ISLNK(info.st_mode) else ""
        target = f"{self.home}/{path}"
        if self._kept_name(present):
            target = present
        elif not present and not S_ISREG(info.st_mode):
            raise OSError(errno.EEXIST, "the image has something else there")
        elif info.st_size and not present.startswith(_OURS):  # a bind leaves an empty file
            # The image has this very build, which overlayfs would copy to keep it aside.
            same_build = not present and name.partition(".so.")[2].count(".") > 0
            if same_build or (not present and self.image.is_mounted(place)):
                return
            if self.home != HOME:
                raise OSError(errno.EEXIST, "the image has its own")
            kept = place.replace("/", "!")
            if present:
                self.keep_link(f"{KEPT}/{kept}", os.path.join(above, present))
            else:
                keep = self.image.folder(f"{HOME}/{KEPT}")
                files.remove(kept, keep)
                os.link(name, kept, src_dir_fd=folder, dst_dir_fd=keep, follow_symlinks=False)
            target = f"{HOME}/{KEPT}/{kept}"
        if target != present:
            put_link(folder, name, target)
        if kept := self._kept_name(target):
            self.detours[f"{KEPT}/{kept}"] = f"../{path}"

    def _kept_name(self, target: str) -> str:
        above, _, name = target.rpartition("/")
        return name if above == f"{self.home}/{KEPT}" and name.startswith("!") else ""

    def _has_file(self, place: str) -> bool:
        info = self.image.stat(place)
        return bool(info and info.st_size)

    def _listed(self) -> tuple[list[str], dict[str, str]]:
        """The list is the image's, so it can say anything."""
        try:
            links, texts = fastjson.loads(self.image.read(f"{self.home}/{LIST}", MAX_FILE) or b"[]")
            words = [*links, *texts.keys(), *texts.values()]
            if len(words) <= MAX_PLACES and all(isinstance(word, str) for word in words):
                return list(links), texts
        except OSError, ValueError, TypeError, AttributeError, RecursionError, Refusal:
            pass
        return [], {}

    def _attempt_withdrawal(self, place: str, text: str | None) -> None:
        """Remove our link, or our file with `text`, unless the container has changed it."""
        above, name = os.path.split(place)
        try:
            with files.Descriptor(self.image.open(above)) as folder:
                if text is not None:
                    if self.image.read(place, MAX_FILE) == text.encode():
                        os.unlink(name, dir_fd=folder)
                elif kept := self._kept_name(target := os.readlink(name, dir_fd=folder)):
                    keep = self.image.folder(f"{HOME}/{KEPT}")
                    os.rename(kept, name, src_dir_fd=keep, dst_dir_fd=folder)
                    self.withdrawn.append(f"{self.home}/lib/{name}")
                elif target.startswith(_OURS):
                    os.unlink(name, dir_fd=folder)
                    self.withdrawn += [place, target]
        except OSError, ValueError, Refusal:
            pass


def put_link(folder: int, name: str, target: str) -> None:
    """In one step, in place of whatever is there."""
    draft = f".{os.urandom(4).hex()}.tmp"
    os.symlink(target, draft, dir_fd=folder)
    try:
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError:
        files.remove(draft, folder)
        raise

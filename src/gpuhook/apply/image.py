"""The container's files. They are hostile, and may change while we work.

Each path is resolved once, by the kernel, inside the root and without crossing a mount; all
else is done on the descriptor. So no link leads to the host, or into a volume.
"""

import errno
import os
from stat import S_IFDIR, S_ISREG

from ..base import files
from ..base.linux import RESOLVE_IN_ROOT, RESOLVE_NO_XDEV, openat2
from ..model.errors import Refusal

FOLDER = os.O_PATH | os.O_DIRECTORY
MAX_NAMES = 1024


class Image:
    def __init__(self, root: int, descriptors: int, owner: files.Owner) -> None:
        """`descriptors` is this process's /proc/self/fd."""
        self.root = root
        self._own = owner.own
        self.own_mounts: dict[str, int] = {}  # the container's private tmpfs mounts, such as /dev
        self._folders: dict[str, int] = {}
        self._descriptors = descriptors

    def open(self, path: str, flags: int = FOLDER, *, cross_mounts: bool = False) -> int:
        top, _, rest = path[1:].partition("/")
        base = self.own_mounts.get("/" + top)
        resolve = RESOLVE_IN_ROOT | (0 if cross_mounts else RESOLVE_NO_XDEV)
        try:
            if base is None:
                return openat2(self.root, path, flags, resolve)
            return openat2(base, rest or ".", flags, resolve)
        except OSError as error:
            reason = "it lies in a volume" if error.errno == errno.EXDEV else error.strerror
            raise OSError(error.errno, reason, f"the container's {path}") from None

    def folder(self, path: str) -> int:
        """Open a folder, making it and its parents where they are missing. Do not close it."""
        if path not in self._folders:
            try:
                self._folders[path] = self._own(self.open(path))
            except FileNotFoundError:
                above, _, name = path.rpartition("/")
                # What is there may be a dangling link, or from another start on the same rootfs.
                files.make(name, S_IFDIR | 0o755, self.folder(above or "/"))
                self._folders[path] = self._own(self.open(path))
        return self._folders[path]

    def is_mounted(self, path: str) -> bool:
        """Whether `path` is a mount or lies in one."""
        try:
            os.close(self.open(path, os.O_PATH))
        except OSError as error:
            return error.errno == errno.EXDEV
        return False

    def stat(self, path: str, flags: int = 0) -> os.stat_result | None:
        """What the container will find at `path`, even in a volume."""
        try:
            with files.Descriptor(self.open(path, os.O_PATH | flags, cross_mounts=True)) as fd:
                return os.fstat(fd)
        except OSError:
            return None

    def lstat(self, path: str) -> os.stat_result | None:
        above, _, name = path.rpartition("/")
        if above not in self._folders:
            return self.stat(path, os.O_NOFOLLOW)
        try:
            return os.lstat(name, dir_fd=self._folders[above])
        except OSError:
            return None

    def library_folder(self) -> str:
        """Where this kind of image keeps its libraries, and its loader looks unasked."""
        multiarch = f"/lib/{os.uname().machine}-linux-gnu"
        for folder in (multiarch, "/lib64"):
            # By libc: the folder itself may be one that we, or the toolkit, once made.
            if self.stat(f"/usr{folder}/libc.so.6") or self.stat(f"{folder}/libc.so.6"):
                return f"/usr{folder}"
        return "/usr/lib"

    def open_regular(self, path: str, *, mounted: bool = False) -> int | None:
        """Open for reading only once we know that it is no FIFO or device.

        With `mounted`, it is a file that the runtime has mounted at `path` itself.
        """
        flags = os.O_PATH | (os.O_NOFOLLOW if mounted else 0)
        try:
            handle = files.Descriptor(self.open(path, flags, cross_mounts=mounted))
        except OSError as error:
            if error.errno == errno.EXDEV:
                raise
            return None
        with handle:
            if not S_ISREG(os.fstat(handle).st_mode):
                return None
            return os.open(str(handle), os.O_RDONLY | os.O_NONBLOCK, dir_fd=self._descriptors)

    def read(self, path: str, limit: int, *, mounted: bool = False) -> bytes | None:
        fd = self.open_regular(path, mounted=mounted)
        if fd is None:
            return None
        with open(fd, "rb") as file:
            size = os.fstat(fd).st_size
            if size > limit:
                cause = f"the image's {path} is larger than {limit >> 20} MiB"
                raise Refusal(cause, "rebuild the image")
            return file.read(size)

    def link_at(self, path: str) -> str:
        """Where the link at `path` leads. Empty if there is none."""
        above, _, name = path.rpartition("/")
        try:
            if above in self._folders:
                return os.readlink(name, dir_fd=self._folders[above])
            with files.Descriptor(self.open(above or "/")) as folder:
                return os.readlink(name, dir_fd=folder)
        except OSError:
            return ""

    def chmod(self, path: str, mode: int) -> None:
        with files.Descriptor(self.open(path, os.O_PATH)) as fd:
            os.chmod(str(fd), mode, dir_fd=self._descriptors)

    def names(self, path: str, *, mounted: bool = False) -> list[str]:
        try:
            folder = self.open(path, os.O_RDONLY | os.O_DIRECTORY, cross_mounts=mounted)
            with os.scandir(self._own(folder)) as entries:
                return sorted(e.name for e, _ in zip(entries, range(MAX_NAMES), strict=False))
        except OSError:
            return []

    def write(self, path: str, data: bytes, mode: int = 0o644) -> None:
        above, name = os.path.split(path)
        files.replace(name, data, mode, self.folder(above))

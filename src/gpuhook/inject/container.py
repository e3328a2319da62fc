"""Find a container's root and mount namespace, and step into them."""

import errno
import os
import sys

from .. import files, linux
from ..bundle import Bundle, clean
from ..errors import Refusal
from ..linux import RESOLVE_IN_ROOT, RESOLVE_NO_SYMLINKS, openat2, privileges
from .image import FOLDER, Image

PIN_PLACES = ("/dev/.gpuhook", "/.gpuhook")


class Container:
    """As a context manager: act in its mount namespace, creating files as its root."""

    image: Image  # once `open_image` has found it

    def __init__(self, pid: int, label: str) -> None:
        """Takes hold of all that needs more capabilities than we keep."""
        try:
            self._theirs = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
            self._top = os.open(f"/proc/{pid}/root", FOLDER)
        except FileNotFoundError:
            raise Refusal(f"the container's process {pid} has ended", "start it again") from None
        self._pid = pid
        self._label = label
        self.owner: tuple[int, int] | None = None

    def shares_our_mounts(self) -> bool:
        return os.path.samestat(os.fstat(self._theirs), os.stat("/proc/self/ns/mnt"))

    def confine(self) -> None:
        if os.geteuid():  # a rootless runtime that no engine has put in a user namespace
            with files.Descriptor(os.open(f"/proc/{self._pid}/ns/user", os.O_RDONLY)) as users:
                linux.setns(users, linux.CLONE_NEWUSER)
            linux.unshare(linux.CLONE_NEWNS)
        self.owner = _root_user(self._pid)
        self._ours = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        self._our_root = os.open("/", FOLDER)
        self._descriptors = os.open("/proc/self/fd", FOLDER)
        privileges.confine(as_other_user=self.owner is not None)

    def open_image(self, bundle: Bundle) -> bool:
        """False under a VM runtime, whose process has not mounted the container's root."""
        try:
            root = openat2(self._top, bundle.rootfs(), FOLDER, RESOLVE_IN_ROOT)
        except FileNotFoundError:
            return False
        self.image = Image(root, self._descriptors)
        places = [clean(mount.get("destination")) for mount in bundle.mounts]
        if places and not any(self.image.is_mounted(place) for place in places):
            return False
        self.image.own_mounts = _own_mounts(root, bundle)
        return True

    def __enter__(self) -> Image:
        linux.setns(self._theirs, linux.CLONE_NEWNS)
        # A stray import must fail, and not load the container's code.
        self._finders, sys.meta_path = sys.meta_path, []
        self._umask = os.umask(0)
        if self.owner:  # the host's root has no id in their file systems: EOVERFLOW
            privileges.set_file_owner(*self.owner)
        return self.image

    def __exit__(self, *_: object) -> None:
        if self.owner:
            privileges.set_file_owner(os.geteuid(), os.getegid())
        linux.setns(self._ours, linux.CLONE_NEWNS)
        os.fchdir(self._our_root)
        os.chroot(".")
        os.umask(self._umask)
        sys.meta_path = self._finders

    def new_tmpfs(self) -> int:
        """With the container's SELinux label, so that it may use what we put there."""
        if self._label:
            try:
                return linux.fsmount("tmpfs", {"mode": "755", "context": self._label})
            except OSError as error:
                # SELinux is off. A confined hook may not look in /sys/fs/selinux to find out.
                if error.errno != errno.EINVAL:
                    raise
        return linux.fsmount("tmpfs", {"mode": "755"})

    def hold(self, mount: int) -> None:
        """Attach `mount` out of the way, so that parts of it can be bound. Call from inside."""
        for place in PIN_PLACES:
            above, name = os.path.split(place)
            try:
                folder = self.image.open(above)
                try:
                    os.mkdir(name, 0o500, dir_fd=folder)
                except FileExistsError:
                    pass
                linux.move_mount(mount, openat2(folder, name, FOLDER, RESOLVE_NO_SYMLINKS))
                return
            except OSError as error:
                fault = error
        raise Refusal(
            f"cannot make {' or '.join(PIN_PLACES)} in the container: {fault.strerror}",
            "give it a tmpfs at /dev",
        )


def _own_mounts(root: int, bundle: Bundle) -> dict[str, int]:
    """The tmpfs mounts that the runtime made for this container alone."""
    fresh = {clean(m.get("destination")) for m in bundle.mounts if m.get("type") == "tmpfs"}
    # A link in the image can steer a volume on top of one of them.
    volumes = set()
    for mount in bundle.mounts:
        if {"bind", "rbind"} & {mount.get("type"), *(mount.get("options") or ())}:
            source = os.path.join(os.path.dirname(bundle.path), mount.get("source") or "")
            volumes.add((files.stamp(source) or [0])[0])
    found = {}
    for path in fresh & {"/dev", "/run", "/tmp"}:
        try:
            fd = openat2(root, path[1:], FOLDER, RESOLVE_NO_SYMLINKS)
        except OSError:
            continue
        if os.fstat(fd).st_dev not in volumes:
            found[path] = fd
    return found


def _root_user(pid: int) -> tuple[int, int] | None:
    """Our ids for the container's root, if it has a user namespace of its own."""
    if os.path.samefile(f"/proc/{pid}/ns/user", "/proc/self/ns/user"):
        return None
    maps = (files.text(f"/proc/{pid}/{name}").splitlines() for name in ("uid_map", "gid_map"))
    uid, gid = (min([int(n) for n in line.split()] for line in lines)[1] for lines in maps)
    return uid, gid

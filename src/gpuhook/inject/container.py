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

    def __init__(self, pid: int, root: int, label: str = "") -> None:
        self.image = Image(root)
        self.owner = _root_user(pid)
        self._label = label
        self._theirs = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
        self._ours = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        self._our_root = os.open("/", FOLDER)

    def __enter__(self) -> Image:
        # A stray import must fail, and not load the container's code.
        self._finders, sys.meta_path = sys.meta_path, []
        self._umask = os.umask(0)
        linux.setns(self._theirs, linux.CLONE_NEWNS)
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
        """Keep `mount` alive, out of the way, for as long as the container. Call from inside."""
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


def of_new(pid: int, inside: bool, bundle: Bundle) -> Container | None:
    """The container whose root the runtime has mounted but not yet entered.

    None under a VM runtime, whose pid is that of a process on the host.
    """
    try:
        shared = os.path.samefile(f"/proc/{pid}/ns/mnt", "/proc/self/ns/mnt")
        top = os.open(f"/proc/{pid}/root", FOLDER)
    except FileNotFoundError:
        raise Refusal(f"the container's process {pid} has ended", "start it again") from None
    if shared and not inside:
        if bundle.has_namespace("mount"):
            return None
        raise Refusal("the container has no mount namespace", "add one to linux.namespaces")
    try:
        root = openat2(top, bundle.rootfs(), FOLDER, RESOLVE_IN_ROOT)
    except FileNotFoundError:
        return None
    if os.geteuid():  # a rootless runtime that no engine has put in a user namespace
        linux.setns(os.open(f"/proc/{pid}/ns/user", os.O_RDONLY), linux.CLONE_NEWUSER)
        linux.unshare(linux.CLONE_NEWNS)
    container = Container(pid, root, bundle.get(str, "linux", "mountLabel"))
    places = [clean(mount.get("destination")) for mount in bundle.mounts]
    if places and not any(container.image.is_mounted(place) for place in places):
        return None
    container.image.own_mounts = _own_mounts(root, bundle)
    return container


def of_running(pid: int, own_dev: int | None) -> Container:
    """`own_dev` is the st_dev of the tmpfs that it had at /dev when it started."""
    container = Container(pid, os.open(f"/proc/{pid}/root", FOLDER))
    if own_dev is not None:
        dev = openat2(container.image.root, "dev", FOLDER, RESOLVE_NO_SYMLINKS)
        if os.fstat(dev).st_dev == own_dev:
            container.image.own_mounts["/dev"] = dev
    return container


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

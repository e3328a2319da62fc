"""The container that we work on: its process, root, namespaces and cgroup."""

import errno
import os
import sys
from stat import S_IFDIR

from ..base import files, linux
from ..base.linux import RESOLVE_IN_ROOT, RESOLVE_NO_SYMLINKS, openat2, privileges
from ..model.errors import Refusal
from ..model.spec import Spec, clean
from .cgroup.group import of_container
from .image import FOLDER, Image

SPARE_PLACES = ("/dev/.gpuhook", "/.gpuhook")


class Target(files.Owner):
    """Owns every descriptor that applying opens."""

    is_running = False  # or else it is being created
    image: Image  # once `open_image` has found it

    def __init__(self, pid: int, name: str, spec: Spec, *, inside: bool, rootless: bool) -> None:
        """Takes hold of all that needs more capabilities than we keep."""
        super().__init__()
        self.pid, self.spec, self.rootless = pid, spec, rootless
        self._spares: list[tuple[str, int]] = []
        self.inside = inside  # at createContainer
        try:
            self._theirs = self.own(os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY))
            self._top = self.own(os.open(f"/proc/{pid}/root", FOLDER))
        except FileNotFoundError:
            raise Refusal(f"the container's process {pid} has ended", "start it again") from None
        self._is_apart = inside or not os.path.samefile(f"/proc/{pid}/ns/mnt", "/proc/self/ns/mnt")
        if not self._is_apart and "mount" not in spec.namespaces:
            raise Refusal("the container has no mount namespace", "add one to linux.namespaces")
        # A rootless engine has no device cgroup.
        self.cgroup = None if rootless else of_container(pid, name, spec, inside=inside)
        # Such a user's runtime has not been put in a user namespace by an engine.
        if os.geteuid() and self._is_apart and not inside:
            os.setns(self.own(os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)), os.CLONE_NEWUSER)
            os.unshare(os.CLONE_NEWNS)
        self.root_user = _root_user(pid)
        self._ours = self.own(os.open("/proc/self/ns/mnt", os.O_RDONLY))
        self._our_root = self.own(os.open("/", FOLDER))
        self._descriptors = self.own(os.open("/proc/self/fd", FOLDER))

    def confine(self) -> None:
        privileges.confine(as_other_user=self.root_user is not None)

    def open_image(self) -> bool:
        """False under a VM runtime, whose process has not mounted the container's root."""
        if not self._is_apart:
            return False
        try:
            path = "/" if self.is_running else self.spec.rootfs()
            root = self.own(openat2(self._top, path, FOLDER, RESOLVE_IN_ROOT))
        except FileNotFoundError:
            return False
        self.image = Image(root, self._descriptors, self)
        places = [clean(mount.destination) for mount in self.spec.mounts]
        if places and not any(self.image.is_mounted(place) for place in places):
            return False
        self.image.own_mounts = self._own_mounts()
        return True

    def bare_image(self) -> Image:
        """Without the mounts in it. Call from inside."""
        return Image(self.own(linux.open_tree("", self.image.root)), self._descriptors, self)

    def hosts_image(self) -> Image:
        return Image(self.own(os.open(self.spec.rootfs(), FOLDER)), self._descriptors, self)

    def enter(self) -> None:
        """Act in its mount namespace, creating files as its root."""
        # A stray import must fail, and not load the container's code.
        self._finders, sys.meta_path = sys.meta_path, []
        self._umask = os.umask(0)
        os.setns(self._theirs, os.CLONE_NEWNS)
        if self.root_user:  # the host's root has no id in their file systems: EOVERFLOW
            privileges.set_file_owner(*self.root_user)

    def leave(self) -> None:
        while self.is_running and self._spares:  # else each change would leave one more
            linux.umount(*self._spares.pop())
        if self.root_user:
            privileges.set_file_owner(os.geteuid(), os.getegid())
        os.setns(self._ours, os.CLONE_NEWNS)
        os.fchdir(self._our_root)
        os.chroot(".")
        os.umask(self._umask)
        sys.meta_path = self._finders

    def _own_mounts(self) -> dict[str, int]:
        """The tmpfs mounts that the runtime made for this container alone."""
        spec, found = self.spec, {}
        fresh = {clean(mount.destination) for mount in spec.mounts if mount.kind == "tmpfs"}
        # A link in the image can steer a volume on top of one of them.
        sources = (os.path.join(spec.folder, m.source) for m in spec.mounts if m.is_bind)
        volumes = {(files.stamp(source) or [0])[0] for source in sources}
        for path in fresh & {"/dev", "/run", "/tmp"}:
            try:
                fd = self.own(openat2(self.image.root, path[1:], FOLDER, RESOLVE_NO_SYMLINKS))
            except OSError:
                continue
            if os.fstat(fd).st_dev not in volumes:
                found[path] = fd
        return found

    def new_tmpfs(self) -> int:
        """With the container's SELinux label, so that it may use what we put there."""
        if label := self.spec.mount_label:
            try:
                return self.own(linux.fsmount("tmpfs", {"mode": "755", "context": label}))
            except OSError as error:
                # SELinux is off. A confined hook may not look in /sys/fs/selinux to find out.
                if error.errno != errno.EINVAL:
                    raise
        return self.own(linux.fsmount("tmpfs", {"mode": "755"}))

    def spare_point(self) -> int:
        """Where a mount is out of the way, so that parts of it can be bound. Call from inside."""
        for place in SPARE_PLACES:
            above, name = os.path.split(place)
            try:
                folder = self.own(self.image.open(above))
                files.make(name, S_IFDIR | 0o500, folder)
                point = self.own(openat2(folder, name, FOLDER, RESOLVE_NO_SYMLINKS))
                self._spares.append((name, folder))
                return point
            except OSError as error:
                fault = error
        cause = f"cannot make {' or '.join(SPARE_PLACES)} in the container: {fault.strerror}"
        raise Refusal(cause, "give it a tmpfs at /dev")


def _root_user(pid: int) -> tuple[int, int] | None:
    """Our ids for the container's root, if it has a user namespace of its own."""
    if os.path.samefile(f"/proc/{pid}/ns/user", "/proc/self/ns/user"):
        return None
    maps = (files.text(f"/proc/{pid}/{name}").splitlines() for name in ("uid_map", "gid_map"))
    uid, gid = (min([int(n) for n in line.split()] for line in lines)[1] for lines in maps)
    return uid, gid

"""Put the plan's device nodes in the container's /dev."""

import errno
import os
from stat import S_IFCHR

from ..base import files, linux
from ..model.errors import Refusal
from ..model.plan import Plan
from .image import Image
from .target import Target

# The cgroup decides who opens a device. These copies are the container's alone.
MODE = S_IFCHR | 0o666
BY_PATH = "/dev/dri/by-path"


def host_nodes(plan: Plan, target: Target) -> dict[str, int]:
    """Binds of the host's own nodes, for a rootless engine, which cannot make any."""
    mounts = {}
    for path, numbers in list(plan.nodes.items()):
        for root in plan.device_roots:
            if files.device(files.stat(root + path)) == numbers:
                needed = os.R_OK if path in plan.read_only_nodes else os.R_OK | os.W_OK
                if not os.access(root + path, needed):
                    cause = f"this user may not open {root}{path}"
                    raise Refusal(cause, "join its group, and run with --group-add keep-groups")
                mounts[path] = target.own(linux.open_tree(os.path.realpath(root + path)))
                break
        else:
            if path in plan.optional_nodes:
                plan.note("node", f"{path} is skipped: the host has none")
                del plan.nodes[path]
                continue
            cause = f"a rootless container needs {path} on the host, and it is missing or stale"
            mode = 444 if path in plan.read_only_nodes else 666
            mknod = "mknod -m {} {} c {} {}".format(mode, path, *numbers)
            raise Refusal(cause, f"as root, run `gpuhook watch --once`, or: {mknod}")
    return mounts


def add(plan: Plan, target: Target, binds: dict[str, int], *, lenient: bool) -> None:
    """`lenient` is for a privileged container, whose driver libraries make their own nodes."""
    image = target.image
    spare = None
    for path, numbers in plan.nodes.items():
        above, name = os.path.split(path)
        present = image.stat(path)
        right = files.device(present) == numbers
        try:
            folder = image.folder(above)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            if not right:
                _missing_in_volume(plan, path, lenient=lenient)
            continue
        # A node that the engine bound from the host has the host's mode and label.
        is_copy = present and (present.st_mode, present.st_dev) == (MODE, os.fstat(folder).st_dev)
        if right and (is_copy or target.is_running):
            continue
        if path not in binds and not target.root_user and _make(folder, name, numbers):
            continue
        if path not in binds:
            # Nodes do not work on a /dev that was mounted in a user namespace.
            if spare is None:
                linux.move_mount(spare := target.new_tmpfs(), target.spare_point())
            os.mknod(copy := path.replace("/", "!"), MODE, os.makedev(*numbers), dir_fd=spare)
            # Closed at once: a plan can have thousands of nodes.
            with files.Descriptor(linux.open_tree(copy, spare)) as mount:
                _bind(mount, folder, name)
        else:
            _bind(binds[path], folder, name)
    _link(plan, image)


def remove(paths: list[str], image: Image) -> None:
    """With the links that then lead nowhere. A node in a volume stays, and the cgroup denies it."""
    links = (f"{BY_PATH}/{name}" for name in image.names(BY_PATH))
    names = {f"../{os.path.basename(path)}" for path in paths}
    for path in (*paths, *(link for link in links if image.link_at(link) in names)):
        above, name = os.path.split(path)
        try:
            with files.Descriptor(image.open(above)) as folder:
                while linux.umount(name, folder):
                    pass
                files.remove(name, folder)
        except OSError:
            pass


def _missing_in_volume(plan: Plan, path: str, *, lenient: bool) -> None:
    cause = f"{path} is missing from the volume that covers {os.path.dirname(path)}"
    if not lenient and path not in plan.optional_nodes:
        raise Refusal(cause, "remove that mount, or create the node on the host")
    plan.note("node", cause)


def _make(folder: int, name: str, numbers: tuple[int, int]) -> bool:
    """False where something is mounted at `name`, and can only be covered."""
    try:
        files.remove(name, folder)
    except OSError as error:
        if error.errno == errno.EBUSY:
            return False
        raise
    os.mknod(name, MODE, os.makedev(*numbers), dir_fd=folder)
    return True


def _bind(mount: int, folder: int, name: str) -> None:
    files.make(name, 0o644, folder)
    linux.mount_setattr(mount, linux.MOUNT_ATTR_NOSUID | linux.MOUNT_ATTR_NOEXEC)
    with files.Descriptor(linux.openat2(folder, name, os.O_PATH, linux.RESOLVE_NO_SYMLINKS)) as fd:
        linux.move_mount(mount, fd)


def _link(plan: Plan, image: Image) -> None:
    for path, target in plan.node_links.items():
        try:
            above, name = os.path.split(path)
            files.remove(name, folder := image.folder(above))
            os.symlink(target, name, dir_fd=folder)
        except OSError as error:
            plan.note("node", f"no link at {path}: {error.strerror}")

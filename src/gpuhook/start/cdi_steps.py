"""What each subcommand of gpuhook-cdi-hook does to the container in whose mounts it runs.

Where our own hook has served that container, what it has put there stays.
"""

import errno
import os

from ..apply import committed, driver, libraries, loader, trees
from ..apply.image import Image
from ..apply.places import Places, put_link
from ..apply.target import Target
from ..base import deadline, files, linux
from ..model.errors import Refusal, printable, quoted
from ..model.plan import Tree
from ..model.spec import Spec, clean
from ..model.step import Step
from ..oci import stderr
from ..oci.bundle import State
from ..vendors import NVIDIA
from ..vendors.nvidia import catalog
lazy from ..host import Host, records
lazy from ..vendors.nvidia import compat

COMPAT_CONF = "/etc/ld.so.conf.d/00-compat-gpuhook.conf"
DONE = ".gpuhook-cdi"  # where this is, the packages' launchers start no interpreter
REMEDY = "correct the CDI spec"


def is_served() -> bool:
    return bool(records.of(linux.parent("self"), Host.current().store))


def run(calls: list[Step], state: State, spec: Spec, *, are_all: bool) -> None:
    """`are_all`: the container has no hook at this stage beside these."""
    deadline.arm()
    stderr.borrow(state)
    os.umask(0o022)
    if os.path.realpath(spec.rootfs()) == "/":
        raise Refusal("the container's root is the host's", "give it one of its own")
    pid = int(os.readlink("/proc/self"))
    with Target(pid, state.id or "", spec, inside=True, rootless=True) as target:
        target.confine()
        os.stat(spec.rootfs())  # to name it, if it is missing
        target.open_image()
        committed.mend(target)
        places = Places(target.image, driver.present_at(target.image), Tree())
        for call in calls:
            try:
                STEPS[call.command](call, places, spec)
            except OSError as error:
                cause = f"{call.command} cannot write {error.filename}: {error.strerror}"
                remedy = "leave that place free of volumes and dangling links"
                if error.errno == errno.EROFS:
                    cause = f"{call.command} finds the container's root read-only already"
                    remedy = "use runc or a newer crun, or gpuhook's own CDI spec"
                raise Refusal(cause, remedy) from None
        if places.tree.covers:
            trees.mount(places.tree, {}, target.spare_point(), target)
        if are_all and (dev := target.image.own_mounts.get("/dev")):
            put_link(dev, DONE, spec.rootfs())


def _create_symlinks(call: Step, places: Places, spec: Spec) -> None:
    image, home = places.image, places.home
    for link in call.each("link"):
        if link.count("::") != 1:
            raise Refusal(f"--link {quoted(link)} is not TARGET::LINK", REMEDY)
        to, place = link.partition("::")[0], clean(link.partition("::")[2])
        try:
            if not (home and image.stat(place)):
                places.link(place, to)
        except OSError as error:
            if error.errno == errno.EROFS:
                raise
            if error.errno != errno.EXDEV:
                cause = f"cannot make the link {quoted(place)}: {error.strerror}"
                raise Refusal(cause, "leave that place writable, and free of folders") from None
            os.write(2, f"gpuhook: {printable(place)} is skipped: it is in a volume\n".encode())


def _update_ldcache(call: Step, places: Places, spec: Spec) -> None:
    compat = (places.image.read(COMPAT_CONF, loader.MAX_CONF) or b"").decode(errors="replace")
    libraries.register(compat.splitlines()[:1], call.each("folder"), places, spec)


def _enable_cuda_compat(call: Step, places: Places, spec: Spec) -> None:
    """The choice is left in a file, for update-ldcache and for the container's own ldconfig."""
    image, folder = places.image, call.last("cuda-compat-container-root") or catalog.COMPAT
    version, cuda = call.last("host-driver-version"), call.last("host-cuda-version")
    if not (version or cuda) or places.home or not image.names(folder):
        return
    host = Host.current(in_containers_user_namespace="user" in spec.namespaces)
    host.read_settings(checked=True)
    if compat.wins(image, folder, version, cuda, _minors(places.image), host):
        loader.name_folders(image, COMPAT_CONF, [clean(folder)])
    elif image.stat(COMPAT_CONF):  # from a start on another driver
        files.remove(os.path.basename(COMPAT_CONF), image.folder(os.path.dirname(COMPAT_CONF)))


def _disable_device_node_modification(_call: Step, places: Places, spec: Spec) -> None:
    if (fd := places.image.open_regular(catalog.PARAMS, mounted=True)) is not None:
        params = os.read(fd, loader.MAX_CONF).decode(errors="replace")
        if (changed := catalog.without_node_making(params)) != params:
            places.tree.cover(catalog.PARAMS, changed.encode())


def _update_application_profile(_call: Step, places: Places, spec: Spec) -> None:
    if (minors := _minors(places.image)) and not places.home:
        places.supply(catalog.PROFILE, catalog.profile(minors).encode())


def _minors(image: Image) -> set[int]:
    names = (name for name in image.names("/dev", mounted=True) if name.startswith("nvidia"))
    found = (files.device(image.stat(f"/dev/{name}")) for name in names)
    return {pair[1] for pair in found if pair and NVIDIA.may_own(*pair)}


def _chmod(call: Step, places: Places, spec: Spec) -> None:
    mode = call.last("mode").strip()
    if not mode or mode.strip("01234567") or not all(map(str.strip, call.each("path"))):
        raise Refusal(f"chmod needs paths and an octal --mode, not {quoted(mode)}", REMEDY)
    for path in call.each("path"):
        try:
            places.image.chmod(clean(path), int(mode, 8) & 0o777)
        except OSError:  # missing, or in a volume such as the host's /dev
            pass


STEPS = {
    "create-symlinks": _create_symlinks,
    "update-ldcache": _update_ldcache,
    "enable-cuda-compat": _enable_cuda_compat,
    "disable-device-node-modification": _disable_device_node_modification,
    "update-application-profile": _update_application_profile,
    "chmod": _chmod,
}

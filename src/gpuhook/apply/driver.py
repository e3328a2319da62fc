"""Bring the driver's files into the container: our one mount, and the ways that lead to it."""

import errno
import os
lazy from collections.abc import Callable

from ..base import linux
from ..model.errors import Refusal
from ..model.plan import LIB, LIB32, Plan, Tree
from ..model.spec import CDI_HOME
from . import loader, trees
from .image import FOLDER, Image
from .places import HOMES, Places
from .target import Target

STAMP = ".gpuhook"  # tells our mount from a volume
MOUNT_POINT = FOLDER | os.O_NOFOLLOW  # a link could steer the mount over the root itself


def present_at(image: Image) -> str:
    """Where our mount is, if our hook has served this container already."""
    found = (home for home in HOMES if image.is_mounted(home) and image.stat(f"{home}/{STAMP}"))
    return next(found, "")


def add(plan: Plan, target: Target, sources: dict[str, int]) -> None:
    image = target.image
    home, mount_point = _find_home(image)
    # All work on the image comes first: once mounted, our tree hides what the image keeps there.
    places, exports = Places(image, home, plan.driver), _exports(plan, image)
    places.renew([place for wanted in exports.values() for place in wanted], plan.texts)
    faults = supply(places, plan)
    unlinked = _link(places, exports)
    if plan.libraries:
        loader.register(plan, places, unlinked)
    plan.driver.files[STAMP] = b""
    tmpfs = trees.mount(plan.driver, sources, target.own(mount_point), target)
    programs = [path for path, e in unlinked.items() if e.errno == errno.EROFS and "bin/" in path]
    if programs and _mount_programs(target, tmpfs):
        unlinked = {path: fault for path, fault in unlinked.items() if path not in programs}
    _note(plan, faults | {exports[path][0]: fault for path, fault in unlinked.items()})


def renew_texts(plan: Plan, home: str, target: Target) -> None:
    """For a running container that has the driver. One of them names its GPUs."""
    supply(places := Places(target.image, home, Tree()), plan)
    if places.tree.covers:
        trees.mount(places.tree, {}, target.spare_point(), target)


def add_without_mounts(plan: Plan, image: Image) -> None:
    """For a sandbox such as gVisor, where our CDI spec mounts the files. Taken names stay so."""
    places, links = Places(image, CDI_HOME, Tree()), plan.driver.links

    def end(path: str) -> str:
        return end(os.path.join(os.path.dirname(path), links[path])) if path in links else path

    for path, wanted in _exports(plan, image).items():
        for place in filter(places.is_free, wanted if end(path).startswith("/") else ()):
            _attempt(places.link, place, end(path))
    for place in filter(places.is_free, plan.texts):
        _attempt(places.supply, place, plan.texts[place].encode())


def _exports(plan: Plan, image: Image) -> dict[str, list[str]]:
    wide, narrow = image.library_folder(), "/usr/lib32"
    if wide.endswith("-linux-gnu") or not image.stat(narrow):
        narrow = "/usr/lib" if wide == "/usr/lib64" else "/usr/lib/i386-linux-gnu"
    return {
        path: list(dict.fromkeys(p.replace(LIB, wide, 1).replace(LIB32, narrow, 1) for p in wanted))
        for path, wanted in plan.exports.items()
    }


def _find_home(image: Image) -> tuple[str, int]:
    faults = []
    for home in HOMES:
        try:
            image.folder(home)
            return home, image.open(home, MOUNT_POINT)
        except OSError as error:
            faults.append(f"{home}: {error.strerror}")
    cause = f"no place for the driver's files in the container ({', '.join(faults)})"
    raise Refusal(cause, "give it a tmpfs at /dev")


def supply(places: Places, plan: Plan) -> dict[str, OSError]:
    """Returns the places that could not be written."""
    texts = {p: text for p, text in plan.stand_ins.items() if not places.is_free(p)} | plan.texts
    tried = {place: _attempt(places.supply, place, text.encode()) for place, text in texts.items()}
    return {place: fault for place, fault in tried.items() if fault}


def _link(places: Places, exports: dict[str, list[str]]) -> dict[str, OSError]:
    """A hook cannot set PATH or any other variable, so links go where programs look anyway.

    Returns the paths that no link leads to.
    """
    unlinked = {}
    for path, wanted in exports.items():
        to = f"{places.home}/{path}"
        faults = [fault for place in wanted if (fault := _attempt(places.link, place, to))]
        if len(faults) == len(wanted) and (
            not path.startswith("bin/") or _attempt(places.link, f"/usr/local/s{path}", to)
        ):
            unlinked[path] = faults[0]
    return unlinked


def _attempt[T](step: Callable[[str, T], None], place: str, content: T) -> OSError | None:
    try:
        step(place, content)
    except OSError as error:
        return error
    return None


def _mount_programs(target: Target, tmpfs: int) -> bool:
    """On a read-only root, an empty folder of the usual PATH can take our programs."""
    for folder in ("/usr/local/bin", "/usr/local/sbin"):
        try:
            place = target.own(target.image.open(folder, MOUNT_POINT))
        except OSError:
            continue
        if not target.image.names(folder):
            linux.move_mount(target.own(linux.open_tree("bin", tmpfs, recursive=True)), place)
            return True
    return False


def _note(plan: Plan, faults: dict[str, OSError]) -> None:
    """One line for each cause: a read-only root fails a hundred places alike."""
    by_cause: dict[str | None, list[str]] = {}
    for place, fault in faults.items():
        by_cause.setdefault(fault.strerror, []).append(place)
    for cause, (first, *others) in by_cause.items():
        more = f", and {len(others)} more places" if others else ""
        plan.note("place", f"could not supply {first}: {cause}{more}")

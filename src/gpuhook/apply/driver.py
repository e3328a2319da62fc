"""Bring the driver's files into the container: our one mount, and the ways that lead to it."""

import errno
import os

from ..base import linux
from ..model.errors import Refusal
from ..model.plan import LIB, Plan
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
    target.own(mount_point)
    # All work on the image comes first: once mounted, our tree hides what the image keeps there.
    places = Places(image, home)
    folder = image.library_folder()
    exports = {
        path: list(dict.fromkeys(place.replace(LIB, folder, 1) for place in wanted))
        for path, wanted in plan.exports.items()
    }
    missing, taken = places.renew([p for wanted in exports.values() for p in wanted], plan.defaults)
    for place in taken:
        plan.driver.files[f"manifests{place}"] = plan.defaults[place].encode()
        exports[f"manifests{place}"] = [place]
    faults = _write(image, missing | plan.overrides)
    unlinked = _link(places, exports)
    if plan.libraries:
        loader.register(plan, target, places, unlinked)
    plan.driver.links |= places.detours

    linux.move_mount(tmpfs := target.new_tmpfs(), mount_point)
    os.mknod(STAMP, 0o444, dir_fd=tmpfs)
    trees.fill(tmpfs, plan.driver, sources)
    programs = [path for path, e in unlinked.items() if e.errno == errno.EROFS and "bin/" in path]
    if programs and _mount_programs(target, tmpfs):
        unlinked = {path: fault for path, fault in unlinked.items() if path not in programs}
    _note(plan, faults | {exports[path][0]: fault for path, fault in unlinked.items()})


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


def _write(image: Image, texts: dict[str, str]) -> dict[str, OSError]:
    faults = {}
    for place, text in texts.items():
        try:
            above = os.fstat(image.folder(os.path.dirname(place)))
            # Whoever could have made this file in a fresh image may write over ours.
            open_to_users = above.st_mode & 0o022 or above.st_uid != os.fstat(image.root).st_uid
            image.write(place, text.encode(), 0o666 if open_to_users else 0o644)
        except OSError as error:
            faults[place] = error
    return faults


def _link(places: Places, exports: dict[str, list[str]]) -> dict[str, OSError]:
    """A hook cannot set PATH or any other variable, so links go where programs look anyway.

    Returns the paths that no link leads to.
    """
    unlinked = {}
    for path, wanted in exports.items():
        faults = [fault for place in wanted if (fault := _try_link(places, place, path))]
        if len(faults) == len(wanted) and (
            not path.startswith("bin/") or _try_link(places, f"/usr/local/s{path}", path)
        ):
            unlinked[path] = faults[0]
    return unlinked


def _try_link(places: Places, place: str, path: str) -> OSError | None:
    try:
        places.link(place, path)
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

"""When a library of the container's own wins over the host's. Nothing is mounted from the image.

That is one that its spec mounts by hand, or CUDA's forward-compatibility build. An older such
build gives CUDA error 803; a newer one on a GPU or branch that it does not support, 804.
"""

import os

from ...base import elf, fastjson, files
from ...host import Host
from ...model.plan import LIB, Plan
from . import payload, procfs
from .catalog import COMPAT as FOLDER
from .catalog import FAMILY
from .requirements import compare, version
lazy from ...model.shapes import ImageReader

CONSUMER_MODELS = ("geforce", "titan")
NOTE_OWNER = b"NVIDIA Corporation"


def follow_mounts(plan: Plan, image: ImageReader, places: list[str]) -> None:
    for place in places:
        soname = os.path.basename(place)
        host_file = plan.driver.mounts.get(f"lib/{plan.driver.links.get(f'lib/{soname}', soname)}")
        library, info = _read(image, place, mounted=True), image.stat(place)
        if not (host_file and info and library and library.soname == soname):
            continue
        if (files.stamp(host_file) or [])[:2] != [info.st_dev, info.st_ino]:
            payload.prefer(plan, soname, place)
            plan.note("compat", f"using the {place} that the spec mounts")


def choose(plan: Plan, image: ImageReader, env: dict[str, str], mode: str) -> None:
    names = [name for name in image.names(FOLDER) if name.startswith(FAMILY) and name.isprintable()]
    if not (builds := _builds(image, FOLDER)):
        return
    models = [gpu.model for gpu in plan.gpus]
    if reason := _why_not(image, builds, plan.driver_version, models, mode):
        plan.note("compat", f"the host's libcuda wins over {FOLDER}: {reason}")
        if "/compat" in env.get("LD_LIBRARY_PATH", ""):
            plan.note("compat", "LD_LIBRARY_PATH names a compat folder, and overrides that choice")
        return
    # It loads some of its companions by their full names, so each name must lead there.
    for name in sorted(names, key=len):
        if library := _read(image, f"{FOLDER}/{name}"):
            soname = library.soname if "/" not in library.soname else ""
            payload.prefer(plan, soname, f"{FOLDER}/{name}")
            for alias in (name, soname):
                if alias.startswith(FAMILY) and f"lib/{alias}" not in plan.libraries:
                    plan.libraries[f"lib/{alias}"] = library.flags
                    plan.driver.links[f"lib/{alias}"] = f"{FOLDER}/{name}"
                    plan.exports[f"lib/{alias}"] = [f"{LIB}/{alias}"]
    plan.note("compat", f"using the image's {builds[0]}")


def wins(
    image: ImageReader, folder: str, driver: str, cuda: str, minors: set[int], host: Host
) -> bool:
    """The same choice for a CDI spec, which tells the host's `driver`, or else its `cuda`."""
    builds, mode = _builds(image, folder), host.settings.cuda_compat
    if builds and version(driver):
        models = [card.model for card in procfs.read(host) if card.minor in minors]
        return not _why_not(image, builds, driver, models, mode)
    library = _read(image, builds[0]) if len(builds) == 1 and mode != "never" else None
    theirs = str(_note(library).get("cuda version", "")) if library else ""
    return bool(version(theirs) and version(cuda)) and compare(theirs, cuda) > 0


def _builds(image: ImageReader, folder: str) -> list[str]:
    names = (name for name in image.names(folder) if name.startswith("libcuda.so."))
    return [f"{folder}/{name}" for name in names if name.count(".") > 2 and name.isprintable()]


def _note(library: elf.Library) -> dict[str, object]:
    """Its keys in lower case. Empty where it cannot be read."""
    try:
        note = fastjson.loads(library.notes[NOTE_OWNER])
        return {key.lower(): value for key, value in note.items()}
    except LookupError, ValueError, AttributeError, RecursionError:
        return {}


def _why_not(image: ImageReader, builds: list[str], ours: str, models: list[str], mode: str) -> str:
    theirs = builds[0].rpartition("/libcuda.so.")[2]
    if mode == "never":
        return 'cuda_compat is "never"'
    library = _read(image, builds[0])
    if len(builds) > 1 or not version(theirs) or not library or library.soname != "libcuda.so.1":
        return "it does not hold exactly one usable libcuda"
    if compare(theirs, ours) <= 0:
        return f"{theirs} is not newer than {ours}"
    if mode == "always":
        return ""
    for model in models:
        if any(word in model.lower() for word in CONSUMER_MODELS):
            return f"{model} does not support forward compatibility"
    branch = version(ours)[0]
    if NOTE_OWNER not in library.notes:  # builds from before the note
        return "" if version(theirs)[0] > branch else f"{theirs} is of the host's own branch"
    if not isinstance(branches := _note(library).get("driver"), list):
        return f"the list of driver branches in {theirs} cannot be read"
    return "" if branch in branches else f"{theirs} does not support driver branch {branch}"


def _read(image: ImageReader, path: str, *, mounted: bool = False) -> elf.Library | None:
    try:
        if (fd := image.open_regular(path, mounted=mounted)) is None:
            return None
    except OSError:
        return None
    with files.Descriptor(fd):
        library = elf.read(fd)
    return library if library and library.flags == elf.RUNS_HERE[0] else None

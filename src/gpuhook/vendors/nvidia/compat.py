"""When a library of the container's own wins over the host's. Nothing is mounted from the image.

That is one that its spec mounts by hand, or CUDA's forward-compatibility build. An older such
build gives CUDA error 803; a newer one on a GPU or branch that it does not support, 804.
"""

import os

from ...base import elf, fastjson, files
from ...model.plan import LIB, Plan
from . import payload
from .catalog import FAMILY
from .requirements import compare, version

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...model.plan import ImageReader

FOLDER = "/usr/local/cuda/compat"
CONSUMER_MODELS = ("geforce", "titan")
NOTE_OWNER = b"NVIDIA Corporation"


def follow_mounts(plan: Plan, image: "ImageReader", places: list[str]) -> None:
    for place in places:
        soname = os.path.basename(place)
        host_file = plan.driver.mounts.get(f"lib/{plan.driver.links.get(f'lib/{soname}', soname)}")
        library, info = _read(image, place, mounted=True), image.stat(place)
        if not (host_file and info and library and library.soname == soname):
            continue
        if (files.stamp(host_file) or [])[:2] != [info.st_dev, info.st_ino]:
            payload.prefer(plan, soname, place)
            plan.note("compat", f"using the {place} that the spec mounts")


def choose(plan: Plan, image: "ImageReader", env: dict[str, str], mode: str) -> None:
    names = [name for name in image.names(FOLDER) if name.startswith(FAMILY) and name.isprintable()]
    builds = [name for name in names if name.startswith("libcuda.so.") and name.count(".") > 2]
    if not builds:
        return
    if reason := _why_not(plan, image, builds, mode):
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
    plan.note("compat", f"using the image's {FOLDER}/{builds[0]}")


def _why_not(plan: Plan, image: "ImageReader", builds: list[str], mode: str) -> str:
    theirs, ours = builds[0].removeprefix("libcuda.so."), plan.driver_version
    if mode == "never":
        return 'cuda_compat is "never"'
    library = _read(image, f"{FOLDER}/{builds[0]}")
    if len(builds) > 1 or not version(theirs) or not library or library.soname != "libcuda.so.1":
        return "it does not hold exactly one usable libcuda"
    if compare(theirs, ours) <= 0:
        return f"{theirs} is not newer than {ours}"
    if mode == "always":
        return ""
    for gpu in plan.gpus:
        if any(word in gpu.model.lower() for word in CONSUMER_MODELS):
            return f"{gpu.model} does not support forward compatibility"
    branch = version(ours)[0]
    if NOTE_OWNER not in library.notes:  # builds from before the note
        return "" if version(theirs)[0] > branch else f"{theirs} is of the host's own branch"
    try:
        note = fastjson.loads(library.notes[NOTE_OWNER])
        supported = branch in {key.lower(): value for key, value in note.items()}["driver"]
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError):
        return f"the list of driver branches in {theirs} cannot be read"
    return "" if supported else f"{theirs} does not support driver branch {branch}"


def _read(image: "ImageReader", path: str, *, mounted: bool = False) -> elf.Library | None:
    try:
        if (fd := image.open_regular(path, mounted=mounted)) is None:
            return None
    except OSError:
        return None
    with files.Descriptor(fd):
        library = elf.read(fd)
    return library if library and library.flags == elf.RUNS_HERE[0] else None

"""CUDA forward compatibility: when the image's own, newer libcuda may win over the host's.

An older one gives CUDA error 803; a newer one on a GPU or branch that it does not support, 804.
It wins by loader entries alone. Nothing is mounted from the image.
"""

import os

from ... import elf, fastjson
from ...inject.image import Image
from ...plan import Plan
from .requirements import compare, version

FOLDER = "/usr/local/cuda/compat"
CONSUMER_MODELS = ("geforce", "titan")
NOTE_OWNER = b"NVIDIA Corporation"


def choose(plan: Plan, image: Image, env: dict[str, str], mode: str) -> None:
    names = image.names(FOLDER)
    builds = [name for name in names if name.startswith("libcuda.so.") and name.count(".") > 2]
    if not builds:
        return
    reason = _why_not(plan, image, builds, mode)
    if reason:
        plan.notes.append(f"the host's libcuda wins over {FOLDER}: {reason}")
        if "/compat" in env.get("LD_LIBRARY_PATH", ""):
            plan.notes.append("LD_LIBRARY_PATH names a compat folder, and overrides that choice")
        return
    # ldconfig would list a link of each SONAME, and the bare .so links.
    short = [n for n in names if n.startswith("lib") and n.isprintable() and n.count(".") <= 2]
    entries = [(n, lib.flags, FOLDER) for n in short if (lib := _read(image, n)) and lib.wide]
    if "libcuda.so.1" not in [name for name, _, _ in entries]:
        plan.notes.append(f"the host's libcuda wins over {FOLDER}: it has no libcuda.so.1")
        return
    plan.libraries[:0] = entries
    plan.notes.append(f"using the image's {FOLDER}/{builds[0]}")


def _why_not(plan: Plan, image: Image, builds: list[str], mode: str) -> str:
    theirs, ours = builds[0].removeprefix("libcuda.so."), plan.driver_version
    if mode == "never":
        return 'cuda_compat is "never"'
    library = _read(image, builds[0])
    if len(builds) > 1 or not version(theirs) or library is None:
        return "it does not hold exactly one usable libcuda"
    if compare(theirs, ours) <= 0:
        return f"{theirs} is not newer than {ours}"
    if mode == "always":
        return ""
    for gpu in plan.gpus:
        if any(word in gpu.model.lower() for word in CONSUMER_MODELS):
            return f"{gpu.model} does not support forward compatibility"
    branch = version(ours)[0]
    try:
        supported = branch in fastjson.loads(library.notes[NOTE_OWNER])["Driver"]
    except (LookupError, ValueError, TypeError, RecursionError):  # builds from before the note
        supported = version(theirs)[0] > branch
    return "" if supported else f"{theirs} does not support driver branch {branch}"


def _read(image: Image, name: str) -> elf.Library | None:
    try:
        fd = image.open_regular(f"{FOLDER}/{name}")
    except OSError:
        return None
    if fd is None:
        return None
    try:
        library = elf.read(fd)
    finally:
        os.close(fd)
    return library if library and library.flags in elf.RUNS_HERE else None

"""Engines call us through links in one folder.

When the package is removed they are turned to the real runtime and to `true`, so that an engine
that still names them goes on starting containers. For that reason `--undo` leaves them too.
"""

import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from ..base.programs import program, which
from ..host import settings
from ..model.errors import Refusal
from ..model.shapes import HookEntry
from ..oci import owner
from ..oci.entry import hook_entry
from ..vendors import RUNTIME_NAME, WRAPPERS
from .documents import Root
from .facts import Options

FOLDER = "/etc/gpuhook/chart/links" if settings.IS_CHARTS else "/etc/gpuhook/links"
HOOK = f"{FOLDER}/gpuhook-hook"


def _paths(binary: str) -> list[str]:
    """As an engine names it, and then each installed file that the name may lead to."""
    return [binary, *map(os.path.realpath, which(binary))]


def is_shim(binary: str) -> bool:
    """Also under the toolkit's name."""
    return "gpuhook-runc" in map(os.path.basename, _paths(binary)[:2])


def is_gpu_wrapper(binary: str) -> bool:
    paths = _paths(binary)
    is_ours = os.path.basename(paths[-1]).startswith("gpuhook-")
    return not is_ours and any(wrapper in path for path in paths for wrapper in WRAPPERS)


def is_toolkits(binary: str) -> bool:
    """By its name, even where that leads to us now: the package that supplies it may go."""
    return any(WRAPPERS[0] in path for path in _paths(binary))


def is_crun(binary: str) -> bool:
    return any("crun" in os.path.basename(os.path.realpath(p)) for p in which(binary) or [binary])


def to_name(runtimes: dict[str, str], options: Options, root: Root) -> list[str]:
    """The runtimes that are to be ours from now on: the toolkit's, and a new one if asked for."""
    names = [n for n, binary in runtimes.items() if is_toolkits(binary) and not options.beside]
    for name in names:
        root.remarks.append(
            f"Taking over the runtime {name} from {runtimes[name]}. Its containers now get GPUs "
            "by gpuhook's policy: env counts only with privilege, unless trust_env says otherwise."
        )
    return names + [RUNTIME_NAME] * (options.add_named and RUNTIME_NAME not in runtimes)


def shim_for(binary: str, root: Root) -> str:
    """A link that runs what the engine ran. Each runtime has its own, since engines differ."""
    if os.path.basename(binary) == "gpuhook-runc":
        return binary
    binary = "runc" if is_gpu_wrapper(binary) or is_toolkits(binary) else binary
    if root.is_live and "/" in binary and not which(binary):
        raise Refusal(f"the engine's runtime {binary} is not installed", "correct its settings")
    paths = [settings.MAIN_FILE, *root.matching(f"{settings.DROP_INS}/*.toml")]
    folder = FOLDER
    if binary != "runc" or any("runtime" in root.load(path) for path in paths):
        folder += f"/{os.path.basename(binary)}-{zlib.crc32(os.fsencode(binary)):08x}"
        root.links[f"{folder}/{owner.PIN}"] = binary
    root.links[f"{folder}/gpuhook-runc"] = program("gpuhook-runc")
    return f"{folder}/gpuhook-runc"


def hook(root: Root) -> HookEntry:
    entry = hook_entry()
    if entry["path"] == program("gpuhook-hook"):  # a launcher that needs no arguments of its own
        root.links[HOOK] = entry["path"]
        entry["path"] = entry["args"][0] = HOOK
    return entry


def renew() -> None:
    """Turn each link to this installation."""
    for link in filter(Path.is_symlink, list(Path(FOLDER).rglob("gpuhook-*"))):
        point(link, program(link.name))


def retire(usual_runtime: str) -> Iterator[str]:
    """Turn each link away from gpuhook. Yields why one cannot be."""
    if Path(HOOK).is_symlink():
        point(Path(HOOK), which("true")[0])
    for shim in filter(Path.is_symlink, list(Path(FOLDER).rglob("gpuhook-runc"))):
        runtime = owner.pinned(str(shim)) or usual_runtime
        try:
            point(shim, owner.find(runtime, {}, program("gpuhook-runc")))
        except Refusal as error:
            yield str(error)


def point(link: Path, target: str) -> None:
    """In one step, since an engine may be calling it."""
    if link.is_symlink() and os.readlink(link) == target:
        return
    link.parent.mkdir(parents=True, exist_ok=True)
    draft = link.with_name(f".{link.name}.tmp")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    os.replace(draft, link)

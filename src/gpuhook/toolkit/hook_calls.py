"""The command lines of nvidia-cdi-hook, as CDI specs have them."""

lazy from collections.abc import Iterator

from ..model.errors import Refusal, quoted
from ..model.step import Step

FLAGS = {
    "create-symlinks": ("link",),
    "update-ldcache": ("folder", "ldconfig-path"),
    "enable-cuda-compat": (
        "host-driver-version",
        "host-cuda-version",
        "cuda-compat-container-root",
    ),
    "disable-device-node-modification": (),
    "update-application-profile": (),
    "chmod": ("mode", "path"),
}
SWITCHES = ("d", "debug", "quiet")


def names_the_hook(words: list[str]) -> bool:
    """Among the arguments of nvidia-ctk."""
    return [word for word in words if word[:1] != "-"][:1] == ["hook"]


def _command(words: Iterator[str]) -> str:
    return next((word for word in words if word[:1] != "-" and word != "hook"), "")


def parse(words: list[str]) -> Step:
    call, rest = Step(), iter(words)
    call.command = _command(rest)
    for word in rest if call.command in FLAGS else ():
        name, equals, value = word.lstrip("-").partition("=")
        if word[:1] != "-" or name in SWITCHES:
            continue
        if name not in (known := (*FLAGS[call.command], "container-spec")):
            cause = f"{call.command} has no flag {quoted(word)}"
            raise Refusal(cause, f"it takes --{', --'.join(known)}")
        if (given := value if equals else next(rest, None)) is None:
            raise Refusal(f"{call.command}: --{name} has no value", "correct the CDI spec")
        call.values.setdefault(name, []).append(given)
    return call


def share_of(call: Step, hooks: list[list[str]], argv: list[str]) -> list[Step]:
    """What this process is to do.

    A spec calls the hook five times or more, and loading the applier is most of each call's cost.
    So the first of a row of calls does the work of all, and the others have none.
    """
    rows: list[list[list[str]]] = [[]]
    for hook in hooks:
        if hook[0] == argv[0] and _command(iter(hook[1:])) in FLAGS:
            rows[-1].append(hook)
        else:
            rows.append([])
    if argv not in hooks:
        return [call]
    return [parse(hook[1:]) for row in rows if row[:1] == [argv] for hook in row]

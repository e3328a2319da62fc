"""Docker has no hooks.d: the shim becomes its default runtime."""

import shlex

from ..model.errors import Refusal
from . import links
from .containerd import RUNC_V2
from .documents import Document, Edit, Root, dig
from .facts import Options, Survey, flag, running

USUAL = "/etc/docker/daemon.json"
NAME = "gpuhook"
UNIT_FOLDERS = [f"{top}/systemd/system" for top in ("/lib", "/usr/lib", "/run", "/etc")]


def _flags(root: Root) -> list[str]:
    """dockerd's arguments: those that its unit will give it, and those that it runs with."""
    units = [path for top in UNIT_FOLDERS for path in root.matching(f"{top}/docker.service")][-1:]
    drop_ins = [p for top in UNIT_FOLDERS for p in root.matching(f"{top}/docker.service.d/*.conf")]
    command: list[str] = []
    variables: dict[str, str] = {}
    for path in (*units, *sorted(drop_ins, key=lambda path: path.rpartition("/")[2])):
        for line in (root.text(path) or "").replace("\\\n", " ").splitlines():
            key, _, value = (part.strip() for part in line.partition("="))
            if key == "ExecStart":
                command = _words(value)
            elif key in ("Environment", "EnvironmentFile"):
                text = value if key == "Environment" else root.text(value.lstrip("-")) or ""
                variables |= {w.partition("=")[0]: w.partition("=")[2] for w in _words(text)}
    for name, value in variables.items():
        used = (f"${name}", f"${{{name}}}")
        command = [part for word in command for part in (_words(value) if word in used else [word])]
    return command + [word for words in running("dockerd") if root.is_live for word in words]


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text, comments=True)
    except ValueError:
        return text.split()


def _binary(name: str, entry: object) -> str:
    kind = dig(entry, ["runtimeType"]) or name
    usual = "runc" if kind in ("runc", RUNC_V2) else kind
    return str(dig(entry, ["path"]) or dig(entry, ["options", "BinaryName"]) or usual)


class Daemon:
    """dockerd's runtimes, as its flags and its file define them."""

    def __init__(self, root: Root, options: Options) -> None:
        flags = _flags(root)
        self.path = options.config or (flag(flags, "--config-file") or [USUAL])[0]
        self.settings = root.load(self.path)
        self.by_flag = flag(flags, "--default-runtime")
        self.default = (self.by_flag or [self.settings.get("default-runtime") or "runc"])[0]
        self.added = dict(word.partition("=")[::2] for word in flag(flags, "--add-runtime"))
        entries = {self.default: None} | (self.settings.get("runtimes") or {})
        self.runtimes = {name: _binary(name, entry) for name, entry in entries.items()} | self.added


def survey(root: Root) -> Survey:
    daemon = Daemon(root, Options())
    folders = daemon.settings.get("cdi-spec-dirs") or []
    return Survey(daemon.runtimes[daemon.default], daemon.runtimes, cdi_folders=folders)


def edits(root: Root, options: Options) -> list[Edit]:
    daemon = Daemon(root, options)
    named = links.to_name(daemon.runtimes, options, root)
    keeps_default = options.keep_default or daemon.default in named
    keeps_default |= links.is_shim(daemon.runtimes[daemon.default])
    # dockerd refuses a setting that it gets twice.
    is_by_flag = not keeps_default and daemon.by_flag and daemon.default != NAME
    if is_by_flag or (daemon.added and (named or not keeps_default)):
        option = "--add-runtime" if daemon.added else "--default-runtime"
        remedy = f"move that option to {daemon.path}, restart Docker, and run this again"
        cause = f"dockerd runs with {option}, and would not start with ours beside it"
        raise Refusal(cause, remedy)
    ours = [
        Edit(daemon.path, ["runtimes", n], {"path": links.shim_for("runc", root)}) for n in named
    ]
    return ours if keeps_default else ours + _as_default(daemon, root)


def _as_default(daemon: Daemon, root: Root) -> list[Edit]:
    path, name, binary = daemon.path, daemon.default, daemon.runtimes[daemon.default]
    entry = dig(daemon.settings, ["runtimes", name]) or {}
    if name == NAME:
        entry, binary = {}, "runc"
    if not entry.get("path") and entry.get("runtimeType", name) not in ("runc", RUNC_V2, NAME):
        cause = f"Docker's default runtime {name} is a containerd shim, which runs no OCI runtime"
        raise Refusal(cause, "make runc or crun the default")
    shim = links.shim_for(binary, root)
    ours: Document = {"path": shim}
    if entry.get("options"):
        ours = entry | {"options": entry["options"] | {"BinaryName": shim}}
    elif entry.get("runtimeArgs") and not links.is_gpu_wrapper(binary):
        ours["runtimeArgs"] = entry["runtimeArgs"]
    default = [] if daemon.by_flag else [Edit(path, ["default-runtime"], NAME)]
    return [Edit(path, ["runtimes", NAME], ours), *default]


def users(name: str, root: Root, path: str) -> int:
    """How many containers name that runtime. Docker cannot start them without it."""
    by_flag = flag(_flags(root), "--data-root")
    top = root.load(path).get("data-root") or (by_flag or ["/var/lib/docker"])[0]
    configs = root.matching(f"{top}/containers/*/hostconfig.json")
    return sum(root.load(config).get("Runtime") == name for config in configs)

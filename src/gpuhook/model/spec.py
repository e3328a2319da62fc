"""What any engine tells of a container, and what it asks for."""

lazy import os

from .errors import Refusal, quoted
from .rules import Allowed, Numbers, Pair, Rule

MAX_IDS = 4096
CDI_HOME = "/usr/lib/gpuhook-cdi"  # a tmpfs, on which our CDI specs mount markers and the driver


class Mount:
    __slots__ = ("destination", "is_bind", "kind", "source")

    def __init__(self, source: str, destination: str, kind: str, options: list[str]) -> None:
        self.source = source
        self.destination = destination
        self.kind = kind
        self.is_bind = kind in ("bind", "rbind") or "bind" in options or "rbind" in options


class Spec:
    """Facts that an engine may not tell are None."""

    def __init__(self, env: list[str], mounts: list[Mount]) -> None:
        # containerd repeats names, and the last one wins.
        self.env = {name: value for name, _, value in (entry.partition("=") for entry in env)}
        self.mounts: list[Mount] = []
        self.driver_files: dict[str, str] = {}  # where our CDI spec has mounted each host file
        for mount in mounts:
            if mount.destination.startswith(f"{CDI_HOME}/") and mount.source != "/dev/null":
                self.driver_files[mount.source] = mount.destination
            else:
                self.mounts.append(mount)
        self.nodes: list[tuple[str, Pair]] = []  # the character devices that the engine makes
        self.rules: list[Rule] = []  # the engine's own
        self.our_rules: list[Rule] = []  # those that the shim has added after them
        self.namespaces: set[str] = set()
        self.is_sys_admin: bool | None = None
        self.has_masked_paths: bool | None = None
        self.folder = ""  # the bundle, where relative paths start
        self.root = ""
        self.cgroups_path = ""
        self.mount_label = ""
        self.pod_namespace = self.pod_uid = ""  # only where the engine has told them, through NRI
        self.dockers_hooks: list[str] = []  # the names of the prestart hooks, in Docker's bundles
        self.wants_files = True  # or else another step brings the driver's, and we plan none
        self.promised: Numbers | None = None  # what our NRI plugin had the engine allow
        # What people call it. Without NRI a pod can forge these, so they only label.
        self.pod: str | None = None
        self.name: str | None = None

    def is_privileged(self) -> bool:
        """Whether the container can open every device on the host without our help."""
        is_admin = bool(self.is_sys_admin) and "user" not in self.namespaces
        return is_admin and Allowed(self.rules).everything

    def granted_nodes(self, way: str) -> list[tuple[str, Pair]]:
        """The nodes that the engine lets the container use in that way."""
        # A privileged container has every node of the host, which says nothing of what it wants.
        if not self.nodes:
            return []
        allowed = Allowed(self.rules, way)
        if self.is_privileged() or (self.is_sys_admin is None and allowed.everything):
            return []
        return [(path, numbers) for path, numbers in self.nodes if numbers in allowed]

    def termination_logs(self) -> list[tuple[str, str, str]]:
        """ROOT, UID and NAME of each mount from ROOT/pods/UID/containers/NAME/FILE."""
        found = []
        for mount in self.mounts:
            match mount.source.rsplit("/", 5):
                case [root, "pods", uid, "containers", name, _] if mount.is_bind:
                    found.append((root, uid, name))
        return found

    def rootfs(self) -> str:
        if not self.root:
            raise Refusal(f"{self.folder}/config.json has no root.path", "correct the file")
        return os.path.abspath(os.path.join(self.folder, self.root))


class Request:
    """What one source asks for: device `numbers` from the engine, and `ids` from the others."""

    __slots__ = ("ids", "numbers", "source", "title", "vendor")

    def __init__(self, vendor: str, source: str, title: str, ids: list[str], numbers: Numbers):
        self.vendor = vendor
        self.source = source  # "docker", "marker", "engine", "kubelet" or "env"
        self.title = title
        self.ids = ids
        self.numbers = numbers

    def __str__(self) -> str:
        return f"{self.title}={quoted(','.join(self.ids))}" if self.ids else self.title

    def is_void(self) -> bool:
        return any(name.lower() == "void" for name in self.ids)

    def is_blanket(self) -> bool:
        """As images ask, whatever node they land on."""
        return any(name.lower() in ("all", "none") for name in self.ids)


def markers(spec: Spec, folder: str) -> list[tuple[str, Mount]]:
    """The mounts of exactly /dev/null below `folder`, each with the rest of its path."""
    return [
        (place[len(folder) + 1 :], mount)
        for mount in spec.mounts
        if "null" in mount.source  # spares most mounts the cleaning
        and mount.source.startswith("/")
        and clean(mount.source) == "/dev/null"
        and (place := clean(mount.destination).removeprefix(CDI_HOME)).startswith(f"{folder}/")
    ]


def clean(path: str) -> str:
    """A mount's path as the runtime will read it."""
    return os.path.normpath("/" + path.lstrip("/"))


def split(value: str) -> list[str]:
    return [item for part in value.split(",") if (item := part.strip())]


def distinct(ids: list[str]) -> list[str]:
    if len(ids) > MAX_IDS:
        raise Refusal(f"the request has {len(ids)} ids", f"name at most {MAX_IDS}")
    return list(dict.fromkeys(ids))


def is_number(text: str) -> bool:
    """Whether int() will take it, and it is short enough to be an index or a device number."""
    return text.isascii() and text.isdigit() and len(text) < 10

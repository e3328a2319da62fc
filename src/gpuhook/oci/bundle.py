"""What a runtime hands a hook: the container's state, and its bundle's config.json."""

import posix
lazy from typing import Any

from ..base import fastjson
from ..model.errors import Refusal, quoted
from ..model.rules import Numbers, Rule
from ..model.spec import Mount, Spec
lazy from ..base import files

MAX_BYTES = 32 << 20
OUR_RULE = "gpuhook"  # the key that tags the device rules written by the shim
RULE_FIELDS = {"allow": bool, "type": str, "major": int, "minor": int, "access": str}
PLUGINS_VARIABLE = "GPUHOOK_NRI="  # in the hook's entry, which no pod can write
SHRINK = "shrink the container's spec"
STATE_REMEDY = "a container runtime must call this hook, with the OCI state on standard input"


type Config = dict[str, Any]  # config.json or a part of it; `to_spec` checks its shape


class State:
    def __init__(self, fields: dict[str, object]) -> None:
        self.id = None if fields.get("id") is None else str(fields["id"])
        self.pid = pid if type(pid := fields.get("pid")) is int else None
        self.has_stopped = fields.get("status") == "stopped" and not self.pid  # else: a restore
        folder, root = fields.get("bundle"), fields.get("root")
        self.is_cruns = isinstance(root, str)  # no other's state has a "root"
        # crun loses its working folder when it makes devices for a user namespace, and reports
        # "/". Its container's process is still in the bundle. runc's is in the image by now, so
        # this must never apply to it.
        if folder == "/" and isinstance(root, str):
            try:
                found = posix.readlink(f"/proc/{self.pid}/cwd")
                folder = folder if f"{found}/".startswith(root.rstrip("/") + "/") else found
            except OSError:
                pass
        self.config_path = f"{folder if folder and isinstance(folder, str) else '.'}/config.json"


def read_state() -> State:
    try:
        if posix.isatty(0):
            raise ValueError("standard input is a terminal")
        with open(0, "rb", closefd=False) as stdin:
            data = b""
            while block := stdin.read1(max(len(data), 1 << 16)):
                data += block
                if len(data) > MAX_BYTES:
                    raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        if not data.strip():
            raise ValueError("standard input is empty")
        fields = fastjson.loads(data)
    except (OSError, ValueError, RecursionError) as error:
        raise Refusal(f"cannot read the container's state: {error}", STATE_REMEDY) from None
    if not isinstance(fields, dict) or not ("bundle" in fields or "pid" in fields):
        raise Refusal("the container's state names no bundle", STATE_REMEDY)
    return State(fields)


def read_config(path: str) -> Config:
    try:
        # O_NONBLOCK: a FIFO in place of the file must not hang the start.
        with open(posix.open(path, posix.O_RDONLY | posix.O_NONBLOCK), "rb") as file:
            size = posix.fstat(file.fileno()).st_size
            if size > MAX_BYTES:
                raise Refusal(f"{path} is larger than {MAX_BYTES >> 20} MiB", SHRINK)
            config: Config = fastjson.loads(file.read(size or MAX_BYTES) or b"")
            return config
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}", "check the bundle's path") from error
    except RecursionError:
        raise Refusal(f"{path} is nested more than 500 levels deep", SHRINK) from None
    except ValueError as error:
        raise Refusal(f"{path} is not valid JSON: {error}", "correct the file") from None


def load(path: str) -> Spec:
    return to_spec(read_config(path), path)


def to_spec(config: Config, path: str) -> Spec:
    def get(table: Config, where: str, key: str, kind: type) -> Any:
        """An empty `kind` where the value is null or absent; None for a number."""
        value = table.get(key)
        if value is None:
            return None if kind is int else kind()
        if type(value) is not kind:
            cause = f"{where}{key} is {quoted(value)}, but {where}{key} must be a {kind.__name__}"
            raise Refusal(f"{path}: {cause}", "correct the file")
        return value

    def items(table: Config, where: str, key: str, kind: type) -> list[tuple[str, Any]]:
        found = [row for row in enumerate(get(table, where, key, list)) if row[1] is not None]
        for _, item in found:
            if type(item) is not kind:
                cause = f"{where}{key} must be a list of {kind.__name__}, but has {quoted(item)}"
                raise Refusal(f"{path}: {cause}", "correct the file")
        return [(f"{where}{key}.{index}.", item) for index, item in found]

    if not isinstance(config, dict):
        raise Refusal(f"{path}: the top level must be a dict", "correct the file")
    process, linux = get(config, "", "process", dict), get(config, "", "linux", dict)
    env = get(process, "process.", "env", list)
    if any(type(entry) is not str for entry in env):  # the quick test first: it can be long
        env = [entry for _, entry in items(process, "process.", "env", str)]
    mounts = []
    for at, mount in items(config, "", "mounts", dict):
        source, place, kind = (get(mount, at, k, str) for k in ("source", "destination", "type"))
        mounts.append(Mount(source, place, kind, get(mount, at, "options", list)))
    spec = Spec(env, mounts)
    for at, node in items(linux, "linux.", "devices", dict):
        numbers = (get(node, at, "major", int) or 0, get(node, at, "minor", int) or 0)
        if get(node, at, "type", str) in ("c", "u"):
            spec.nodes.append((get(node, at, "path", str), numbers))
    resources = get(linux, "linux.", "resources", dict)
    for at, rule in items(resources, "linux.resources.", "devices", dict):
        allow, kind, major, minor, access = (get(rule, at, *field) for field in RULE_FIELDS.items())
        rules = spec.our_rules if rule.get(OUR_RULE) else spec.rules
        rules.append(Rule(allow=allow, kind=kind, major=major, minor=minor, access=access))
    namespaces = items(linux, "linux.", "namespaces", dict)
    spec.namespaces = {get(namespace, at, "type", str) for at, namespace in namespaces}
    sets = get(process, "process.", "capabilities", dict)
    spec.is_sys_admin = "CAP_SYS_ADMIN" in get(sets, "process.capabilities.", "bounding", list)
    spec.has_masked_paths = bool(get(linux, "linux.", "maskedPaths", list))
    spec.folder = path.rpartition("/")[0]
    spec.root = get(get(config, "", "root", dict), "root.", "path", str)
    spec.cgroups_path = get(linux, "linux.", "cgroupsPath", str)
    spec.mount_label = get(linux, "linux.", "mountLabel", str)
    note = get(config, "", "annotations", dict).get
    pod = note("io.kubernetes.pod.name") or note("io.kubernetes.cri.sandbox-name")
    space = note("io.kubernetes.pod.namespace") or note("io.kubernetes.cri.sandbox-namespace")
    name = note("io.kubernetes.container.name") or note("io.kubernetes.cri.container-name")
    spec.pod = (f"{space}/{pod}" if space else f"{pod}")[:320] if pod else None
    spec.name = f"{name}"[:256] if name else None
    hooks = get(config, "", "hooks", dict)
    if is_dockers(path):
        called = (
            get(hook, at, "args", list) for at, hook in items(hooks, "hooks.", "prestart", dict)
        )
        spec.dockers_hooks = [str(words[0]) for words in called if words]
    for at, hook in items(hooks, "hooks.", "createRuntime", dict):
        for variable in map(str, get(hook, at, "env", list)):
            if variable.startswith(PLUGINS_VARIABLE):
                _add_plugins_facts(spec, variable)
    return spec


def is_dockers(path: str) -> bool:
    """containerd keeps a bundle in NAMESPACE/ID. With --userns-remap, Docker's is moby-UID.GID."""
    match path.split("/"):
        case [*_, namespace, _, _]:
            return namespace.partition("-")[0] == "moby"
    return False


def dockers_file(spec: Spec, name: str) -> Any:
    """One from the folder out of which Docker mounts /etc/hostname and the like. Empty if none."""
    own = f"/containers/{spec.folder.rpartition('/')[2]}"
    for folder in (mount.source.rpartition("/")[0] for mount in spec.mounts):
        if folder.endswith(own) and (text := files.text(f"{folder}/{name}")):
            return fastjson.loads(text.encode())
    return {}


def hooks_at(config: Config, stage: str) -> list[list[str]]:
    """The path and the arguments of each. The runtime that calls us has checked their shape."""
    entries = (config.get("hooks") or {}).get(stage) or []
    return [[entry["path"], *(entry.get("args") or [])[1:]] for entry in entries]


def plugins_variable(spec: Spec, numbers: Numbers, variables: dict[str, str]) -> str:
    """What the NRI plugin tells the hook. A runtime's wrapper may yet rewrite those `variables`."""
    facts = {"namespace": spec.pod_namespace, "pod": spec.pod, "uid": spec.pod_uid}
    told = facts | {"numbers": numbers, "env": variables}
    return PLUGINS_VARIABLE + fastjson.dumps(told).decode()


def _add_plugins_facts(spec: Spec, variable: str) -> None:
    facts = fastjson.loads(variable.removeprefix(PLUGINS_VARIABLE).encode())
    spec.pod_namespace, spec.pod, spec.pod_uid = facts["namespace"], facts["pod"], facts["uid"]
    spec.env |= facts.get("env", {})
    spec.promised = [(major, minor) for major, minor in facts["numbers"]]
    # Ours are no request of the engine's, unless such a wrapper has added more of their kind.
    ours, majors = set(spec.promised), {major for major, _ in spec.promised}
    others = [node for node in spec.nodes if node[1] not in ours]
    if not any(major in majors for _, (major, _) in others):
        spec.nodes = others

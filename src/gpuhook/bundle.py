"""An OCI bundle's config.json, and the questions that gpuhook asks of it."""

import posix

from . import fastjson
from .errors import Refusal, quoted
from .fastjson import Json

MAX_BYTES = 32 << 20
SHRINK = "shrink the container's spec"
OUR_RULE = "gpuhook"  # the key that tags the device rules written by the shim


class Bundle:
    def __init__(self, path: str, config: Json) -> None:
        self.path = path
        self.config = config
        self.mounts: list[Json] = self.items(dict, "mounts")
        self.devices: list[Json] = self.items(dict, "linux", "devices")
        self.env: dict[str, str] = {}
        for entry in self.items(str, "process", "env"):
            name, _, value = entry.partition("=")
            self.env[name] = value  # containerd repeats names, and the last one wins

    def get(self, kind: type, *keys: str) -> Json:
        """The value at `keys`, or an empty `kind` where it is null or absent."""
        value = self.config
        for depth, key in enumerate(keys):
            if not isinstance(value, dict):
                raise self._malformed(keys[:depth], "dict", value)
            value = value.get(key)
            if value is None:
                return kind()
        if not isinstance(value, kind):
            raise self._malformed(keys, kind.__name__, value)
        return value

    def items(self, kind: type, *keys: str) -> list[Json]:
        items = [item for item in self.get(list, *keys) if item is not None]
        for item in items:
            if not isinstance(item, kind):
                raise self._malformed(keys, f"list of {kind.__name__}", item)
        return items

    def _malformed(self, keys: tuple[str, ...], kind: str, found: Json) -> Refusal:
        return Refusal(
            f"{self.path}: {'.'.join(keys) or 'the top level'} must be a {kind}, "
            f"but has {quoted(found)}",
            "correct the file",
        )

    def rootfs(self) -> str:
        import os

        path = self.get(str, "root", "path")
        if not path:
            raise Refusal(f"{self.path} has no root.path", "correct the file")
        return os.path.abspath(os.path.join(os.path.dirname(self.path), path))

    def has_namespace(self, kind: str) -> bool:
        return any(entry.get("type") == kind for entry in self.items(dict, "linux", "namespaces"))

    def is_sys_admin(self) -> bool:
        return "CAP_SYS_ADMIN" in self.get(list, "process", "capabilities", "bounding")

    def is_privileged(self) -> bool:
        """Whether the container can open every device on the host without our help."""
        return (
            self.is_sys_admin()
            and not self.has_namespace("user")
            and Allowed(self.engine_rules()).everything
        )

    def is_privileged_without_rules(self) -> bool:
        """The same, as a rootless engine says it: that has no device cgroup to open."""
        if not self.is_sys_admin() or self.get(list, "linux", "maskedPaths"):
            return False
        rules = self.engine_rules()
        if rules and not Allowed(rules).everything:
            return False
        # A pod can have all of the above in a user namespace of its own, but not the host's nodes.
        sources = (str(mount.get("source")) for mount in self.mounts)
        has_gpus = any(source.startswith(("/dev/nvidia", "/dev/dri/")) for source in sources)
        return has_gpus or not self.has_namespace("user")

    def granted_nodes(self, way: str) -> dict[str, tuple[int, int]]:
        """The character nodes that the engine lets the container use in that way, by path."""
        # A privileged container has every node of the host, which says nothing of what it wants.
        if not self.devices or self.is_privileged():
            return {}
        allowed = Allowed(self.engine_rules(), way)
        return {
            str(device.get("path") or number): (major, minor)
            for number, device in enumerate(self.devices)
            if device.get("type") in ("c", "u")
            and isinstance(major := device.get("major"), int)
            and isinstance(minor := device.get("minor") or 0, int)
            and (major, minor) in allowed
        }

    def rules(self) -> list[Json]:
        return self.items(dict, "linux", "resources", "devices")

    def engine_rules(self) -> list[Json]:
        return [rule for rule in self.rules() if not rule.get(OUR_RULE)]

    def names(self) -> dict[str, str | None]:
        """What people call this container. A pod can forge these, so they only label."""
        note = self.get(dict, "annotations").get
        pod = note("io.kubernetes.pod.name") or note("io.kubernetes.cri.sandbox-name")
        space = note("io.kubernetes.pod.namespace") or note("io.kubernetes.cri.sandbox-namespace")
        name = note("io.kubernetes.container.name") or note("io.kubernetes.cri.container-name")
        return {
            "pod": (f"{space}/{pod}" if space else f"{pod}")[:320] if pod else None,
            "name": f"{name}"[:256] if name else None,
        }


def load(path: str) -> Bundle:
    try:
        # O_NONBLOCK: a FIFO in place of the file must not hang the start.
        with open(posix.open(path, posix.O_RDONLY | posix.O_NONBLOCK), "rb") as file:
            size = posix.fstat(file.fileno()).st_size
            if size > MAX_BYTES:
                raise Refusal(f"{path} is larger than {MAX_BYTES >> 20} MiB", SHRINK)
            return Bundle(path, fastjson.loads(file.read(size or MAX_BYTES) or b""))
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}", "check the bundle's path") from error
    except RecursionError:
        raise Refusal(f"{path} is nested more than 500 levels deep", SHRINK) from None
    except ValueError as error:
        raise Refusal(f"{path} is not valid JSON: {error}", "correct the file") from None


def clean(path: Json) -> str:
    """A mount's path as the runtime will read it."""
    import os

    return os.path.normpath("/" + path.lstrip("/")) if isinstance(path, str) else ""


class Allowed:
    """Which character devices a list of rules surely lets a container use in that `way`.

    runc and crun read unusual lists differently; wherever they may, the answer is no.
    """

    def __init__(self, rules: list[Json], way: str = "rw") -> None:
        self.everything = False
        self._last: dict[tuple[object, ...], tuple[int, bool]] = {}  # by major and minor, or None
        for position, rule in enumerate(rules):
            kind, access = rule.get("type") or "a", str(rule.get("access"))
            numbers = (rule.get("major"), rule.get("minor"))
            pattern = tuple(None if n in (None, -1) else str(n) for n in numbers)
            if kind != "b" and rule.get("allow") is not True:
                self._last[(None, None) if kind == "a" else pattern] = (position, False)
                self.everything = False
            elif kind != "b" and all(letter in access for letter in way):
                self._last[pattern] = (position, True)
                self.everything |= pattern == (None, None)

    def __contains__(self, device: tuple[int, int]) -> bool:
        patterns = ((a, b) for a in (str(device[0]), None) for b in (str(device[1]), None))
        return max(self._last.get(pattern, (-1, False)) for pattern in patterns)[1]

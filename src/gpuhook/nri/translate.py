"""From NRI's messages to a Spec, and from Edits to an adjustment."""

from os import fsdecode, fsencode

from ..core import requests
from ..model.decision import Edits
from ..model.rules import Rule
from ..model.spec import Mount, Spec
from ..oci import bundle
from ..oci.entry import is_our_hook
from ..vendors import VENDORS
from .schema import Message, messages


def may_ask(container: Message, payload: bytes) -> bool:
    """Spares most containers their translation. `payload` is the message that holds `container`."""
    return bool(container.linux.nodes) or requests.may_be_in(payload)


def to_spec(pod: Message, container: Message) -> Spec:
    """NRI tells no capabilities, masked paths or root."""
    mounts = [
        Mount(fsdecode(m.source), fsdecode(m.destination), fsdecode(m.type), _texts(m.options))
        for m in container.mounts
    ]
    spec, linux = Spec(_texts(container.env), mounts), container.linux
    spec.nodes = [(fsdecode(n.path), (n.major, n.minor)) for n in linux.nodes if n.type in "cu"]
    for r in linux.resources.rules:
        major, minor = (getattr(r, k).value if r.HasField(k) else None for k in ("major", "minor"))
        access = fsdecode(r.access)
        spec.rules.append(Rule(allow=r.allow, kind=r.type, major=major, minor=minor, access=access))
    spec.namespaces = {namespace.type for namespace in linux.namespaces}
    spec.pod_namespace, spec.pod_uid = fsdecode(pod.namespace), fsdecode(pod.uid)
    spec.pod = f"{spec.pod_namespace}/{fsdecode(pod.name)}"[:320]
    spec.name = fsdecode(container.name)[:256]
    return spec


def _texts(values: list[bytes]) -> list[str]:
    return [value.decode("utf-8", "surrogateescape") for value in values]


def our_hooks(container: Message) -> list[list[str]]:
    """The env of each entry that calls gpuhook."""
    hooks = container.hooks
    entries = (*hooks.prestart, *hooks.create_runtime, *hooks.create_container)
    return [
        _texts(entry.env)
        for entry in entries
        if is_our_hook({"path": fsdecode(entry.path), "args": _texts(entry.args)})
    ]


def to_adjustment(edits: Edits, spec: Spec) -> Message:
    adjust = messages.Adjustment()
    for path, (major, minor) in edits.nodes.items():
        node = adjust.linux.nodes.add(path=path.encode(), type="c", major=major, minor=minor)
        node.mode.value = 0o666
    for mount in edits.mounts if "user" in spec.namespaces else ():
        place = fsencode(mount.destination)
        adjust.mounts.add(destination=b"-" + place)  # the engine's, which it has ID-mapped
        options = [b"rbind", b"rprivate", b"ro"]
        adjust.mounts.add(destination=place, type=b"bind", source=b"/dev/null", options=options)
    # A variable that is longer than any list of ids could be too long for a hook's environment.
    names = (
        v.variable for v in VENDORS.values() if 0 < len(spec.env.get(v.variable, "")) < 1 << 14
    )
    variables = {name: spec.env[name] for name in names} if edits.nodes else {}
    told = bundle.plugins_variable(spec, sorted(set(edits.nodes.values())), variables)
    for hook in edits.hooks:
        entry = adjust.hooks.create_runtime.add(path=fsencode(hook["path"]))
        entry.args.extend(map(fsencode, hook["args"]))
        entry.env.extend(map(fsencode, [*hook["env"], told]))
        entry.timeout.value = hook["timeout"]
    return adjust

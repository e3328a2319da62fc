"""The kubelet's record of what each device plugin has answered for each container."""

lazy from binascii import a2b_base64
lazy from collections.abc import Iterator

from ..base import fastjson, files
from ..model.errors import Refusal
from ..model.spec import Spec
from . import Host

USUAL_ROOT = "/var/lib/kubelet"
PLUGINS = f"{USUAL_ROOT}/device-plugins"  # also for a kubelet with another --root-dir
RECORD = f"{PLUGINS}/kubelet_internal_checkpoint"
ENV_FIELD = 1
SOCKET = 0o14  # as a type of file
FAULTS = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


def identity(spec: Spec, host: Host) -> tuple[str, str] | None:
    """The pod's UID and the container's name, as the kubelet has written them.

    A pod can give a mount's source any ending, as the subPath of an image volume. So the folder
    must be a kubelet's, which has a socket that no image can hold.
    """
    found = set()
    for root, uid, name in spec.termination_logs():
        socket = files.stat(f"{host.prefix}{root}/pod-resources/kubelet.sock", follow_links=False)
        if root == USUAL_ROOT or (socket and socket.st_mode >> 12 == SOCKET and not socket.st_uid):
            found.add((uid, name))
    return found.pop() if len(found) == 1 else None


def answers(spec: Spec, host: Host) -> list[bytes]:
    """Each plugin's, as a protobuf message."""
    if not (who := identity(spec, host)):
        return []
    try:
        data = files.read(host.prefix + RECORD)
        if who[0].encode() not in data and data.endswith(b"}") and b'"Checksum"' in data:
            return []  # as for most pods, so it is not parsed
        entries = fastjson.loads(data)["Data"]["PodDeviceEntries"] or ()
        ours = (entry for entry in entries if (entry["PodUID"], entry["ContainerName"]) == who)
        return [a2b_base64(entry["AllocResp"] or "", strict_mode=True) for entry in ours]
    except FAULTS as error:
        # The kubelet writes it when the first plugin registers.
        has_plugin = any(n.endswith(".sock") and n != "kubelet.sock" for n in host.names(PLUGINS))
        if isinstance(error, FileNotFoundError) and not has_plugin:
            return []
        raise _unreadable(error) from None


def variables(spec: Spec, host: Host) -> dict[str, str]:
    """Where several resources set the same one, as GPUs beside MIG devices do, they are joined."""
    found: dict[str, list[str]] = {}
    try:
        for entry in (
            entry for answer in answers(spec, host) for entry in _field(answer, ENV_FIELD)
        ):
            name, value = (b"".join(_field(entry, number)).decode() for number in (1, 2))
            found.setdefault(name, []).append(value)
    except FAULTS as error:
        raise _unreadable(error) from None
    return {name: ",".join(values) for name, values in found.items()}


def replicas(host: Host) -> list[str]:
    """Each GPU's id, once for each of its time slices. The kubelet knows them as ID::0, ID::1..."""
    try:
        offered = fastjson.loads(files.read(host.prefix + RECORD))["Data"]["RegisteredDevices"]
        return [name.partition("::")[0] for ids in offered.values() for name in ids if "::" in name]
    except FAULTS:
        return []


def _unreadable(error: Exception) -> Refusal:
    why = error.strerror if isinstance(error, OSError) else "it is damaged"
    remedy = "restart the device plugin, which has the kubelet write it again"
    return Refusal(f"cannot read the kubelet's record {RECORD}: {why}", remedy, "kubelet-record")


def _field(message: bytes, wanted: int) -> Iterator[bytes]:
    """The values of one field. A start cannot afford protobuf's library, which takes 40 ms."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        size, at = _varint(message, at)
        if key & 7 not in (0, 2) or (key & 7 and at + size > len(message)):
            raise ValueError("no protobuf")
        if key == wanted << 3 | 2:
            yield message[at : at + size]
        at += size if key & 7 else 0


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ValueError("no protobuf")

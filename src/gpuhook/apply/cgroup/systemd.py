"""Make a grant part of what systemd believes about a container's scope.

The scope's state is read from its files in /run, which saves three round trips. The one write
goes through systemctl: it runs in 7 ms, where importing jeepney takes 30.
"""

import os

from ...base import files
from ...base.linux import child
from ...base.programs import ENV
from ...model.errors import Refusal
from ...model.rules import Allowed, Numbers, Rule
from .group import Cgroup

TRANSIENT = "/run/systemd/transient"
DEADLINE_SECONDS = 15
Properties = dict[str, list[str]]


def forget_filter(group: Cgroup, unit: Properties, rules: list[Rule]) -> bool:
    """Returns whether systemd held a filter of the runtime's."""
    if is_pinned := bool(unit.get("BPFProgram")) and not Allowed(rules).everything:
        _forget_pinned_filter(group.unit)
    return is_pinned


def declare(
    group: Cgroup, unit: Properties, numbers: Numbers, rules: list[Rule]
) -> child.Child | None:
    """Returns the call that is under way, if one is needed, for `finish`."""
    listed = {entry.rpartition(" ")[0] for entry in unit.get("DeviceAllow", []) if " rw" in entry}
    # On a unit that restricts nothing, a first DeviceAllow would deny every other device.
    if not unit.get("DeviceAllow") and unit.get("DevicePolicy", ["auto"])[-1:] in ([], ["auto"]):
        return None
    wanted = {f"/dev/char/{major}:{minor}": "rwm" for major, minor in numbers}
    wanted = _engine_devices(rules) | wanted
    missing = [f"DeviceAllow={path} {how}" for path, how in wanted.items() if path not in listed]
    return _systemctl("set-property", "--runtime", "--", group.unit, *missing) if missing else None


def withdraw(group: Cgroup, numbers: Numbers) -> None:
    paths = {f"/dev/char/{major}:{minor}" for major, minor in numbers}
    entries = properties(group.unit).get("DeviceAllow", [])
    kept = [entry for entry in entries if entry.rpartition(" ")[0] not in paths]
    if kept and kept != entries:  # the list can only be cleared, and filled again
        assignments = [f"DeviceAllow={entry}" for entry in ("", *kept)]
        finish(_systemctl("set-property", "--runtime", "--", group.unit, *assignments))


def _systemctl(*words: str) -> child.Child:
    # From a container's pid namespace, systemctl cannot check who holds systemd's own socket.
    in_container = str(os.getpid()) != os.readlink("/proc/self")
    env = ENV | {"SYSTEMCTL_FORCE_BUS": str(int(in_container))}
    return child.Child(["systemctl", *words], env)


def finish(call: child.Child) -> bytes:
    result = call.finish(DEADLINE_SECONDS)
    if not result.ok:
        cause = f"systemd did not take the device rules (systemctl: {result.failure})"
        raise Refusal(cause, "check `systemctl status` and the journal")
    return result.output


def properties(unit: str) -> Properties:
    """The unit's settings, each a list that an empty assignment clears."""
    try:
        drop_ins = [f"{unit}.d/{name}" for name in files.names(f"{TRANSIENT}/{unit}.d")]
        data = b"\n".join(files.read(f"{TRANSIENT}/{name}") for name in (unit, *drop_ins))
    except OSError:  # hidden from us, or being rewritten: never mistake that for "no rules"
        data = finish(_systemctl("show", "-p", "DevicePolicy,DeviceAllow,BPFProgram", "--", unit))
    found: Properties = {}
    for line in data.decode(errors="replace").splitlines():
        key, _, value = line.partition("=")
        if value:
            found.setdefault(key, []).append(value)
        else:
            found[key] = []
    return found


def _engine_devices(rules: list[Rule]) -> dict[str, str]:
    """runc 1.1.3 to 1.1.6 leave these out of the unit; they would go when systemd applies ours."""
    found: dict[str, str] = {}
    for rule in rules:
        kind = {"c": "char", "b": "block"}.get(rule.kind)
        access = "".join(letter for letter in "rwm" if letter in rule.access)
        if not rule.allow:
            found.clear()
        elif kind and access and rule.major is not None and rule.minor is not None:
            found[f"/dev/{kind}/{rule.major}:{rule.minor}"] = access
    return found


def _forget_pinned_filter(unit: str) -> None:
    """crun 1.23 and later give systemd their filter, and a reload would attach it again.

    D-Bus cannot clear BPFProgram. A drop-in can, but outlives the unit; its own file does not.
    """
    path = f"{TRANSIENT}/{unit}"
    before = os.stat(path)
    lines = files.read(path).splitlines(keepends=True)
    kept = b"".join(line for line in lines if not line.startswith(b"BPFProgram=device:"))
    files.replace(path, kept, like=before)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # else: "needs a daemon-reload"

"""The shim's two edits: config.json before a create, and the device list of an update."""

import _signal
import os

from . import fastjson, files, request
from .bundle import OUR_RULE, Allowed, Bundle, OverLimit, load
from .errors import Refusal
from .fastjson import Json
from .host import Host
from .installation import STAGES, hook_entry, is_our_hook
from .runtime_args import Call


def prepare(call: Call, runtime: str, environment: dict[bytes, bytes], host: Host) -> None:
    if call.command == "update":
        if "resources" in call.options:
            _keep_rules_in_update(call, runtime, environment)
        return
    path = _config_path(call)
    try:
        bundle = load(path)
    except OverLimit:
        from . import unreadable

        if unreadable.may_be_granted(path):
            raise
        return
    if edit_config(bundle, call.container, host):
        path = os.path.realpath(path)
        files.replace(path, fastjson.dumps(bundle.config), 0o600, like=os.stat(path))


def _config_path(call: Call) -> str:
    if config := call.options.get("config"):  # crun resolves it before it enters the bundle
        return os.path.abspath(config)
    return os.path.abspath(os.path.join(call.options.get("bundle", ""), "config.json"))


def edit_config(bundle: Bundle, container: str, host: Host) -> bool:
    """Write the plan's rules and our hook into the bundle. Returns whether anything changed."""
    changed = _unmap_markers(bundle)
    engine_rules = bundle.engine_rules()  # ours from an earlier run may be out of date
    ours = []
    if asked := request.read(bundle):
        from . import policy, start

        start.set_deadline()
        grant = policy.decide(bundle, asked, host)
        hooked = any(is_our_hook(hook) for s in STAGES for hook in bundle.items(dict, "hooks", s))
        if not grant.is_optional():
            start.check_kernel(os.uname().release)
        plan = start.make_plan(bundle, grant, host) if grant.requests else None
        _signal.alarm(0)  # it would outlive the exec
        if plan and plan.nodes:
            allowed = Allowed(engine_rules)
            ours = [
                rule | {OUR_RULE: True}
                for rule in plan.rules()
                if not host.rootless and (rule["major"], rule["minor"]) not in allowed
            ]
            if not hooked:
                others = bundle.get(list, "hooks", STAGES[0])
                _table(bundle.config, "hooks")[STAGES[0]] = [*others, hook_entry()]
                changed = True
        elif not hooked:
            start.log_ignored(container, bundle, grant, host)
    if engine_rules + ours != bundle.rules():
        _table(_table(bundle.config, "linux"), "resources")["devices"] = engine_rules + ours
        changed = True
    return changed


def _table(parent: Json, key: str) -> Json:
    parent[key] = parent.get(key) or {}
    return parent[key]


def _unmap_markers(bundle: Bundle) -> bool:
    """With `hostUsers: false` engines ID-map every volume, which fails for /dev/null."""
    changed = False
    for vendor in request.MARKER_FOLDERS:
        for mount in request.marker_mounts(bundle, vendor):
            before = dict(mount)
            for key in ("uidMappings", "gidMappings"):
                mount.pop(key, None)
            if mount.get("options"):
                mapping = ("idmap", "ridmap")
                mount["options"] = [o for o in mount["options"] if not str(o).startswith(mapping)]
            changed |= mount != before
    return changed


def _keep_rules_in_update(call: Call, runtime: str, environment: dict[bytes, bytes]) -> None:
    """containerd sends its own copy of the device list, and crun would enforce just that."""
    from .linux import child

    source = call.options["resources"]
    data = files.read(source) if source != "-" else open(0, "rb", closefd=False).read()  # noqa: SIM115
    try:
        resources = fastjson.loads(data)
        if resources["devices"]:
            query = [runtime, *call.words[: call.command_at], "state", call.container]
            state = fastjson.loads(child.run(query, 10, environment).output)
            rules = load(os.path.join(state["bundle"], "config.json")).rules()
            if ours := [rule for rule in rules if rule.get(OUR_RULE)]:
                resources["devices"] += ours
                data = fastjson.dumps(resources)
    except (ValueError, KeyError, TypeError, Refusal):
        pass  # no device list, or a fault that the runtime will name better than we can
    copy = os.memfd_create("resources", 0)
    os.write(copy, data)
    os.lseek(copy, 0, os.SEEK_SET)
    place = call.places["resources"]
    call.words[place] = call.words[place].removesuffix(source) + f"/proc/self/fd/{copy}"


def report(error: Exception, call: Call) -> None:
    from . import failure

    try:
        bundle = load(_config_path(call)) if call.command in ("create", "run") else None
    except Exception:
        bundle = None
    reason = "gpuhook: " + failure.report(error, call.container or None, bundle)
    # containerd and Docker show the last error in the runtime's log, not its stderr.
    if log := call.options.get("log", "").removeprefix("file:"):
        as_json = call.options.get("log-format") == "json"
        line = fastjson.dumps({"level": "error", "msg": reason}) if as_json else reason.encode()
        try:
            if not log.startswith(("journald:", "syslog:")):
                with open(log, "ab") as file:
                    file.write(line + b"\n")
        except OSError:
            pass

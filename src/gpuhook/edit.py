"""The shim's edit of config.json."""

from . import fastjson, files, request
from .bundle import OUR_RULE, Allowed, Bundle, load
from .errors import Refusal
from .fastjson import Json
from .host import Host
from .installation import STAGES, hook_entry, is_our_hook
from .runtime_args import Call


def prepare(call: Call, host: Host) -> None:
    try:
        bundle = load(call.config_path())
        request.read(bundle)
    except Refusal as error:
        from . import failure, unreadable

        if unreadable.text_asks(call.config_path(), host):
            raise
        failure.report(error, call.container, None, "skipped")
        return
    if edit_config(bundle, call.container, host):
        import os

        path = os.path.realpath(bundle.path)
        files.replace(path, fastjson.dumps(bundle.config), 0o600, like=os.stat(path))


def edit_config(bundle: Bundle, container: str, host: Host) -> bool:
    """Write the plan's rules and our hook into the bundle. Returns whether anything changed."""
    changed = _unmap_markers(bundle)
    engine_rules = bundle.engine_rules()  # ours from an earlier run may be out of date
    ours = []
    if asked := request.read(bundle):
        from . import policy, start

        grant = policy.decide(bundle, asked, host)
        hooked = any(is_our_hook(hook) for s in STAGES for hook in bundle.items(dict, "hooks", s))
        if not grant.is_optional():
            start.check_kernel()
        plan = start.make_plan(bundle, grant, host) if grant.requests else None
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

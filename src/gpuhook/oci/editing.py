"""Write edits into a config.json, or into an update's resources, and change nothing else."""

from ..model.decision import Edits
from ..model.rules import Numbers
from .bundle import OUR_RULE, Config
from .entry import STAGES, is_our_hook

ID_MAPS = ("idmap", "ridmap")


def rules_for(numbers: Numbers) -> list[dict[str, object]]:
    pairs = ({"major": major, "minor": minor} for major, minor in numbers)
    return [{"allow": True, "type": "c", **pair, "access": "rwm"} for pair in pairs]


def calls_us(config: Config) -> bool:
    hooks = config.get("hooks") or {}
    return any(is_our_hook(hook) for stage in STAGES for hook in hooks.get(stage) or [])


def edit_config(config: Config, edits: Edits) -> bool:
    """Returns whether anything changed. The nodes are left to the hook, which labels them."""
    changed = False
    plain = {(mount.source, mount.destination) for mount in edits.mounts}
    for mount in filter(None, config.get("mounts") or []) if plain else ():
        if (mount.get("source"), mount.get("destination")) in plain:
            before = dict(mount)
            for key in ("uidMappings", "gidMappings"):
                mount.pop(key, None)
            if options := mount.get("options"):
                mount["options"] = [o for o in options if not str(o).startswith(ID_MAPS)]
            changed |= mount != before
    if edits.hooks and not calls_us(config):
        hooks = _table(config, "hooks")
        hooks[STAGES[0]] = [*(hooks.get(STAGES[0]) or []), *edits.hooks]
        changed = True
    old = ((config.get("linux") or {}).get("resources") or {}).get("devices") or []
    new = [rule for rule in old if not (rule and rule.get(OUR_RULE))]  # ours may be out of date
    new += [rule | {OUR_RULE: True} for rule in rules_for(edits.rules)]
    if new != old:
        _table(_table(config, "linux"), "resources")["devices"] = new
    return changed or new != old


def _table(parent: Config, key: str) -> Config:
    parent[key] = parent.get(key) or {}
    table: Config = parent[key]
    return table

"""CRI-O and podman, which read hooks from folders."""

import os
from typing import Any

from ..base.programs import SYSTEM_PATH, which
from ..model.errors import Refusal
from ..oci.entry import STAGES, hook_entry, is_our_hook
from . import links
from .documents import Document, Edit, Root, dig
from .facts import Options, Survey

PACKAGED = "/usr/share/containers/oci/hooks.d"
LOCAL = "/etc/containers/oci/hooks.d"
NAME = "nvidia-gpu.json"
# Main files, the pattern of drop-ins, and the table of the settings that matter here.
LAYOUTS = {
    "crio": (["/etc/crio/crio.conf"], "/etc/crio/crio.conf.d/*", ["crio", "runtime"]),
    "podman": (
        ["/usr/share/containers/containers.conf", "/etc/containers/containers.conf"],
        "/etc/containers/containers.conf.d/*.conf",
        ["engine"],
    ),
}


def definition(stage: str = STAGES[0]) -> dict[str, object]:
    # `always`: hooks.d can match neither a mount's destination nor a variable.
    when = {"always": True}
    return {"version": "1.0.0", "hook": hook_entry(stage), "when": when, "stages": [stage]}


def _values(engine: str, root: Root, *keys: str) -> list[Any]:
    """A setting in each file that has it, the one in force last."""
    mains, drop_ins, table = LAYOUTS[engine]
    values = (dig(root.load(path), [*table, *keys]) for path in (*mains, *root.matching(drop_ins)))
    return [value for value in values if value is not None]


def _folders(engine: str, root: Root) -> list[str]:
    listed = [[PACKAGED], *_values(engine, root, "hooks_dir")][-1]
    return [path for path in listed if isinstance(path, str)]


def _hooks(engine: str, root: Root) -> dict[str, object]:
    """The hooks in force. A later folder's file hides an earlier one of the same name."""
    paths = [p for folder in _folders(engine, root) for p in root.matching(f"{folder}/*.json")]
    found: dict[str, object] = {}
    for path in {os.path.basename(path): path for path in paths}.values():
        try:
            hook = root.load(path).get("hook")
        except Refusal:
            continue
        found[path] = hook if isinstance(hook, dict) else {"path": hook}
    return found


def _binary(engine: str, name: str, root: Root) -> str:
    """Empty where podman has no such runtime."""
    if engine == "crio":
        named = filter(None, _values(engine, root, "runtimes", name, "runtime_path"))
        return str([name, *named][-1])
    tops = ("/usr/bin", *SYSTEM_PATH.split(":"))
    usual = [name] if "/" in name else [f"{top}/{name}" for top in tops]
    paths = [usual, *_values(engine, root, "runtimes", name)][-1]
    return next((str(p) for p in paths if p in root.links or root.real(p).is_file()), "")


def _default(engine: str, root: Root) -> str:
    key = "default_runtime" if engine == "crio" else "runtime"
    usual = "crun" if _binary(engine, "crun", root) else "runc"
    return str([usual, *filter(None, _values(engine, root, key))][-1])


def survey(engine: str, root: Root) -> Survey:
    default = _default(engine, root)
    names = [default, *(name for table in _values(engine, root, "runtimes") for name in table)]
    runtimes = {name: _binary(engine, name, root) for name in names}
    cdi = [folder for listed in _values(engine, root, "cdi_spec_dirs")[-1:] for folder in listed]
    return Survey(runtimes[default] or default, runtimes, _hooks(engine, root), cdi_folders=cdi)


def edits(engine: str, root: Root, options: Options) -> list[Edit]:
    if options.beside:
        return _without_restart(engine, root)
    _, drop_ins, table = LAYOUTS[engine]
    taken = [os.path.basename(path) for path in root.matching(drop_ins)]
    last = max((name for name in taken if "gpuhook" not in name), default="")
    name = "zz-gpuhook.conf" if last < "zz-gpuhook.conf" else f"{last}.gpuhook.conf"  # read last
    drop_in = f"{os.path.dirname(drop_ins)}/{name}"
    found = _shim_before_crun(drop_in, root) if engine == "podman" else []
    found += _named(engine, drop_in, root, options)
    ours, in_force = f"{LOCAL}/{NAME}", _hooks(engine, root)
    if any(map(is_our_hook, in_force.values())) and ours not in in_force:
        return found  # by the package
    if root.load(ours) and not is_our_hook(root.load(ours).get("hook")):
        raise Refusal(f"{ours} is another tool's hook", "remove or rename it")
    found += [Edit(ours, [key], value) for key, value in definition().items()]
    listed = _folders(engine, root)
    is_hidden = root.load(ours) and ours not in in_force  # by a later folder's file
    if LOCAL not in listed or is_hidden:
        others = [folder for folder in listed if folder != LOCAL]
        found.append(Edit(drop_in, [*table, "hooks_dir"], [*others, LOCAL]))
    return found


def _without_restart(engine: str, root: Root) -> list[Edit]:
    """In a folder that CRI-O watches already, and if possible in one that outlasts a reboot."""
    if any(map(is_our_hook, _hooks(engine, root).values())):
        return []
    listed = sorted(_folders(engine, root), key=lambda f: (f.startswith("/run"), f != LOCAL))
    if not (folder := next((f for f in listed if os.access(root.real(f), os.W_OK)), None)):
        raise Refusal(f"CRI-O's hooks_dir, {', '.join(listed)}, is read-only", f"add {LOCAL} to it")
    content = definition() | {"hook": links.hook(root)}
    return [Edit(f"{folder}/gpuhook-chart.json", [key], value) for key, value in content.items()]


def _named(engine: str, drop_in: str, root: Root, options: Options) -> list[Edit]:
    """hooks.d serves every runtime, so these only have to run the real one."""
    now, found = survey(engine, root), []
    tables = _values(engine, root, "runtimes")
    # podman's first path that exists counts, but the toolkit's may be gone already.
    listed = {name: str(paths) for table in tables for name, paths in table.items()}
    runtimes = {name: binary or listed.get(name, "") for name, binary in now.runtimes.items()}
    for name in links.to_name(runtimes, options, root):
        if engine == "podman":
            keys = ["engine", "runtime"] if "/" in name else ["engine", "runtimes", name]
            shim = links.shim_for(now.default, root)
            found.append(Edit(drop_in, keys, shim if "/" in name else [shim]))
            continue
        # A drop-in replaces a runtime's whole table. The shim finds the old one's containers.
        model = name if name in runtimes else _default(engine, root)
        table: Document = [{}, *_values(engine, root, "runtimes", model)][-1]
        binary = links.shim_for(now.default, root) if name in runtimes else now.default
        table = table | {"runtime_path": [*which(binary), os.path.join("/usr/bin", binary)][0]}
        found.append(Edit(drop_in, ["crio", "runtime", "runtimes", name], table))
    return found


def _shim_before_crun(drop_in: str, root: Root) -> list[Edit]:
    """podman's updates carry a device list, and crun would revoke a hook's grant with it.

    Each runtime keeps its name, which existing containers know it by.
    """
    runtimes = {"crun": _binary("podman", "crun", root)} | survey("podman", root).runtimes
    return [
        Edit(drop_in, ["engine", "runtime"], links.shim_for(binary, root))
        if "/" in name
        else Edit(drop_in, ["engine", "runtimes", name], [links.shim_for(binary, root), binary])
        for name, binary in runtimes.items()
        if not links.is_shim(binary) and os.path.basename(binary).startswith("crun")
    ]

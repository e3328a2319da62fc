"""Imports point down, lazy ones too. docs/architecture.md draws the rows."""

import ast
import graphlib
import posix
import re
import sys
from importlib.util import resolve_name

from support.programs import PROJECT, TESTS, run

SOURCE = PROJECT / "src"
ROWS = [
    "hook shim cdi_hook cli",
    "kube",
    "nri diagnose",
    "node setup toolkit",
    "start sim",
    "core apply",
    "vendors oci",
    "host",
    "base",
    "model",
]
ROW_OF = {name: number for number, row in enumerate(ROWS) for name in row.split()}


def name_of(path):
    return ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in (SOURCE / "gpuhook").rglob("*.py")}


def imports(path, package=None):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{base}.{alias.name}" if f"{base}.{alias.name}" in MODULES else base


IMPORTS = {name: set(imports(path, name_of(path.parent))) for name, path in MODULES.items()}
OURS = {name: found & MODULES.keys() - {"gpuhook"} for name, found in IMPORTS.items()}


def room(module):
    return module.split(".")[1]


def test_imports_point_down():
    upward = [
        (name, other)
        for name, others in OURS.items()
        for other in others
        if room(name) != room(other) and ROW_OF[room(name)] >= ROW_OF[room(other)]
    ]
    assert upward == []


def test_no_cycle():
    assert len(list(graphlib.TopologicalSorter(OURS).static_order())) == len(MODULES)


def test_only_entry_points_lie_loose_at_the_top():
    assert {room(name) for name in MODULES if name != "gpuhook"} == ROW_OF.keys()
    loose = {path.stem for path in (SOURCE / "gpuhook").glob("*.py")}
    assert loose - {"__init__"} <= set(ROWS[0].split())


def test_the_applier_knows_no_vendor():
    used = {
        room(other) for name in OURS if name.startswith("gpuhook.apply") for other in OURS[name]
    }
    assert "vendors" not in used
    for name, path in MODULES.items():
        if name != "gpuhook" and room(name) in ("apply", "core", "oci", "base", "model"):
            assert not re.search(r"(?i)nvidia|cuda|\b(amd|intel|195|226)\b", path.read_text()), name


def test_private_modules_have_one_home():
    assert not [m for found in IMPORTS.values() for m in found - {"_typeshed"} if m[0] == "_"]
    users = {name for name, path in MODULES.items() if "__import__" in path.read_text()}
    assert users == {"gpuhook.base.cpython"}


def test_imports_stand_at_the_top():
    for name, path in MODULES.items():
        tree = ast.parse(path.read_text())
        inner = [n for top in tree.body if hasattr(top, "name") for n in ast.walk(top)]
        assert not [n for n in inner if isinstance(n, ast.Import | ast.ImportFrom)], name


def test_no_test_file_imports_another():
    for path in TESTS.rglob("*.py"):
        assert not [name for name in imports(path, "support") if "test_" in name], path


INSIDE = """
import gpuhook.apply, sys
sys.meta_path = []
for module, name in {}:
    eval(name, vars(sys.modules[module]))
"""


def lazy_names_in_use(path):
    """Those that code reads as it runs, and not only in annotations."""
    tree = ast.parse(path.read_text())
    lazy = {a.name for top in tree.body if getattr(top, "is_lazy", 0) for a in top.names}
    for node in ast.walk(tree):
        for field in ("annotation", "returns", "value" * isinstance(node, ast.TypeAlias)):
            if getattr(node, field, None):
                setattr(node, field, None)
    return lazy & {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def test_code_that_runs_inside_a_container_needs_no_import():
    """`Target.enter` ends all imports, so what the applier can reach there must be loaded."""
    reached = [f"gpuhook.apply.{name}" for name in ("nodes", "driver", "trees", "committed")]
    for name in reached:  # grows
        # The first makes its choices when it is loaded, and the second never runs.
        reached += OURS[name] - {*reached, "gpuhook.base.cpython", "gpuhook.model.shapes"}
    uses = [(name, lazy) for name in reached for lazy in lazy_names_in_use(MODULES[name])]
    assert "gpuhook.base.fastjson" in reached and uses
    of_os = {n for name in reached for n in re.findall(r"\bos\.(\w+)", MODULES[name].read_text())}
    assert of_os <= {*vars(posix), "path", "fsencode", "fsdecode"}  # see gpuhook_packed.py
    run(sys.executable, "-S", "-c", f"import sys; sys.path = {sys.path}" + INSIDE.format(uses))

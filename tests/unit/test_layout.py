"""Imports point down, lazy ones too. docs/architecture.md draws the rows."""

import ast
import graphlib
import re
from importlib.util import resolve_name

from support.programs import PROJECT, TESTS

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

"""The one folder that every package wraps. It runs from wherever it lies."""

import ast
import compileall
import gzip
import marshal
import os
import py_compile
import shutil
import sys

import binaries
import components
from common import PACKAGING, PROJECT, PYTHON, VERSION, copy, run_with_tools, write

from gpuhook.base import launchers

UNUSED = """__phello__ _pyrepl config-* curses dbm ensurepip idlelib pydoc* site-packages
test tkinter turtle* profiling compression/zstd venv xml* doctest.py pdb.py _pydecimal.py *.orig
_sysconfigdata_*_conda* _*_support.py antigravity.py ctypes/macholib this.py"""
UNUSED_EXTENSIONS = """_bz2 _codecs_ _ctypes_test _curses _elementtree _hashlib _interp _lsprof
_lzma _multibytecodec _remote_debugging _zstd _test _tkinter _uuid _xx pyexpat readline xx"""
INDEX_SIZE = 1 << 14  # as gpuhook_packed.py reads it
EXTENSIONS = ("_json", "_struct", "_ctypes", "_prctl")  # that a start loads
NOT_AT_A_START = ("cli", "kube", "nri", "diagnose", "node", "setup", "sim")


def make(build):
    top, library = build.folder, build.folder / "python/lib" / PYTHON
    runtime = list(components.conda("python", build))
    site = build.work / "site"
    wheels = [*components.wheels(build, site), components.prctl(build, runtime, site)]
    _add_python(runtime, top / "python")
    _add_modules(site, library)
    _add_libraries(runtime, top / "python")
    binaries.strip(top, build.arch)
    binaries.check(top)
    _compile(library)
    for program in launchers.PROGRAMS:
        write(top / "bin" / program, launchers.relocating(program), 0o755)
    _add_shared(build, top / "share")
    write(top / "share/licenses/COMPONENTS", f"gpuhook\t{VERSION}\tMIT\t\n")
    copy(PROJECT / "LICENSE", top / "share/licenses/LICENSE")
    components.credit(runtime + wheels, top / "share/licenses")
    run_with_tools("sbom.py", top / "share")
    copy(top / "share/gpuhook/sbom.cdx.json", build.output / f"{build.name}.cdx.json")


def _add_python(runtime, target):
    (source,) = [part.folder for part in runtime if part.name == "python"]
    copy(source / "bin" / PYTHON, target / "bin/python3")
    unused = [f"lib-dynload/{name}*" for name in UNUSED_EXTENSIONS.split()] + UNUSED.split()
    gone = {path for pattern in unused for path in (source / "lib" / PYTHON).glob(pattern)}

    def ignore(folder, names):
        return [n for n in names if n == "__pycache__" or source / folder / n in gone]

    shutil.copytree(source / "lib" / PYTHON, target / "lib" / PYTHON, ignore=ignore)


def _add_modules(installed, library):
    site = library / "site-packages"
    unused = "*.pyi _pydantic_core RECORD example.py licenses LICEN* bin .lock"
    shutil.copytree(installed, site, ignore=shutil.ignore_patterns(*unused.split()))
    shutil.copytree(
        PROJECT / "src/gpuhook", site / "gpuhook", ignore=shutil.ignore_patterns("__pyc*")
    )
    copy(PACKAGING / "gpuhook_packed.py", library / "gpuhook_packed.py")
    for path in filter(os.path.isfile, library.rglob("*")):
        path.chmod(0o644)
        if path.suffix == ".py" and (text := path.read_bytes()).startswith(b"#!"):
            path.write_bytes(b"\n" + text.partition(b"\n")[2])  # no script, and no host's Python


def _add_libraries(runtime, target):
    """As files under their SONAMEs. The interpreter's RPATH leads there."""
    for name in {name for path in binaries.below(target) for name in binaries.needed(path)}:
        for part in runtime:
            if (part.folder / "lib" / name).exists():
                write(target / "lib" / name, (part.folder / "lib" / name).read_bytes())


def _compile(library):
    # Unchecked: a package manager or `cp` changes the times, and nothing may be written later.
    mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
    options = {"quiet": 1, "workers": 0, "stripdir": library, "invalidation_mode": mode}
    if not compileall.compile_dir(library, **options):
        sys.exit("the modules do not compile")
    site, modules, pack = library / "site-packages", {}, b""
    for path in (*sorted((site / "gpuhook").rglob("*.py")), site / "prctl.py"):
        name = str(path.relative_to(site))
        if not name.removeprefix("gpuhook/").startswith(NOT_AT_A_START):
            code = marshal.dumps(compile(_without_signatures(path), name, "exec", optimize=2))
            module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            modules[module] = (f"site-packages/{name}", len(code), INDEX_SIZE + len(pack))
            pack += code
    for name in EXTENSIONS:
        (path,) = library.glob(f"*/{name}.*so")
        modules[name] = (str(path.relative_to(library)),)
    index = marshal.dumps(modules)
    assert len(index) <= INDEX_SIZE
    write(site / "gpuhook/start.marshal", index.ljust(INDEX_SIZE, b"\0") + pack)


def _without_signatures(path):
    """Each function's annotations are a code object, which every start would have to load."""
    module = ast.parse(path.read_bytes())
    for node in ast.walk(module):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns, node.type_params = None, []
    return module


def _add_shared(build, share):
    made = build.work / "generated"
    run_with_tools("generate.py", made)
    for page in made.glob("*.1"):
        write(share / f"man/man1/{page.name}.gz", gzip.compress(page.read_bytes(), 9, mtime=0))
    for source, place in {
        made / "bash": "bash-completion/completions/gpuhook",
        made / "zsh": "zsh/site-functions/_gpuhook",
        made / "fish": "fish/vendor_completions.d/gpuhook.fish",
        PACKAGING / "gpuhook.cil": "gpuhook/gpuhook.cil",
        PACKAGING / "units": "units",
        PROJECT / "config": "settings",
        PROJECT / "README.md": "doc/gpuhook/README.md",
        PROJECT / "CHANGELOG.md": "doc/gpuhook/CHANGELOG.md",
        PROJECT / "docs": "doc/gpuhook/docs",
    }.items():
        copy(source, share / place)

"""The packages' first import: it finds the libraries, and serves the start path from one file.

That spares each start a listing of a dozen folders, and a stat and an open for each module. It
also puts off most of `os`, whose abstract classes take 2 ms to build.
"""

import _frozen_importlib
import _imp
import marshal
import posix
import sys
from _frozen_importlib_external import ExtensionFileLoader

LIBRARY = __file__.rpartition("/")[0]
TOP = f"{LIBRARY}/site-packages"
# It stays open. Reading all of it at once would cost a container without GPUs 0.5 ms.
PACK = posix.open(f"{TOP}/gpuhook/start.marshal", posix.O_RDONLY)
INDEX_SIZE = 1 << 14
MODULES = marshal.loads(posix.pread(PACK, INDEX_SIZE, 0))  # name: path, size and offset


class Packed:
    @staticmethod
    def find_spec(name, _path=None, _target=None):
        if name == "os":
            return type(__spec__)(name, PartOfOs)
        if name not in MODULES:
            return None
        path = f"{LIBRARY}/{MODULES[name][0]}"
        loader = ExtensionFileLoader(name, path) if path.endswith(".so") else Packed
        spec = type(__spec__)(name, loader, origin=path)
        spec.has_location, spec.cached = True, ""
        if path.endswith("/__init__.py"):
            spec.submodule_search_locations = [path.rpartition("/")[0]]
        return spec

    @staticmethod
    def create_module(_spec):
        return None

    @staticmethod
    def exec_module(module):
        exec(marshal.loads(posix.pread(PACK, *MODULES[module.__name__][1:])), vars(module))


class PartOfOs(Packed):
    """`posix`, `os.path` and two functions. The first use of any other name brings all of `os`."""

    @staticmethod
    def exec_module(os):
        def complete(name):
            if name.startswith("__") and name != "__all__":
                raise AttributeError(name)
            del os.__getattr__
            exec(_imp.get_frozen_object("os"), vars(os))
            return getattr(os, name)

        codec = (sys.getfilesystemencoding(), "surrogateescape")
        vars(os).update({k: v for k, v in vars(posix).items() if k[0] != "_" and k != "environ"})
        os.fsencode = lambda path: p.encode(*codec) if type(p := posix.fspath(path)) is str else p
        os.fsdecode = lambda path: p if type(p := posix.fspath(path)) is str else p.decode(*codec)
        os.path = sys.modules["os.path"] = __import__("posixpath")
        os.__getattr__ = complete


def load_directly(name, *more, **options):
    """importlib's locks and specs take as long as reading a small module does: 1.7 ms in all."""
    entry = MODULES.get(name)
    if not entry or not entry[1:] or name in sys.modules or not sys.meta_path:
        return find_and_load(name, *more, **options)
    above, _, last = name.rpartition(".")
    parent = above and (sys.modules.get(above) or load_directly(above, *more))
    if name in sys.modules:  # its package has imported it
        return sys.modules[name]
    module = sys.modules[name] = type(sys)(name)
    module.__file__, module.__package__ = f"{LIBRARY}/{entry[0]}", above
    if entry[0].endswith("/__init__.py"):
        module.__package__, module.__path__ = name, [module.__file__.rpartition("/")[0]]
    try:
        Packed.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    if parent:
        setattr(parent, last, module)
    return module


if "os" not in sys.modules:  # else it is a command for people, which may have threads
    find_and_load = _frozen_importlib._find_and_load
    _frozen_importlib._find_and_load = load_directly
sys.path.append(TOP)
sys.meta_path.insert(0, Packed)

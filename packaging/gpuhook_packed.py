"""The packages' first import: it finds the libraries, and serves the start path from one file.

That spares each start a listing of a dozen folders, and a stat and an open for each module.
"""

import marshal
import posix
import sys

TOP = f"{__file__.rpartition('/')[0]}/site-packages"
# It stays open. Reading all of it at once would cost a container without GPUs 0.5 ms.
PACK = posix.open(f"{TOP}/gpuhook/start.marshal", posix.O_RDONLY)
INDEX_SIZE = 1 << 14
MODULES = marshal.loads(posix.pread(PACK, INDEX_SIZE, 0))  # name: path below TOP, size and offset


class Packed:
    @staticmethod
    def find_spec(name, _path=None, _target=None):
        if name not in MODULES:
            return None
        path = f"{TOP}/{MODULES[name][0]}"
        spec = type(__spec__)(name, Packed, origin=path)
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


sys.path.append(TOP)
sys.meta_path.insert(0, Packed)

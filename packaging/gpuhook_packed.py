"""The packages' first import: it finds the libraries, and serves the start path from one file.

That spares each start a listing of a dozen folders, and a stat and an open for each module.
"""

import marshal
import sys

TOP = f"{__file__.rpartition('/')[0]}/site-packages"
with open(f"{TOP}/gpuhook/start.marshal", "rb", buffering=0) as file:
    MODULES = marshal.loads(file.readall())  # name: path below TOP, and marshalled code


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
        exec(marshal.loads(MODULES[module.__name__][1]), vars(module))


sys.path.append(TOP)
sys.meta_path.insert(0, Packed)

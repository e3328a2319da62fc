"""Strip the binaries, and see that they ask no more of a host than we promise."""

import os
import re
import sys

from common import GLIBC, run, tool

GLIBC_PARTS = ("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1")
GLIBC_PARTS += ("libutil.so.1",)
BUILT_IN = b"/home/conda/feedstock_root"
LOADERS = {"x86_64": "lib64/ld-linux-x86-64.so.2", "aarch64": "lib/ld-linux-aarch64.so.1"}


def below(folder):
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not path.is_symlink():
            with open(path, "rb") as file:
                if file.read(4) == b"\x7fELF":
                    yield path


def strip(folder, arch):
    for path in below(folder):
        run(tool("strip", arch), "--strip-unneeded", "--remove-section=.comment", path)
        # Some look for files where they were built, and a user of the host could own that folder.
        nowhere = b"/dev/null/".ljust(len(BUILT_IN), b"_")
        data = path.read_bytes().replace(BUILT_IN, nowhere)
        # `import _ctypes` has libffi read all of the host's mounts, which are thousands on a node,
        # to guess how a callback's memory is best mapped. We have no callbacks.
        if path.name.startswith("libffi."):
            data = data.replace(b"/proc/mounts\0", b"/dev/null\0\0\0\0")
        path.write_bytes(data)


def needed(path):
    return re.findall(r"\(NEEDED\).*\[(.*)\]", _read(path))


def check(folder):
    known = {*GLIBC_PARTS, *map(os.path.basename, LOADERS.values())}
    known |= {path.name for path in below(folder)}
    for path in below(folder):
        for version in re.findall(r"Name: GLIBC_(\S+)  Flags", _read(path)):
            if not version[0].isdigit() or tuple(map(int, version.split("."))) > GLIBC:
                sys.exit(f"{path.name} needs glibc {version}, and we promise {GLIBC[0]}.{GLIBC[1]}")
        if re.search(r"PATH\).*[\[:]/", _read(path)):
            sys.exit(f"{path.name} looks for libraries outside the package")
        if lacking := set(needed(path)) - known:
            sys.exit(
                f"{path.name} needs {min(lacking)}, which is neither glibc's nor in the package"
            )


def _read(path):
    command = ("readelf", "--wide", "--dynamic", "--version-info", path)
    return run(*command, env=os.environ | {"LC_ALL": "C"})

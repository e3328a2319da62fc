"""The RPMs, by rpmbuild."""

import shutil
import sys
from pathlib import Path

from common import PACKAGING, VERSION, run


def write(build):
    top = build.work / "rpm"
    macros = {
        "_topdir": top,
        "packaging": PACKAGING,
        "folder": build.folder,
        "builder": sys.executable,
    }
    macros |= {"gpuhook_version": VERSION, "gpuhook_release": build.release}
    options = [f"--define={name} {value}" for name, value in macros.items()]
    options += [f"--target={build.arch}-linux", *build.for_rpmbuild]
    run("rpmbuild", "--quiet", "-bb", *options, PACKAGING / "rpm.spec")
    return [Path(shutil.copy(path, build.output)) for path in sorted(top.glob("RPMS/*/*.rpm"))]

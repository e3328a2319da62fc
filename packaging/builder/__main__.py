"""Build gpuhook's packages into dist/. Run it through scripts/package."""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import archives
import check
import contents
import deb
import rpm
from common import PROJECT, Build

FORMS = {"deb": deb.write, "rpm": rpm.write, "tar": archives.tarball, "oci": archives.image}
ON_REQUEST = {"check": check.write_check}


def main():
    words = [*sys.argv[1:], "--"]
    ours, for_rpmbuild = words[: words.index("--")], words[words.index("--") + 1 : -1]
    parser = argparse.ArgumentParser(prog="scripts/package")
    parser.add_argument(
        "forms", nargs="*", choices=[*FORMS, *ON_REQUEST], help="default: all but check"
    )
    parser.add_argument("--arch", choices=["x86_64", "aarch64"], default=os.uname().machine)
    parser.add_argument("--release", type=int, default=1, help="of the RPMs and the debs")
    parser.add_argument("--output", type=Path, default=PROJECT / "dist", help="default: dist")
    options = parser.parse_args(ours)
    os.umask(0o022)
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work, ProcessPoolExecutor() as pool:
        output = options.output.resolve()
        build = Build(Path(work), output, options.arch, options.release, for_rpmbuild)
        contents.make(build)
        for job in [
            pool.submit((FORMS | ON_REQUEST)[form], build) for form in options.forms or FORMS
        ]:
            for path in job.result():
                print(path.relative_to(PROJECT) if path.is_relative_to(PROJECT) else path)


if __name__ == "__main__":
    main()

"""The one file of scripts/gpu-check: a few lines of shell, and then an archive."""

import re
import sys

import binaries
import components
from common import PACKAGING, PYTHON, copy, write, write_tar

MAX_SIZE = 55 << 20
HOME = "/run/gpuhook-check"
# Where the chart's pods have theirs, so they win over the machine's.
SETTINGS_FILE = f"python/lib/{PYTHON}/site-packages/gpuhook/host/settings/chart.toml"
SETTINGS = f'load_modules = false\nlog_file = "{HOME}/gpuhook.log"\n'
HEAD = f"""#!/bin/sh
[ "$(id -u)" = 0 ] || {{ echo "Run this as root, since it starts containers." >&2; exit 1; }}
exec unshare --mount --propagation private sh -ec '
    exec 3<"$0" 4</run
    mount -t tmpfs -o mode=755 gpuhook-check /run
    sed "1,/^# The archive follows/d" <&3 | tar -xzC /run
    exec {HOME}/python/bin/python3 -IS {HOME}/bin/gpu_check.py "$@" 3<&-' "$0" "$@"
# The archive follows
"""


def write_check(build):
    top = build.work / "check"
    copy(build.folder, top)
    copy(PACKAGING / "gpu_check.py", top / "bin/gpu_check.py")
    write(top / SETTINGS_FILE, SETTINGS)
    runc, seccomp = parts = list(components.conda("check", build))
    write(top / "runtime/libseccomp.so.2", (seccomp.folder / "lib/libseccomp.so.2").read_bytes())
    # runc starts a copy of itself with no environment, so only an absolute RPATH leads there.
    program = re.sub(
        re.escape(binaries.BUILT_IN) + rb"[^\0]*_h_env_placehold[^\0]*",
        lambda found: f"{HOME}/runtime".encode().ljust(len(found[0]), b"\0"),
        (runc.folder / "bin/runc").read_bytes(),
    )
    write(top / "runtime/runc", program, 0o755)
    binaries.strip(top / "runtime", build.arch)
    components.credit(parts, top / "share/licenses")
    archive = write_tar(build.work / "check.tar.gz", "w:gz", top, "gpuhook-check", compresslevel=6)
    if archive.stat().st_size > MAX_SIZE:
        sys.exit(f"the check would be larger than {MAX_SIZE >> 20} MiB")
    write(path := build.output / f"{build.name}.check", HEAD.encode() + archive.read_bytes(), 0o755)
    return [path]

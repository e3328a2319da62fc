"""The build at the system's own paths, for the RPM and the deb alike.

usage: system.py FOLDER ROOT VERSION-RELEASE
"""

import sys
from pathlib import Path

from common import PROJECT, copy, link, write

from gpuhook.base import launchers

SINGLE_TENANT_SETTINGS = "etc/gpuhook/conf.d/50-single-tenant.toml"
DOCKERS_HOOK = "usr/bin/nvidia-container-runtime-hook"
TOOLKIT_NAMES = {
    "nvidia-container-runtime": "gpuhook-runc",
    "nvidia-container-runtime-hook": "gpuhook-hook",
    "nvidia-cdi-hook": "gpuhook-cdi-hook",
    "nvidia-ctk": "gpuhook-cdi-hook",
}
UNITS = "usr/lib/systemd/system"


def install(folder, root, build):
    # A folder for each build, so that an upgrade never mixes two versions' modules. Files are put
    # in place in order of name: this folder, the launchers in libexec, and the hooks.d file in
    # share. So nothing is called before it is whole.
    private = f"usr/lib64/gpuhook/{build}"
    copy(folder / "python", root / private)
    for program in launchers.PROGRAMS:
        text = launchers.installed(program, f"/{private}/bin/python3")
        write(root / "usr/libexec/gpuhook" / program, text, 0o755)
        link(root / "usr/bin" / program, f"../libexec/gpuhook/{program}")
    for name in ("man", "bash-completion", "zsh", "fish", "gpuhook", "doc"):
        copy(folder / "share" / name, root / "usr/share" / name)
    copy(folder / "share/licenses", root / "usr/share/licenses/gpuhook")
    copy(PROJECT / "hooks.d", root / "usr/share/containers/oci/hooks.d")
    copy(folder / "share/settings/config.toml", root / "etc/gpuhook/config.toml")
    (root / "etc/gpuhook/conf.d").mkdir(exist_ok=True)
    copy(folder / "share/units", root / UNITS)
    copy(PROJECT / "packaging/90-gpuhook.rules", root / "usr/lib/udev/rules.d/90-gpuhook.rules")
    for unit in ("gpuhook-warm.service", "gpuhook-warm.path"):
        link(root / UNITS / "multi-user.target.wants" / unit, f"../{unit}")


def install_single_tenant(folder, root):
    copy(folder / "share/settings/single-tenant.toml", root / SINGLE_TENANT_SETTINGS)
    link(root / DOCKERS_HOOK, "gpuhook-hook")


def install_toolkit_names(root):
    for name, program in TOOLKIT_NAMES.items():
        link(root / "usr/bin" / name, program)


if __name__ == "__main__":
    folder, root = map(Path, sys.argv[1:3])
    install(folder, root, sys.argv[3])
    install_single_tenant(folder, root)
    (root / DOCKERS_HOOK).unlink()  # RPM lets two packages have the same link
    install_toolkit_names(root)

import os
import platform
import signal
import sys

import click

from .. import __version__
from ..admin import explain, repair, reports, verify
from ..admin.verify.sandbox import Sandbox
from ..apply.cgroup.group import is_unified
from ..base.linux import child, mounts
from ..base.programs import program
from ..host import Host
from ..oci import owner
from .common import json_option, need_root, print_json, real_host, say

COLOURS = {"pass": "green", "unproven": "yellow", "fail": "red"}


@click.command("verify")
@json_option
@click.option("--runtime", help="runc or crun, or its path.  [default: as for gpuhook-runc]")
def command(as_json: bool, runtime: str | None) -> None:
    """Start a short container for each GPU, and say what works.

    It needs no image and no network, runs nothing on a GPU, and changes no GPU's settings. What
    fails alike outside any container is "unproven". The exit status is 1 if a check fails.
    """
    need_root("start containers")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that it still cleans up
    host = real_host()
    path = owner.find(runtime or host.settings.runtime, dict(os.environ), program("gpuhook-runc"))
    devices = verify.subjects(host)
    checks: list[reports.Check] = []
    try:
        with mounts.scratch("gpuhook-verify-") as folder:
            opened = Sandbox(folder, path, host)
            node = _describe(host, path, systemd=opened.systemd)
            node["GPUs"] = ", ".join(dict.fromkeys(item.gpu.model for item in devices))
            for name, value in () if as_json else node.items():
                say(f"{name:<9} {value}")
            for check in verify.run(devices, opened, host):
                if not as_json:
                    _show(check, checks[-1].gpu if checks else "")
                checks.append(check)
    finally:
        repair.sweep(host)
    counts = {verdict: sum(c.verdict == verdict for c in checks) for verdict in COLOURS}
    if as_json:
        print_json(reports.Verify(not counts["fail"], not counts["unproven"], node, checks))
    else:
        say()
        say("{pass} passed, {fail} failed, {unproven} could not be shown.".format(**counts))
    raise SystemExit(bool(counts["fail"]))


def _show(check: reports.Check, previous: str) -> None:
    if check.gpu != previous:
        say()
        say(check.gpu)
    detail = f": {check.detail}" if check.detail else ""
    say(f"  {check.verdict:<9} {check.check}{detail}", COLOURS[check.verdict])


def _describe(host: Host, runtime: str, *, systemd: bool) -> dict[str, str]:
    """What a bug report needs."""
    banner = child.run([runtime, "--version"], 5).output.decode(errors="replace")
    system = host.text("/etc/os-release").partition("PRETTY_NAME=")[2].partition("\n")[0]
    node = {
        "gpuhook": f"{__version__}, Python {platform.python_version()}",
        "system": f"{system.strip(chr(34))}, Linux {os.uname().release} {os.uname().machine}",
        "runtime": f"{runtime}: {banner.partition(chr(10))[0]}",
        "cgroups": f"v{1 + is_unified()}, {'systemd' if systemd else 'cgroupfs'} driver",
        "SELinux": "enforcing" if host.text("/sys/fs/selinux/enforce") == "1" else "not enforcing",
        "settings": host.settings.error or str(vars(host.settings) or "the defaults"),
    }
    if driver := explain.node(host).driver:
        node["driver"] = f"{driver.version}: {driver.problem or f'under {driver.root}'}"
    return node

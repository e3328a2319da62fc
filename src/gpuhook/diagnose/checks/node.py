"""Checks of the settings, the kernel, the drivers and SELinux."""

import os

from ...core.admit import check_kernel
from ...host import Host, history
from ...model.finding import Finding, Findings
from ...vendors import health


def settings(host: Host) -> Findings:
    if error := host.settings.error:
        yield Finding("settings", "fail", error, "mend it; see `gpuhook config check`")
    elif not os.path.isdir(folder := os.path.dirname(host.settings.log_file)):
        yield Finding("settings", "warn", "nothing is logged", f"run: mkdir -p {folder}")
    else:
        yield Finding("settings", "ok", f'valid; trust_env = "{host.settings.trust_env}"')


def kernel(_host: Host) -> Findings:
    check_kernel()
    yield Finding("kernel", "ok", f"Linux {os.uname().release}")


def modules(host: Host) -> Findings:
    entries = history.recent(host)
    return health.modules(
        host, {str(code) for entry in entries for code in entry.get("codes") or ()}
    )


def selinux(host: Host) -> Findings:
    if host.text("/sys/fs/selinux/enforce").strip() != "1":
        yield Finding("selinux", "ok", "not enforcing")
        return
    booleans = "/sys/fs/selinux/booleans"
    if host.text(f"{booleans}/container_use_devices").startswith("1"):
        message = "container_use_devices is on; gpuhook does not need it"
        yield Finding("selinux", "warn", message, "run: setsebool -P container_use_devices off")
    yield Finding("selinux", "ok", "enforcing; nodes carry each container's own label")

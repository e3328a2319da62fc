"""Checks of the settings, the kernel and the drivers."""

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

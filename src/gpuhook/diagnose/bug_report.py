"""What `gpuhook report` gathers. It holds no value of a container's env, and no credential."""

import os
import platform
import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from .. import __version__, setup
from ..apply.cgroup.group import is_unified
from ..host import Host, history
from ..model.errors import explain as explain_error
from ..model.finding import Finding
from ..setup.documents import Root, dig
from . import checks, explain, status

LINES = 300
FIELDS = "timestamp event container pod name source code codes gpus devices command"


def versions(host: Host) -> dict[str, str]:
    system = host.text("/etc/os-release").partition("PRETTY_NAME=")[2].partition("\n")[0]
    return {
        "gpuhook": f"{__version__}, Python {platform.python_version()}",
        "system": f"{system.strip('"')}, Linux {os.uname().release} {os.uname().machine}",
        "cgroups": f"v{1 + is_unified()}",
        "SELinux": "enforcing" if host.text("/sys/fs/selinux/enforce") == "1" else "not enforcing",
        "settings": host.settings.error or str(vars(host.settings) or "the defaults"),
    }


def gather(host: Host) -> dict[str, object]:
    parts: dict[str, Callable[[], object]] = {
        "versions": lambda: versions(host),
        "list": lambda: asdict(explain.node(host)),
        "doctor": lambda: [_finding(finding) for finding in checks.run(host)],
        "status": lambda: asdict(status.report(host)),
        "engines": lambda: {name: _engine(name) for name in setup.installed()},
        "log": lambda: [_line(entry) for entry in history.latest(host)[-LINES:]],
    }
    found = {}
    for name, part in parts.items():
        try:
            found[name] = part()
        except Exception as error:  # the node is broken, or nobody would want a report
            found[name] = _unquoted(explain_error(error))
    return found


def _finding(found: Finding) -> dict[str, str]:
    """A value can run on into the remedy."""
    message = _unquoted(found.message)
    return vars(found) | {"message": message, "remedy": found.remedy * (message == found.message)}


def _engine(name: str) -> object:
    """Of a hook only its program: its arguments and its env are another tool's."""
    if found := setup.survey(name, Root(Path("/"))):
        hooks = {
            where: dig(hook, ["path"]) for where, hook in (found.hooks | found.other_hooks).items()
        }
        return vars(found) | {"hooks": hooks, "other_hooks": list(found.other_hooks)}
    return None


def _line(entry: history.Entry) -> dict[str, object]:
    frames = re.findall(r"(?m)^  File .*", str(entry.get("traceback", "")))
    kept = {key: value for key, value in entry.items() if key in FIELDS.split()}
    return kept | {"reason": _unquoted(entry.get("reason", "")), "traceback": frames}


def _unquoted(text: str) -> str:
    """Each value that a message takes from a container is in quotes. It ends before the first."""
    return re.sub(r"""(?s)(?<=[ =(])['"].*""", "...", text)

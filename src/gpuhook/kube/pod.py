"""The chart's pod: it puts gpuhook on the host, runs the plugin from there, and tidies up.

This process itself stays in the container, since `kubectl exec` goes where it is.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from ..base import files, linux, programs
from ..base.linux import privileges
from ..host import settings
from ..host.store import FOLDER, Store
from ..model.errors import Refusal
from ..nri import LAST_USE
from . import copies

FOLDER_VARIABLE = "GPUHOOK_HOST_FOLDER"
ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
KEPT_VARIABLES = ("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "TERM", "NO_COLOR")
START_SECONDS = 20  # between a container's creation and its start, which runs our hook
HOOK_SECONDS = 2


def run(arguments: list[str], names: list[Path]) -> int:
    """`names` are paths on the host that are to lead to gpuhook-cdi-hook."""
    home, ours = _home(), Path(sys.prefix).parent
    extras = {Path(settings.CHARTS_FILE).relative_to(ours): os.environ.get("GPUHOOK_SETTINGS", "")}
    source = _from_anywhere(ours)
    if os.path.exists(ACCOUNT):
        arguments = [*arguments, f"--account={_from_anywhere(ACCOUNT)}"]
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited := {signal.SIGTERM, signal.SIGCHLD})
    with _on_host():
        copies.install(source, home, extras)  # its lock ends with this process
        copies.supply(names, home, take_over=True)
        command = _command(home, ["nri", *arguments])
        plugin = subprocess.Popen(command, env=_environment(), preexec_fn=_become_child)
    while (
        not (came := signal.sigtimedwait(awaited, START_SECONDS)) or came.si_signo != signal.SIGTERM
    ):
        if plugin.poll() is not None:
            return 1  # the kubelet starts us again, and the copy serves meanwhile
        with _on_host():
            copies.supply(names, home, take_over=False)
            copies.remove_others(home)
    plugin.kill()
    with _on_host():
        used = Store(FOLDER).get(LAST_USE) or 0
    time.sleep(max(0, used + START_SECONDS - time.monotonic()))
    with _on_host():
        copies.hand_over(names, home)
    time.sleep(HOOK_SECONDS)
    with _on_host():
        copies.remove(home)
        copies.remove_others(home)
    return 0


def become(words: list[str]) -> NoReturn:
    """For `kubectl exec`: run a command on the host, with this pod's settings."""
    command = _command(_home(), words)
    with _on_host():
        os.execve(command[0], command, _environment())


def _home() -> Path:
    if not {FOLDER_VARIABLE, "POD_UID"} <= os.environ.keys():
        raise Refusal("this command is for the Helm chart's pod", "elsewhere, run `gpuhook nri`")
    return copies.place(os.environ[FOLDER_VARIABLE], os.environ["POD_UID"])


def _from_anywhere(folder: Path | str) -> Path:
    """A path to the container's folder that holds on the host too, for as long as we run."""
    return Path(f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_PATH)}")


@contextmanager
def _on_host() -> Iterator[None]:
    kinds = {"mnt": os.CLONE_NEWNS, "cgroup": linux.CLONE_NEWCGROUP}
    with files.Owner() as opened:
        ours, theirs = (
            {kinds[kind]: opened.own(os.open(f"/proc/{pid}/ns/{kind}", 0)) for kind in kinds}
            for pid in ("self", 1)
        )
        if os.path.samefile("/proc/1/ns/mnt", "/proc/self/ns/mnt"):
            raise Refusal("the pod cannot see the host", "it needs hostPID and privilege")
        for kind, namespace in theirs.items():
            os.setns(namespace, kind)
        try:
            yield
        finally:
            for kind, namespace in ours.items():
                os.setns(namespace, kind)


def _command(home: Path, words: list[str]) -> list[str]:
    tree = home / copies.TREE
    return [f"{tree}/python/bin/python3", "-IS", f"{tree}/bin/gpuhook", *words]


def _environment() -> dict[str, str]:
    return programs.ENV | {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}


def _become_child() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    privileges.end_with_parent()

"""The chart's container: it copies gpuhook to the host, and runs it from there.

This process itself stays in the container, since `kubectl exec` goes where it is.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from ..base import files, linux, programs
from ..base.linux import privileges
from ..host import settings
from ..model.errors import Refusal
from . import copies

FOLDER_VARIABLE = "GPUHOOK_HOST_FOLDER"
ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
KEPT_VARIABLES = ("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "TERM", "NO_COLOR")


def run(arguments: list[str]) -> int:
    """It changes nothing at its end: a deletion, an upgrade and an eviction all look alike."""
    copy, ours = _copy(), Path(sys.prefix).parent
    extras = {Path(settings.CHARTS_FILE).relative_to(ours): os.environ.get("GPUHOOK_SETTINGS", "")}
    source = _from_anywhere(ours)
    arguments = [*arguments, f"--monitor={_monitor()}"]
    if os.path.exists(ACCOUNT):
        arguments.append(f"--account={_from_anywhere(ACCOUNT)}")
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited := {signal.SIGTERM, signal.SIGCHLD})
    with _on_host():
        copies.install(source, copy, extras)  # its lock ends with this process
        command = [f"{copy}/bin/gpuhook", "nri", *arguments]
        daemon = subprocess.Popen(command, env=_environment(), preexec_fn=_become_child)
    while signal.sigwait(awaited) != signal.SIGTERM:
        if daemon.poll() is not None:
            return 1  # the kubelet starts us again, and the engine's hook serves meanwhile
    daemon.kill()
    if "--mode=audit" in arguments:  # but this one's copy serves nothing
        become(["leave"])
    return 0


def become(words: list[str]) -> NoReturn:
    """Also for `kubectl exec`: run a command on the host, with this pod's settings."""
    command = [f"{_copy()}/bin/gpuhook", *words]
    with _on_host():
        os.execve(command[0], command, _environment())


def _copy() -> Path:
    if not {FOLDER_VARIABLE, "POD_UID"} <= os.environ.keys():
        raise Refusal("this command is for the Helm chart's pod", "elsewhere, run `gpuhook nri`")
    return Path(os.environ[FOLDER_VARIABLE], f"copy-{os.environ['POD_UID']}")


def _from_anywhere(folder: Path | str) -> Path:
    """A path to the container's folder that holds on the host too, for as long as we run."""
    return Path(f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_PATH)}")


def _monitor() -> int:
    """The engine's process above this container: conmon, or containerd's shim."""
    pid = os.getpid()
    while pid := linux.parent(pid):
        if not os.path.samefile(f"/proc/{pid}/ns/mnt", "/proc/self/ns/mnt"):
            return pid
    raise Refusal("the pod cannot see the host", "it needs hostPID and privilege")


@contextmanager
def _on_host() -> Iterator[None]:
    """In the engine's mounts, which under OpenShift's kubens.service are not those of process 1."""
    kinds = {"mnt": os.CLONE_NEWNS, "cgroup": linux.CLONE_NEWCGROUP}
    with files.Owner() as opened:
        ours, theirs = (
            {kinds[kind]: opened.own(os.open(f"/proc/{pid}/ns/{kind}", 0)) for kind in kinds}
            for pid in ("self", _monitor())
        )
        finders, sys.meta_path = sys.meta_path, []  # our paths mean other files there
        for kind, namespace in theirs.items():
            os.setns(namespace, kind)
        try:
            yield
        finally:
            for kind, namespace in ours.items():
                os.setns(namespace, kind)
            sys.meta_path = finders


def _environment() -> dict[str, str]:
    return programs.ENV | {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}


def _become_child() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    privileges.end_with_parent()

"""What `gpuhook doctor` looks at. Each check yields findings with an exact remedy."""

from collections.abc import Callable

from ..errors import Refusal
from ..host import Host
from . import containers, node, stack
from .finding import Finding, Findings

CHECKS: dict[str, Callable[[Host], Findings]] = {
    "settings": node.settings,
    "kernel": node.kernel,
    "drivers": node.drivers,
    "modules": node.modules,
    "engines": stack.registration,
    "runtimes": stack.runtimes,
    "selinux": node.selinux,
    "denials": containers.denials,
    "grants": containers.lost_grants,
}


def run(host: Host) -> Findings:
    for name, check in CHECKS.items():
        try:
            yield from check(host)
        except Refusal as error:
            yield Finding(name, "fail", error.cause, error.remedy)
        except OSError as error:
            yield Finding(
                name, "warn", f"not checked: {error.filename}: {error.strerror}", "run as root"
            )

"""What `gpuhook doctor` looks at. Each check yields findings with an exact remedy."""

from collections.abc import Callable

from ...host import Host
from ...model.errors import Refusal
from ...model.finding import Finding, Findings
from ...vendors import health
from . import containers, labels, node, stack

CHECKS: dict[str, Callable[[Host], Findings]] = {
    "settings": node.settings,
    "kernel": node.kernel,
    "drivers": health.drivers,
    "modules": node.modules,
    "engines": stack.registration,
    "runtimes": stack.runtimes,
    "selinux": labels.check,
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
            message = f"not checked: {error.filename}: {error.strerror}"
            yield Finding(name, "warn", message, "run as root")

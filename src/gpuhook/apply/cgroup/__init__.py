"""Let a container's device cgroup allow the plan's nodes, and nothing else that it did not."""

from ...model.errors import Refusal
from ...model.rules import Numbers, Rule
from .group import Cgroup


def make_lasting(group: Cgroup | None, numbers: Numbers, rules: list[Rule]) -> bool:
    """Tell systemd. Returns whether it held a filter of the runtime's, which ours must replace."""
    if not (group and group.unit):
        return False
    from . import systemd

    return systemd.declare(group, numbers, rules)


def allow(group: Cgroup, numbers: Numbers) -> None:
    if group.unified:
        from . import v2

        settled = v2.allow(group, numbers)
    else:
        from . import v1

        settled = v1.allow(group, numbers)
    if not settled and (lost := denied([(group, numbers)])[0]):
        cause = "a cgroup above the container, shared with others, denies device {}:{}"
        remedy = f"allow GPUs in the ancestors of {group.path} (their DeviceAllow=)"
        raise Refusal(cause.format(*lost[0]), remedy)


def withdraw(group: Cgroup, numbers: Numbers) -> None:
    from . import systemd, v1, v2

    if group.unit:
        systemd.withdraw(group, numbers)
    (v2 if group.unified else v1).deny(group, numbers)


def denied(questions: list[tuple[Cgroup, Numbers]]) -> list[Numbers]:
    """For each cgroup, the devices that the kernel would not let it open."""
    from . import probe

    return probe.denied(questions) if questions else []

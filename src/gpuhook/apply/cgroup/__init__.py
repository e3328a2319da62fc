"""Let a container's device cgroup allow the plan's nodes, and nothing else that it did not."""

from ...model.errors import Refusal
from ...model.rules import Numbers, Rule
from .group import Cgroup
lazy from . import probe, systemd, v1, v2


class Lasting:
    """Tells systemd of a grant. It takes its time, so other work can be done before `wait`."""

    def __init__(self, group: Cgroup | None, numbers: Numbers, rules: list[Rule]) -> None:
        self.was_pinned = False  # systemd held a filter of the runtime's, which ours must replace
        self._call = None
        if group and group.unit:
            unit = systemd.properties(group.unit)
            self.was_pinned = systemd.forget_filter(group, unit, rules)
            self._call = systemd.declare(group, unit, numbers, rules)

    def abandon(self) -> None:
        if self._call:
            self._call.finish(0)

    def wait(self) -> None:
        if call := self._call:
            self._call = None
            systemd.finish(call)


def allow(group: Cgroup, numbers: Numbers) -> None:
    settled = (v2 if group.unified else v1).allow(group, numbers)
    if not settled and (lost := denied([(group, numbers)])[0]):
        cause = "a cgroup above the container, shared with others, denies device {}:{}"
        remedy = f"allow GPUs in the ancestors of {group.path} (their DeviceAllow=)"
        raise Refusal(cause.format(*lost[0]), remedy)


def withdraw(group: Cgroup, numbers: Numbers) -> None:
    if group.unit:
        systemd.withdraw(group, numbers)
    (v2 if group.unified else v1).deny(group, numbers)


def regrant(group: Cgroup, numbers: Numbers, instead_of: Numbers) -> None:
    """For a running container. However often it is done, its filters stay as many and as long."""
    Lasting(group, numbers, []).wait()
    if group.unit:
        systemd.withdraw(group, instead_of)
    if group.unified:
        v2.allow(group, numbers, instead_of)
    else:
        v1.allow(group, numbers)
        v1.deny(group, instead_of)


def denied(questions: list[tuple[Cgroup, Numbers]]) -> list[Numbers]:
    """For each cgroup, the devices that the kernel would not let it open."""
    return probe.denied(questions) if questions else []

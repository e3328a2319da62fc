"""A decision as edits, for whoever sets the container up. Our hook then does the rest."""

from ..base import files
from ..host import Host
from ..model.decision import Decision, Edits
from ..model.rules import Allowed
from ..model.spec import Mount, Spec, markers
from ..oci.entry import hook_entry
from ..vendors import VENDORS


def marker(vendor: str, name: str) -> Mount:
    """The mount that asks for `name`."""
    return Mount("/dev/null", f"{VENDORS[vendor].markers}/{name}", "bind", [])


def all_markers(spec: Spec) -> list[Mount]:
    """To make them plain: with `hostUsers: false` engines ID-map them, which fails."""
    return [mount for vendor in VENDORS.values() for _, mount in markers(spec, vendor.markers)]


def of(decision: Decision, spec: Spec, host: Host) -> Edits:
    edits = Edits()
    edits.mounts = all_markers(spec)
    plan = decision.plan
    if plan and plan.nodes:
        for path, numbers in plan.nodes.items():
            if found := [root + path for root in plan.device_roots if files.stat(root + path)]:
                edits.host_paths[path] = found[0]
            if found or path not in plan.optional_nodes:
                edits.nodes[path] = numbers
        allowed = Allowed(spec.rules)
        if not host.rootless:  # which has no device cgroup
            edits.rules = [pair for pair in plan.numbers() if pair not in allowed]
        # No socket: it goes with its daemon, and a missing file would stop every start.
        edits.files = {
            p: file for p, file in plan.driver.mounts.items() if not p.startswith("run/")
        }
        edits.hooks.append(hook_entry())
    return edits

"""What a container that asks gets from the plugin."""

from ..base import files
from ..core import edits, policy
from ..core.admit import admit
from ..host import Host
from ..host.journal import Journal
from ..model.decision import Edits
from ..model.rules import Allowed
from ..model.spec import Spec
from ..oci.entry import hook_entry


def hook_alone(spec: Spec) -> Edits:
    """Where we cannot tell in time, or at all. It decides, and writes the rules itself."""
    made = Edits()
    made.mounts, made.hooks = edits.all_markers(spec), [hook_entry()]
    return made


def edits_for(spec: Spec, container: str, host: Host, *, has_hook: bool) -> Edits | None:
    """It may wait for the driver. `has_hook`: another entry calls us anyway, and will log."""
    decision = policy.decide(spec, host)
    if not (decision.verdicts or decision.refusal):  # its variable is void, and it has no record
        return None
    if _may_be_privileged(spec, host):
        is_sure = decision.granted and not Allowed(spec.rules).everything
        return _without_privilege(spec, host) if is_sure else hook_alone(spec)
    decision = admit(spec, host)
    with Journal(host, container, spec) as journal:
        refusal = decision.refusal
        if refusal and not decision.is_optional:
            journal.fault(refusal, decision, refused=True)
            raise refusal
        if not decision.plan:
            if not has_hook:
                journal.ignored(decision)
            # Only our entry tells the hook whose pod it is, which an event needs.
            is_news = has_hook and not all(request.is_blanket() for request, _ in decision.verdicts)
            return hook_alone(spec) if is_news else None
    return _with_nodes(edits.of(decision, spec, host), spec, is_whole=not decision.plan.modules)


def _may_be_privileged(spec: Spec, host: Host) -> bool:
    """It hangs on CAP_SYS_ADMIN, which NRI does not show."""
    is_open = Allowed(spec.rules).everything or host.settings.trust_env != "privileged"
    return is_open and "user" not in spec.namespaces


def _without_privilege(spec: Spec, host: Host) -> Edits:
    """Only the nodes that it gets with privilege and without. Any refusal is the hook's to make."""
    decision = admit(spec, host)
    is_whole = bool(decision.plan and not decision.plan.modules)
    return _with_nodes(edits.of(decision, spec, host), spec, is_whole=is_whole)


def _with_nodes(made: Edits, spec: Spec, *, is_whole: bool) -> Edits:
    """Those for which the engine has no rule yet, and which the runtime can make."""
    wanted, taken = set(made.rules if is_whole else ()), {path for path, _ in spec.nodes}
    result = hook_alone(spec)
    for path, numbers in made.nodes.items():
        # In a user namespace the runtime binds the host's node of that name.
        can_make = "user" not in spec.namespaces or files.device(files.stat(path)) == numbers
        if numbers in wanted and path not in taken and can_make:
            result.nodes[path] = numbers
    return result

"""The shim's edit of config.json."""

lazy import os

from ..base import fastjson, files
from ..core import requests
from ..host import Host
from ..model.decision import Edits
from ..model.errors import Refusal
from ..model.spec import Spec
from ..oci import bundle
from ..oci.arguments import Call
lazy from ..core import edits, policy
lazy from ..host.journal import Journal
lazy from ..oci import editing
lazy from .prepare import admit_on_ready_host


def edit_bundle(call: Call, host: Host) -> None:
    path = call.config_path()
    try:
        config = bundle.read_config(path)
        spec = bundle.to_spec(config, path)
    except Refusal as error:
        if policy.may_be_needed_by_file(path, host):
            raise
        with Journal(host, call.container, None) as journal:
            return journal.failed(error, refused=False)
    if not (requests.read(spec) or spec.our_rules):
        return
    edits = edits_for(spec, call.container, host, log=not editing.calls_us(config))
    if editing.edit_config(config, edits):
        path = os.path.realpath(path)
        files.replace(path, fastjson.dumps(config), 0o600, like=os.stat(path))


def edits_for(spec: Spec, container: str, host: Host, *, log: bool) -> Edits:
    """`log` is for where no hook will run to say why a request was ignored."""
    decision = admit_on_ready_host(spec, host)
    if decision.refusal and not decision.is_optional:
        raise decision.refusal
    if log and not decision.plan:
        with Journal(host, container, spec) as journal:
            journal.ignored(decision)
    return edits.of(decision, spec, host)

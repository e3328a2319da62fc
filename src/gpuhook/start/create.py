"""The shim's edit of config.json."""

lazy import os

from ..base import fastjson, files
from ..core import requests
from ..host import Host
from ..model.errors import Refusal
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
    spec.wants_files = False  # the hook plans them
    decision = admit_on_ready_host(spec, host)
    if decision.refusal and not decision.is_optional:
        raise decision.refusal
    if not decision.plan and not editing.calls_us(config):  # so no hook will say why
        with Journal(host, call.container, spec) as journal:
            journal.ignored(decision)
    if editing.edit_config(config, edits.of(decision, spec, host)):
        path = os.path.realpath(path)
        files.replace(path, fastjson.dumps(config), 0o600, like=os.stat(path))

"""Report the shim's failure where its caller will look."""

from contextlib import suppress

from ..base import fastjson
from ..core import policy
from ..host import Host
from ..host.journal import Journal
from ..model.errors import explain
from ..oci import bundle
from ..oci.arguments import Call


def report(error: BaseException, call: Call, host: Host) -> None:
    spec = decision = None
    with suppress(Exception):  # only to label the log's line
        if call.command in ("create", "run"):
            decision = policy.decide(spec := bundle.load(call.config_path()), host)
    with Journal(host, call.container or None, spec) as journal:
        journal.failed(error, decision, refused=True)
    # containerd and Docker show the last error in the runtime's log, not its stderr.
    log = call.options.get("log", "").removeprefix("file:")
    if log and not log.startswith(("journald:", "syslog:")):
        reason = f"gpuhook: {explain(error)}"
        as_json = call.options.get("log-format") == "json"
        line = fastjson.dumps({"level": "error", "msg": reason}) if as_json else reason.encode()
        with suppress(OSError), open(log, "ab") as file:
            file.write(line + b"\n")

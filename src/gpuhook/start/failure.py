"""Report the shim's failure where its caller will look."""

from ..base import fastjson
from ..core import policy
from ..host import Host
from ..host.journal import Journal
from ..model.errors import explain
from ..oci import bundle
from ..oci.arguments import Call


def report(error: BaseException, call: Call, host: Host) -> None:
    spec = decision = None
    try:
        if call.command in ("create", "run"):
            spec = bundle.load(call.config_path())
            decision = policy.decide(spec, host)
    except Exception:
        pass
    with Journal(host, call.container or None, spec) as journal:
        journal.failed(error, decision, refused=True)
    # containerd and Docker show the last error in the runtime's log, not its stderr.
    log = call.options.get("log", "").removeprefix("file:")
    if log and not log.startswith(("journald:", "syslog:")):
        reason = f"gpuhook: {explain(error)}"
        as_json = call.options.get("log-format") == "json"
        line = fastjson.dumps({"level": "error", "msg": reason}) if as_json else reason.encode()
        try:
            with open(log, "ab") as file:
                file.write(line + b"\n")
        except OSError:
            pass

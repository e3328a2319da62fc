"""Report a failed start in one line: on stderr, and in the log because crun drops stderr."""

import os

from . import fastjson, journal
from .bundle import Bundle, load
from .errors import Refusal, explain
from .host import Host
from .runtime_args import Call


def report(error: Exception, container: object, bundle: Bundle | None) -> str:
    reason = explain(error)
    try:
        os.write(2, f"gpuhook: {reason}\n".encode())
    except OSError:
        pass
    fields: dict[str, object] = {"container": container, "pod": None, "name": None}
    try:
        fields |= bundle.names() if bundle else {}
    except Refusal:
        pass
    try:
        journal.logger(Host.current()).error("refused", **fields, reason=reason)
    except Exception:  # whatever broke the start may break the log too; the line above stands
        pass
    return reason


def report_for_shim(error: Exception, call: Call) -> None:
    try:
        bundle = load(call.config_path()) if call.command in ("create", "run") else None
    except Exception:
        bundle = None
    reason = "gpuhook: " + report(error, call.container or None, bundle)
    # containerd and Docker show the last error in the runtime's log, not its stderr.
    if log := call.options.get("log", "").removeprefix("file:"):
        as_json = call.options.get("log-format") == "json"
        line = fastjson.dumps({"level": "error", "msg": reason}) if as_json else reason.encode()
        try:
            if not log.startswith(("journald:", "syslog:")):
                with open(log, "ab") as file:
                    file.write(line + b"\n")
        except OSError:
            pass

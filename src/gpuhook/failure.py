"""Report a failed start in one line: on stderr, and in the log because crun drops stderr."""

import posix

from . import deadline, fastjson, journal
from .bundle import Bundle, load
from .errors import Refusal, explain
from .host import LAST_SECONDS, Host
from .runtime_args import Call


def report(error: BaseException, container: object, bundle: Bundle | None, event: str) -> str:
    reason = explain(error)
    fields: dict[str, object] = {"container": container, "pod": None, "name": None}
    try:
        fields |= bundle.names() if bundle else {}
    except Refusal:
        pass
    deadline.arm(LAST_SECONDS)  # whatever broke the start may break or hang these too
    try:
        if event == "refused":
            posix.write(2, f"gpuhook: {reason}\n".encode())
    except OSError:
        pass
    try:
        level = "error" if event == "refused" else "warning"
        journal.write(Host.known(), event, level, fields | {"reason": reason})
    except (Exception, deadline.Timeout):
        pass
    deadline.disarm()
    return reason


def report_for_shim(error: BaseException, call: Call) -> None:
    try:
        bundle = load(call.config_path()) if call.command in ("create", "run") else None
    except Exception:
        bundle = None
    reason = "gpuhook: " + report(error, call.container or None, bundle, "refused")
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

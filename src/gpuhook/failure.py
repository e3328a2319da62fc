"""Report a failed start in one line: on stderr, and in the log because crun drops stderr."""

import os

from . import journal
from .bundle import Bundle
from .errors import Refusal, explain
from .host import Host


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

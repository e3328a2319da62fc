"""What the log says of containers, which outlasts their bundles."""

import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from typing import TypedDict, cast

from ..model.errors import Refusal, quoted
from ..model.shapes import Verdict
from . import Host, journal

VERDICTS = ("granted", "ignored", "refused", "skipped", "ended", "unserved")
RECENT_SECONDS, RECENT_BYTES = 3600, 1 << 20
SHORTEST_ID = 4


class Entry(TypedDict, total=False):
    """A line of the log, or a record. Which fields it has depends on its `event`."""

    event: str
    timestamp: str
    container: str | None
    pod: str | None
    pod_uid: str
    name: str | None
    source: str
    request: str
    requests: list[Verdict]
    blanket: bool
    gpus: list[str]
    devices: list[str]
    nodes: dict[str, list[int]]
    notes: list[str]
    codes: list[str]
    reason: str
    code: str


def _text(host: Host, limit: int) -> bytes:
    """The last `limit` bytes, of the previous file and the present one."""
    data = b""
    for path in filter(os.path.isfile, (journal.path(host), f"{journal.path(host)}.1")):
        with open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - (limit - len(data))))
            data = file.read(limit - len(data)) + data
    return data


def parse(lines: Iterable[bytes]) -> Iterator[Entry]:
    for line in lines:
        try:
            yield cast(Entry, dict(json.loads(line)))
        except ValueError, TypeError:  # torn by a full disk, or cut by `limit`
            continue


def latest(host: Host) -> list[Entry]:
    return host.once("log", lambda: list(parse(_text(host, RECENT_BYTES).splitlines())))


def recent(host: Host) -> list[Entry]:
    """The last hour, as far as the last MiB reaches."""
    since = time.strftime(journal.TIME_FORMAT, time.gmtime(time.time() - RECENT_SECONDS))
    return [entry for entry in latest(host) if str(entry.get("timestamp")) >= since]


def about(word: str, host: Host, running: list[Entry]) -> list[Entry]:
    """The latest entry of each container that `word` names. `running` records add to theirs.

    That is an id or its start, the path of a bundle, a pod, NAMESPACE/POD, or that and /CONTAINER.
    """
    ids = re.findall(r"[0-9a-f]{64}", word) or [word]
    needle = json.dumps(ids[0] if ids[0] != word else "/".join(word.split("/")[:2]))[1:-1].encode()
    lines = [line for line in _text(host, 3 * journal.MAX_BYTES).splitlines() if needle in line]
    logged = [entry for entry in parse(lines) if entry.get("event") in VERDICTS]
    last = {entry.get("container"): entry for entry in logged}
    entries = [*logged, *(last.get(record["container"], Entry()) | record for record in running)]
    found = [entry for entry in entries if entry.get("container") == ids[0]]
    found = found or [entry for entry in entries if word in _names(entry)]
    if not found and len(word) >= SHORTEST_ID:
        found = [entry for entry in entries if str(entry.get("container")).startswith(word)]
        _must_be_one(word, {str(entry["container"])[:20] for entry in found})
    _must_be_one(word, {str(entry.get("pod")) for entry in found})
    return list({entry.get("name"): entry for entry in found}.values())


def _names(entry: Entry) -> tuple[str, ...]:
    pod = str(entry.get("pod") or "")
    return (pod, pod.partition("/")[2], f"{pod}/{entry.get('name')}") if pod else ()


def _must_be_one(word: str, choices: set[str]) -> None:
    if len(choices) > 1:
        raise Refusal(
            f"{quoted(word)} is ambiguous", f"name one of {', '.join(sorted(choices)[:9])}"
        )

from collections import defaultdict

import click

from .. import grants
from ..fastjson import Json
from .common import json_option, need_root, print_json, real_host, say, table


@click.command("status")
@json_option
def command(as_json: bool) -> None:
    """List running GPU containers, and ask the kernel if each grant holds.

    No GPU is opened. The exit status is 1 if a grant is lost.
    """
    need_root("ask the kernel about containers' devices")
    host = real_host()
    grants.sweep(host)
    containers: list[Json] = [
        {key: s.record[key] for key in ("container", "pod", "name", "pid", "source", "gpus")}
        | {"devices": list(s.record["nodes"]), "lost": [*s.lost, *s.moved, *s.gone]}
        | {"outdated": s.outdated() or None}
        for s in grants.survey(host)
    ]
    holders = defaultdict(list)
    for entry in containers:
        for gpu in entry["gpus"]:
            holders[gpu].append(entry["container"])
    shared = {gpu: names for gpu, names in holders.items() if len(names) > 1}
    ok = not any(entry["lost"] for entry in containers)
    if as_json:
        print_json("status", {"ok": ok, "containers": containers, "shared": shared})
    elif not containers:
        say("No running container has a GPU from gpuhook.")
    else:
        rows = [
            [
                _short(entry["container"]),
                entry["pod"] or "-",
                entry["name"] or "-",
                "LOST" if entry["lost"] else "holds",
                " ".join(entry["gpus"]) or "none",
            ]
            for entry in containers
        ]
        table([["CONTAINER", "POD", "NAME", "GRANT", "GPUS"], *rows])
        for gpu, names in shared.items():
            say(f"{gpu} is shared by {', '.join(map(_short, names))}", "yellow")
        for entry in containers:
            if entry["outdated"]:
                say(f"{_short(entry['container'])} needs a restart: {entry['outdated']}", "red")
        if not ok:
            say("Restore lost grants with: gpuhook repair", "red")
    raise SystemExit(not ok)


def _short(container: object) -> str:
    name = str(container)
    return name[:12] if len(name) == 64 else name

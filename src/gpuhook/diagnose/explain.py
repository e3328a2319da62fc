"""What `inspect` and `list` report: the hook's own decision, and the host as it sees it."""

import os
from typing import cast

from ..apply.image import FOLDER, Image
from ..base import files
from ..core.admit import admit
from ..host import Host, history, records
from ..model.errors import Refusal, quoted
from ..model.plan import HOME, Plan
from ..model.rules import Numbers
from ..model.spec import Spec
from ..oci import bundle, running
from ..vendors import VENDORS, dispatch, inventory
from . import reports


def container(spec: Spec, host: Host) -> reports.Inspect:
    # A start would try to load a driver even so, and fail.
    futile = (name for name in VENDORS if not dispatch.awaits_its_driver(name, host))
    host.tried_modules |= dict.fromkeys(futile, "")
    decision = admit(spec, host)
    plan = decision.plan or Plan()
    if plan.libraries and spec.root and os.access(spec.rootfs(), os.R_OK | os.X_OK):
        with files.Owner() as owner:
            root, fds = (owner.own(os.open(p, FOLDER)) for p in (spec.rootfs(), "/proc/self/fd"))
            dispatch.fit_to_image(plan, Image(root, fds, owner), spec, host)
    if plan.host_nodes:
        plan.note("host-nodes", f"the start would make {len(plan.host_nodes)} of the host's nodes")
    refusal = None if decision.is_optional else decision.refusal
    return reports.Inspect(
        privileged=spec.is_privileged(),
        requests=[reports.Request(**one) for one in decision.summary()],
        refusal=str(refusal).replace(host.prefix, "") if refusal else None,
        refusal_code=refusal.code if refusal else None,
        modules=list(plan.modules),
        gpus=[gpu.name for gpu in plan.gpus],
        devices=[reports.Device(path, *numbers) for path, numbers in plan.nodes.items()],
        rules=_rules(plan.numbers()),
        mounts=[
            reports.Mount(source.removeprefix(host.prefix), f"{HOME}/{path}")
            for path, source in (plan.driver.mounts | plan.driver.shared).items()
        ],
        notes=[note.text for note in plan.notes],
    )


def _rules(numbers: Numbers) -> list[reports.Rule]:
    return [reports.Rule(True, "c", major, minor, "rwm") for major, minor in numbers]


def by_name(word: str, host: Host) -> list[reports.Inspect]:
    """Each container that `word` names, by what happened at its start."""
    matching = running.named(word)
    live = [one for one in matching if word == one.name]
    granted = cast(list[history.Entry], records.running(host.store))
    found = [_as_logged(e) for e in history.about(live[0].id if live else word, host, granted)]
    if not found and (live := live or matching):  # it has asked for nothing
        found = [container(bundle.load(f"{live[0].bundle}/config.json"), host)]
    if not found:
        cause = f"{quoted(word)} is no bundle, and no container that gpuhook has logged"
        raise Refusal(cause, "a name counts while its container runs; see `gpuhook status`")
    for report in found if live else ():
        report.name = report.name or live[0].name or None
    return found


def _as_logged(entry: history.Entry) -> reports.Inspect:
    kind, requests = entry.get("event"), entry.get("requests") or []
    is_refused = kind in ("refused", "ended")
    notes, nodes = entry.get("notes") or [], entry.get("nodes") or {}
    if kind in ("ignored", "skipped", "unserved"):
        notes = [f"{kind} {entry.get('request', 'by gpuhook')}: {entry['reason']}"]
    return reports.Inspect(
        privileged=None,
        requests=[reports.Request(**one) for one in requests],
        refusal=entry["reason"] if is_refused else None,
        refusal_code=entry.get("code") if is_refused else None,
        modules=[],
        gpus=entry.get("gpus") or [],
        devices=[reports.Device(path, *pair) for path, pair in nodes.items()],
        rules=_rules(sorted({(a, b) for a, b in nodes.values()})),
        mounts=[],
        notes=notes,
        container=entry.get("container"),
        pod=entry.get("pod"),
        name=entry.get("name"),
        logged=entry.get("timestamp"),
    )


def node(host: Host) -> reports.List:
    driver = None
    if version := inventory.driver_version(host):
        try:
            driver = reports.Driver(version, inventory.driver_root(host), None)
        except Refusal as error:
            driver = reports.Driver(version, None, str(error))
    gpus = [
        reports.Gpu(
            i.gpu.vendor, i.gpu.model, bool(i.gpu.slice), bool(i.numbers), i.ids, i.is_reserved
        )
        for i in inventory.take(host)
    ]
    return reports.List(driver, gpus, inventory.features_of(host) if version else {})

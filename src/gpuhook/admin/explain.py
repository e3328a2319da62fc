"""What `inspect` and `list` report: the hook's own decision, and the host as it sees it."""

import os

from ..apply.image import FOLDER, Image
from ..base import files
from ..core.admit import admit
from ..host import Host
from ..model.errors import Note, Refusal
from ..model.plan import HOME, Plan
from ..model.spec import Request, Spec
from ..oci.editing import rules_for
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
        requests=[_request(wish, why) for wish, why in decision.verdicts],
        refusal=str(refusal).replace(host.prefix, "") if refusal else None,
        refusal_code=refusal.code if refusal else None,
        modules=list(plan.modules),
        gpus=[gpu.name for gpu in plan.gpus],
        devices=[reports.Device(path, *numbers) for path, numbers in plan.nodes.items()],
        rules=[reports.Rule(**rule) for rule in rules_for(plan.numbers())],
        mounts=[
            reports.Mount(source.removeprefix(host.prefix), f"{HOME}/{path}")
            for path, source in (plan.driver.mounts | plan.driver.shared).items()
        ],
        notes=[note.text for note in plan.notes],
    )


def _request(wish: Request, why: Note) -> reports.Request:
    ids = wish.ids or ["{}:{}".format(*pair) for pair in wish.numbers]
    return reports.Request(wish.vendor, wish.source, ids, why.code == "trusted", why.text)


def node(host: Host) -> reports.List:
    driver = None
    if version := inventory.driver_version(host):
        try:
            driver = reports.Driver(version, inventory.driver_root(host), None)
        except Refusal as error:
            driver = reports.Driver(version, None, str(error))
    gpus = [
        reports.Gpu(i.gpu.vendor, i.gpu.model, bool(i.gpu.slice), bool(i.numbers), i.ids)
        for i in inventory.take(host)
    ]
    return reports.List(driver, gpus, inventory.features_of(host) if version else {})

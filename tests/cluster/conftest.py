"""A real cluster for each way in: a control plane on this machine, and a QEMU guest as its node.

GPUHOOK_CRIO=/path/to/crio (with pinns beside it) adds CRI-O.
"""

import os
import tempfile
from pathlib import Path

import pytest
from support import control_plane, guests, pods
from support import node as nodes
from support.real_files import CACHE

# The engine, its runtime, and how gpuhook gets there.
WAYS = [
    "containerd2-newrunc-chart",
    "containerd2-crun-chart",
    "crio-crun-chart",
    "containerd1-runc-package",
    "containerd2-crun-package",
    "crio-crun-package",
]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """A node's tests run in order, since each goes on from where the last has left it."""

    def way(item):
        return item.callspec.params["node"]

    def applies(item):
        marks = item.iter_markers("ways")
        return all(any(word in way(item) for word in mark.args) for mark in marks)

    items[:] = sorted(filter(applies, items), key=lambda i: (WAYS.index(way(i)), i.location[:2]))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and nodes.Node.latest and nodes.Node.latest.boot_id():
        report.sections.append(("the cluster", nodes.Node.latest.troubles()))
    return report


@pytest.fixture(scope="session")
def disk(archive, nvml_library):
    if reason := guests.lack():
        pytest.skip(reason)
    guests.image(), control_plane.helm()
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        (payload := Path(work, "payload")).mkdir()
        nodes.gather_payload(payload, archive, nvml_library)
        guests.write_disk(payload, nodes.BOOT, f"{work}/disk")
        control_plane.enter_private_network()
        yield f"{work}/disk"


@pytest.fixture(scope="session", params=WAYS)
def node(request, disk, scratch):
    engine, runtime, way_in = request.param.split("-")
    if engine == "crio" and "GPUHOOK_CRIO" not in os.environ:
        pytest.skip("set GPUHOOK_CRIO to a CRI-O binary")
    (folder := scratch / request.param).mkdir()
    with (
        control_plane.started(folder) as cluster,
        nodes.booted(cluster, engine, runtime, disk) as node,
    ):
        node.has_chart = way_in == "chart"
        if node.order("sh", f"{node.program} --version && {nodes.RUNTIMES[runtime]} --version")[0]:
            pytest.skip(f"Debian testing's {engine} or {runtime} does not run in the guest")
        node.configure()
        if not node.has_chart:
            node.sh("dpkg --install /payload/gpuhook_*.deb")
            said = node.sh(f"gpuhook setup {engine.rstrip('12')}")
            assert ("nothing to change" in said) == (engine == "crio")
            node.sh(f"gpuhook setup {engine.rstrip('12')} --nvidia-runtime")
        node.daemon("engine", node.program)
        node.load("image.tar")
        node.start_kubelet()
        if node.has_chart:
            node.load("*.oci.tar")
            pods.install(cluster)
        node.start_plugins()
        if node.has_chart:
            pods.await_rollout(cluster)
        yield node


@pytest.fixture
def cluster(node):
    return node.cluster

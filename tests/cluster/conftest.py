"""A real cluster for each way in: a control plane and a node, in namespaces on this machine.

GPUHOOK_CRIO=/path/to/crio (with pinns beside it) adds CRI-O.
"""

import os
import shutil

import pytest
from support import control_plane, pods, real_files
from support import node as nodes

# The engine, its runtime, and how gpuhook gets there.
WAYS = [
    "containerd2-runc-chart",
    "containerd2-crun-chart",
    "crio-crun-chart",
    "containerd1-runc-chart",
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

    items[:] = sorted(
        filter(applies, items),
        key=lambda i: (WAYS.index(way(i)), "life" in i.location[0], i.location[1]),
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and nodes.Node.latest and nodes.Node.latest.is_up():
        report.sections.append(("the cluster", nodes.Node.latest.troubles()))
    return report


@pytest.fixture(scope="session")
def payload(archive, nvml_library, scratch):
    if not os.path.exists("/usr/lib/cni/ptp"):
        pytest.skip("the node needs Debian's containernetworking-plugins")
    control_plane.helm(), real_files.need("debian-13")
    (folder := scratch / "payload").mkdir()
    nodes.gather_payload(folder, archive, nvml_library)
    control_plane.enter_private_network()
    return folder


@pytest.fixture(
    scope="session", params=[pytest.param(w, marks=pytest.mark.xdist_group(w)) for w in WAYS]
)
def node(request, payload, scratch):
    engine, runtime, way_in = request.param.split("-")
    if engine == "crio" and "GPUHOOK_CRIO" not in os.environ:
        pytest.skip("set GPUHOOK_CRIO to a CRI-O binary")
    (folder := scratch / request.param).mkdir()
    with control_plane.started(folder) as cluster:
        node = nodes.Node(cluster, engine, runtime, payload)
        node.has_chart = way_in == "chart"
        try:
            _bring_up(node)
            yield node
        finally:
            node.cut_power()
    shutil.rmtree(folder)


def _bring_up(node):
    node.boot()
    try:
        node.configure()
        node.settings_at_first = node.settings()
        if not node.has_chart:
            node.sh("dpkg --install /payload/gpuhook_*.deb /payload/gpuhook-toolkit-names_*.deb")
            said = node.sh(f"gpuhook setup {node.name}")
            assert ("nothing to change" in said) == (node.name == "crio")
            node.sh(f"gpuhook setup {node.name} --nvidia-runtime")
        node.start_engine()
        node.load("image.tar")
        node.start_kubelet()
        if node.has_chart:
            node.load("*.oci.tar")
            pods.install(node.cluster)
        node.start_plugins()
        if node.has_chart:
            pods.await_rollout(node.cluster)
    except Exception:
        print(node.troubles())
        raise


@pytest.fixture
def cluster(node):
    return node.cluster

"""Tests on this machine. They run in a private mount namespace, and change nothing outside it."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import cri, nri, real_files
from support.hosts import MINORS
from support.programs import run

from gpuhook.apply.cgroup.group import MOUNT as CGROUPS
from gpuhook.apply.cgroup.group import is_unified
from gpuhook.base.linux.mounts import mount, mounted
from gpuhook.core.admit import admit
from gpuhook.diagnose import containers
from gpuhook.host import Host
from gpuhook.host.store import Store
from gpuhook.model.plan import Plan
from gpuhook.oci.bundle import to_spec
from gpuhook.sim import SimulatedHost, namespace

pytest_plugins = ["support.fixtures"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def scratch():
    if os.geteuid():
        pytest.skip("real containers need root")
    for program in ("runc", "busybox", "gcc"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    with namespace.private("gpuhook-tests-") as folder:
        yield folder


@pytest.fixture
def bare_host(scratch):
    """A simulated host with no GPU yet, at the real paths."""
    root = Path(tempfile.mkdtemp(dir=scratch))
    root.chmod(0o755)
    simulated = SimulatedHost(root)
    with namespace.active(simulated):
        yield simulated
    shutil.rmtree(root)


@pytest.fixture
def host(bare_host):
    return bare_host.with_nvidia(MINORS)


@pytest.fixture
def runtime(request, scratch):
    """runc on cgroup v2, unless a test asks for "crun-v1", or "runc" on this machine's own."""
    name, _, version = getattr(request, "param", "runc-v2").partition("-")
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    with ExitStack() as stack:
        if version == "v2" and not is_unified():
            if name == "crun":
                pytest.skip("crun needs controllers that v1 holds here; the guest has crun on v2")
            stack.enter_context(mounted("cgroup2", CGROUPS, "cgroup2"))
        elif version == "v1" and is_unified():
            _mount_v1(stack)
        elif name == "crun" and os.path.ismount(unified := f"{CGROUPS}/unified"):
            run("umount", unified)  # crun refuses a hybrid host
            stack.callback(mount, "cgroup2", unified, "cgroup2")
        yield [name]


def _mount_v1(stack):
    """v2 has no use for these two controllers, so they are free."""
    stack.enter_context(mounted("tmpfs", CGROUPS, "tmpfs", "mode=755"))
    for name in ("devices", "freezer"):
        os.mkdir(f"{CGROUPS}/{name}")
        try:
            stack.enter_context(mounted("cgroup", f"{CGROUPS}/{name}", "cgroup", name))
        except OSError as error:
            pytest.skip(f"this kernel has no cgroup v1 {name} controller: {error.strerror}")


@pytest.fixture(params=["cold", "warm"])
def warmth(request, host, make):
    """A warm host has its caches, so its starts have imported much less when bad input comes."""
    if request.param == "warm":
        with (container := make("0")).cleanup:
            container.start()
        os.remove("/var/log/gpuhook.log")


@pytest.fixture
def paper(tmp_path):
    """A simulated host that is only read, for tests that need no container and no root."""
    return SimulatedHost(tmp_path.resolve() / "host").with_nvidia(MINORS)


@pytest.fixture
def plan_for(paper):
    def plan_for(*markers, env=(), config=None):
        host = Host(Store(str(paper.path("/run/gpuhook"))), prefix=str(paper.root))
        config = config or containers.config([], list(env), list(markers))
        decision = admit(to_spec(config, "/config.json"), host)
        if decision.refusal:
            raise decision.refusal
        return decision.plan or Plan()

    return plan_for


@pytest.fixture(scope="session")
def archive(image, scratch):
    return cri.write_archive(image, scratch / "image.tar")


@pytest.fixture
def engine_files(host):
    """Empty folders in place of those that engines and `setup` write to."""
    with ExitStack() as stack:
        for name in (
            "containerd",
            "containers",
            "crio",
            "docker",
            "cdi",
            "cni",
            "systemd",
            "default",
        ):
            os.makedirs(f"/etc/{name}", exist_ok=True)  # in this namespace's copy of /etc
            stack.enter_context(mounted("tmpfs", f"/etc/{name}", "tmpfs"))
        for folder in ("/var/lib", "/opt/containerd", "/usr/local/sbin"):
            if os.path.isdir(folder):
                stack.enter_context(mounted("tmpfs", folder, "tmpfs", "mode=755"))
        yield


@pytest.fixture
def newer(host):
    """The folder with Debian 13's Docker and Debian testing's containerd 2."""
    folder = real_files.need("engines")
    for program in ("bin/containerd", "sbin/dockerd"):
        if run(folder / "usr" / program, "--version", check=False).returncode:
            pytest.skip(f"Debian's newer {program} does not run on this machine")
    return folder / "usr"


@pytest.fixture
def containerd(engine_files, runtime, archive, newer):
    """Starts containerd 2, on its default settings."""
    nri.configure(runtime[0])
    return lambda: cri.containerd(newer / "bin", archive)


@pytest.fixture
def engine(containerd):
    with containerd() as engine:
        yield engine

"""Tests inside the guest. The guest is thrown away, so these change it freely."""

import shutil
import subprocess
from pathlib import Path

import pytest
from support.hosts import make_host_nodes, scratch_in_guest, twelve_gpus
from support.programs import run

pytest_plugins = ["support.fixtures"]
RUNTIMES = {
    "runc": "/usr/sbin/runc",
    "crun": "/usr/bin/crun",
    "newer-runc": "/opt/newer/usr/sbin/runc",
    "newer-crun": "/opt/newer/usr/bin/crun",
}


def pytest_report_header():
    paths = [
        *RUNTIMES.values(),
        "systemctl",
        "podman",
        "containerd",
        "/opt/newer/usr/bin/containerd",
        "dockerd",
    ]
    banners = [
        run("sh", "-c", f"{path} --version 2>&1 | head -n 1").stdout.strip() for path in paths
    ]
    return [run("uname", "-r").stdout.strip(), *banners]


def pytest_runtest_logreport(report):
    if report.failed:  # at once: the summary may be many minutes away
        print(f"\n{report.longreprtext}\n{report.capstdout}")


@pytest.fixture(scope="session")
def scratch():
    return scratch_in_guest()


@pytest.fixture(scope="session")
def host(scratch):
    with twelve_gpus(scratch) as simulated:
        yield simulated


@pytest.fixture(scope="session")
def host_nodes(host):
    make_host_nodes(host)


@pytest.fixture
def runtime(request):
    """Asked for as "crun/systemd" or "runc/cgroupfs"."""
    name, driver = getattr(request, "param", "runc/systemd").split("/")
    path = RUNTIMES[name]
    if (
        not shutil.which(path)
        or subprocess.run([path, "--version"], capture_output=True).returncode
    ):
        pytest.skip(f"Debian testing's {name} does not run in this guest")
    return [path, *["--systemd-cgroup"] * (driver == "systemd")]


@pytest.fixture
def settings():
    path = Path("/etc/gpuhook/conf.d/test.toml")
    yield path
    path.unlink(missing_ok=True)


@pytest.fixture(scope="session")
def archive(image, scratch):
    """The test image in podman's store as localhost/cuda:1, and as a file for other engines."""
    rootfs = scratch / "with-nodes"
    run("cp", "-a", image, rootfs)
    for minor in range(12):
        run("mknod", "-m", "666", rootfs / f"probe/{minor:02}", "c", 195, minor)
    run("tar", "-C", rootfs, "-cf", scratch / "rootfs.tar", ".")
    changes = ["ENV NVIDIA_VISIBLE_DEVICES=all", 'CMD ["/bin/sleep", "9999"]']
    run(
        "podman",
        "import",
        *(f"--change={c}" for c in changes),
        scratch / "rootfs.tar",
        "localhost/cuda:1",
    )
    run("podman", "save", "-o", scratch / "image.tar", "localhost/cuda:1")
    return scratch / "image.tar"

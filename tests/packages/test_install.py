"""apt and dnf, on Debian 11 without Python. Containers start at every moment."""

import json
import os
import shutil

import pytest
from support import packages, real_files
from support.container import apply_cdi, with_hooks
from support.images import put
from support.packages import HOOKS_FILE, dist, need, one
from support.programs import log, run

from gpuhook import __version__

SETTINGS = "debug = false\n"
SHIM = "/etc/gpuhook/links/gpuhook-runc"
# What rpm's database would hold on a real node. Here dpkg has installed those.
BASE = """Name: base
Version: 1
Release: 1
Summary: base
License: MIT
BuildArch: noarch
Provides: glibc = 2.31, /bin/sh
%description
%files
"""


class Apt:
    def __init__(self, node):
        self.node = node
        for release, folder in releases().items():
            os.mkdir(node.path(f"/srv/{release}"))
            for path in folder.glob("*.deb"):
                shutil.copy(path, node.path(f"/srv/{release}/{path.name.partition('_')[0]}.deb"))

    def install(self, name, release):
        return [self.node.enter, "apt-get", "install", "--yes", f"/srv/{release}/{name}.deb"]

    def remove(self, name):
        return [self.node.enter, "apt-get", "remove", "--yes", name]


class Dnf:
    def __init__(self, node, *others):
        need("dnf", "createrepo_c")
        repository = node.path("/srv/repository")
        spec = put(repository, "base.spec", BASE)
        run("rpmbuild", "-bb", f"--define=_topdir {repository}", spec)
        for path in (*others, *(p for folder in releases().values() for p in folder.glob("*.rpm"))):
            shutil.copy(path, repository)
        run("createrepo_c", repository)
        self.dnf = ["dnf", "--assumeyes", f"--installroot={node.root}", "--releasever=9"]
        self.dnf += [f"--repofrompath=local,{repository}", "--repo=local", "--nogpgcheck"]
        self.dnf += ["--setopt=clean_requirements_on_remove=false"]
        # Scriptlets run in that root, where the interpreter and `retire` need these.
        mounts = f"for top in /proc /dev /run; do mount --rbind $top {node.root}$top; done"
        self.dnf[:0] = ["unshare", "--mount", "sh", "-c", f'{mounts}; exec "$@"', "-"]

    def install(self, name, release):
        return [*self.dnf, "install", f"{name}-{__version__}-{release}"]

    def remove(self, name):
        return [*self.dnf, "remove", name]


def releases():
    return {1: dist(), 2: dist("--release", "2", "rpm", "deb", name="later-packages")}


@pytest.fixture
def node(scratch, host):
    with packages.node(real_files.need("debian-11"), scratch) as node:
        assert not [*node.root.glob("usr/bin/python*"), *node.root.glob("usr/lib/python*/os.py")]
        yield node


@pytest.mark.parametrize("manager", [Apt, Dnf])
def test_install_upgrade_and_removal(manager, node, make):
    manager = manager(node)
    node.starts_throughout(manager.install("gpuhook", 1), make)
    assert json.loads(node.run("gpuhook", "hook-config").stdout) == json.loads(
        node.path(HOOKS_FILE).read_text()
    )
    container = node.container(make, "0").start()
    assert container.minors() == [2] and container.dlopen("libcuda.so.1") != "missing"
    node.path("/etc/gpuhook/config.toml").write_text(SETTINGS)
    node.run("gpuhook", "setup", "docker")

    node.starts_throughout(manager.install("gpuhook", 2), make, "0", runtime=SHIM)
    assert [name[-2:] for name in os.listdir(node.path("/usr/lib64/gpuhook"))] == ["-2"]
    assert node.path("/etc/gpuhook/config.toml").read_text() == SETTINGS

    output = node.starts_throughout(manager.remove("gpuhook"), make, runtime=SHIM)
    assert "/etc/docker/daemon.json still names gpuhook" in output
    assert not node.path("/usr/lib64/gpuhook").exists() and not node.path(HOOKS_FILE).exists()
    assert container.minors() == [2]
    node.starts_throughout(manager.install("gpuhook", 1), make, runtime=SHIM)
    assert make("0", stage=None, runtime=[node.enter, SHIM]).start().minors() == [2]


@pytest.mark.parametrize("manager", [Apt, Dnf])
def test_env_is_trusted_only_while_the_single_tenant_package_is_installed(manager, node, make):
    manager = manager(node)
    run(*manager.install("gpuhook", 1))
    install = manager.install("gpuhook-single-tenant", 1)
    for command, minors in (
        (install, [3]),
        (manager.remove("gpuhook-single-tenant"), []),
        (install, [3]),
    ):
        run(*command)
        assert node.container(make, env=["NVIDIA_VISIBLE_DEVICES=1"]).start().minors() == minors


@pytest.mark.parametrize("manager", [Apt, Dnf])
def test_the_toolkits_names_come_and_go_beside_the_single_tenant_package(manager, node, make):
    manager = manager(node)
    hook = node.path("/usr/bin/nvidia-container-runtime-hook")
    for name in ("gpuhook", "gpuhook-toolkit-names"):
        run(*manager.install(name, 1))
    theirs = {"runtime": "nvidia-container-runtime", "env": ["NVIDIA_VISIBLE_DEVICES=1"]}
    assert node.container(make, **theirs).start().minors() == []
    assert node.container(make, "0", **theirs).start().minors() == [2]
    assert "nvidia.com/gpu" in node.run("nvidia-ctk", "cdi", "generate").stdout
    for others in ([], ["x"]):  # with others between them, no call may be taken for done
        container = node.container(make)
        for number in "123":
            link = f"hook create-symlinks --link {number}::/link{number}"
            with_hooks(container, link, path="/usr/bin/nvidia-ctk")
            with_hooks(container, *others, path="/bin/true")
        assert container.start().sh("echo /link?") == "/link1 /link2 /link3"
    assert "unknown hook" in node.run("nvidia-cdi-hook", "odd").stderr
    run(*manager.install("gpuhook-single-tenant", 1))
    run(*manager.remove("gpuhook-toolkit-names"))
    assert hook.exists() and not node.path("/usr/bin/nvidia-ctk").exists()
    run(*manager.install("gpuhook-toolkit-names", 1))
    run(*manager.remove("gpuhook-single-tenant"))
    assert hook.exists()
    run(*manager.remove("gpuhook-toolkit-names"))
    assert hook.exists()  # for `docker run --gpus`
    run(*manager.remove("gpuhook"))
    assert not list(hook.parent.glob("nvidia-*"))


def test_apt_puts_our_packages_in_the_toolkits_place(node):
    """The toolkit's two packages are stand-ins, with its names and its files."""
    manager = Apt(node)
    for name, program in {"toolkit-base": "ctk", "toolkit": "container-runtime-hook"}.items():
        root = node.path(f"/srv/{name}")
        fields = "Version: 1\nArchitecture: all\nMaintainer: x\nDescription: x\n"
        put(root, "DEBIAN/control", f"Package: nvidia-container-{name}\n{fields}")
        put(root, f"usr/bin/nvidia-{program}", "theirs")
        node.run("sh", "-c", f"dpkg-deb --build /srv/{name} && dpkg --install /srv/{name}.deb")
    run(*manager.install("gpuhook", 1))
    assert node.path("/usr/bin/nvidia-container-runtime-hook").read_text() == "theirs"
    run(*manager.install("gpuhook-single-tenant", 1), "/srv/1/gpuhook-toolkit-names.deb")
    for program in ("nvidia-ctk", "nvidia-container-runtime-hook"):
        assert "gpuhook" in node.run(program, "--version").stdout


@pytest.fixture
def this_machine(scratch, host):
    """Release 0.1's RPM needs the Python that it was built for."""
    with packages.node("/", scratch) as node:
        yield node


def test_an_upgrade_from_the_rpm_of_the_first_release(this_machine, make):
    node = this_machine
    put(node.root, "/srv/old.rpm", packages.first_release_rpm().read_bytes())
    put(node.root, "/srv/new.rpm", one(dist(), "gpuhook-0*.rpm").read_bytes())
    node.run("rpm", "--install", "--nodeps", "/srv/old.rpm")
    node.path("/etc/gpuhook/config.toml").write_text("debug = true\n")
    node.run("gpuhook", "setup", "docker")
    running = node.container(make, "1").start()
    upgrade = [node.enter, "rpm", "--upgrade", "--nodeps", "/srv/new.rpm"]
    node.starts_throughout(upgrade, make, "0", runtime=SHIM)
    assert __version__ in node.run("gpuhook", "--version").stdout
    assert len(os.listdir(node.path("/usr/lib64/gpuhook"))) == 1
    # As when the upgrade comes between the kernel's look at a launcher and the interpreter's.
    assert "runc version" in node.run("/usr/bin/python3", "-IS", SHIM, "--version").stdout
    assert node.container(make, "0").start().minors() == [2] and log()[-1]["event"] == "plan"
    assert running.id in node.run("gpuhook", "status", "--json").stdout and running.minors() == [3]


@pytest.mark.parametrize("tool", ["dpkg", "rpm"])
def test_an_upgrade_from_the_second_release(this_machine, make, tool):
    node, pattern = this_machine, "gpuhook_*.deb" if tool == "dpkg" else "gpuhook-0*.rpm"
    install = ["dpkg", "--install"] if tool == "dpkg" else ["rpm", "--upgrade", "--nodeps"]
    for name, folder in {"old": packages.second_release(), "new": dist()}.items():
        put(node.root, f"/srv/{name}", one(folder, pattern).read_bytes())
    node.run(*install, "/srv/old")
    node.path("/etc/gpuhook/conf.d/mine.toml").write_text("debug = true\n")
    node.run("gpuhook", "setup", "docker")
    spec = json.loads(node.run("gpuhook", "cdi", "generate", "-o", "-").stdout)
    running, by_cdi = (
        node.container(make, "1").start(),
        make(stage=None, runtime=[node.enter, "runc"]),
    )
    node.starts_throughout([node.enter, *install, "/srv/new"], make, "0", runtime=SHIM)
    assert __version__ in node.run("gpuhook", "--version").stdout and log()[-1]["event"] == "plan"
    assert running.minors() == [3] and running.id in node.run("gpuhook", "status").stdout
    node.run("gpuhook", "attach", running.id, "0")
    assert running.minors() == [2, 3] and running.restart("1").dlopen("libcuda.so.1") != "missing"
    apply_cdi(by_cdi.config, spec, "1")
    assert by_cdi.start().minors() == [3]
    assert "daemon.json" in node.run("gpuhook", "setup", "docker", "--undo").stdout

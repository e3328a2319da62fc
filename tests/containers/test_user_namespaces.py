"""Containers in a user namespace, and engines in one."""

import os
from contextlib import contextmanager

import pytest
from support.container import ALLOW_ALL
from support.fixtures import everywhere
from support.hosts import DRIVER
from support.programs import hook_entry, run, wait_for

from gpuhook import sim
from gpuhook.apply.cgroup import v2
from gpuhook.apply.cgroup.group import MOUNT as CGROUPS
from gpuhook.apply.cgroup.group import Cgroup
from gpuhook.diagnose.containers import marker


@everywhere
def test_a_container_with_its_own_user_namespace(make):
    container = make("0", env=["NVIDIA_GDRCOPY=enabled"]).in_user_namespace().start()
    assert container.opens("/dev/nvidia2", "/dev/gdrdrv", (195, 0)) == [True, True, False]
    assert container.dlopen("libcuda.so.1").startswith("/usr/lib/gpuhook/")
    assert container.sh("stat -c %u /etc/ld.so.cache") == "0"


@pytest.fixture
def usable_by_anyone(scratch):
    as_other = ["setpriv", "--reuid=1", "--clear-groups", "sh", "-c", '"$@"', "-"]
    if run(*as_other, *hook_entry()["args"][:-1], "-h", check=False).returncode:
        pytest.skip("only root can run this installation")


@contextmanager
def batch_job(denied):
    """Yields the words that run a command in its cgroup."""
    os.mkdir(folder := f"{CGROUPS}/gpuhook-job-{os.getpid()}")
    v2.deny(Cgroup(folder, 1, ""), denied)
    try:
        yield ["sh", "-c", f'echo 0 >{folder}/cgroup.procs; exec "$@"', "-"]
    finally:
        wait_for(lambda: not run("rmdir", folder, check=False).returncode, 20)


def test_a_rootless_runtime_binds_the_hosts_nodes(make, host, usable_by_anyone):
    def rootless(gpu="0", *enter):
        user = [*enter, "setpriv", "--reuid=4242", "--regid=4242", "--clear-groups"]
        env = ["NVIDIA_GDRCOPY=enabled"]
        env.append("NVIDIA_DRIVER_CAPABILITIES=compute" + ",display" * ("MIG" in gpu))
        container = make(env=env, runtime=[*user, "runc", "--root=/run/user/4242/runc"])
        mapping = [{"containerID": 0, "hostID": 4242, "size": 1}]
        linux = container.in_user_namespace().owned_by(4242).config["linux"]
        linux |= {"uidMappings": mapping, "gidMappings": mapping}
        del linux["cgroupsPath"], linux["resources"]
        return container.with_mount(marker(gpu))

    run("install", "-d", "-o", "4242", "-g", "4242", "-m", "700", "/run/user/4242")
    host.write("/etc/gpuhook/config.toml", f'device_root = "{DRIVER}"')
    with pytest.raises(AssertionError, match="mknod -m 666 /dev/nvidia2 c 195 2"):
        rootless().start()
    uvm = host.majors["nvidia-uvm"]
    nodes = {"nvidia2": (195, 2), "nvidiactl": (195, 255), "gdrdrv": (host.majors["gdrdrv"], 0)}
    nodes |= {"nvidia-uvm": (uvm, 0), "nvidia-uvm-tools": (uvm, 1)}
    os.mkdir(f"{DRIVER}/dev")
    for name, numbers in nodes.items():
        run("mknod", "-m", "666", f"{DRIVER}/dev/{name}", "c", *numbers)
    container = rootless().start()
    assert all(container.opens(*[f"/dev/{name}" for name in nodes]))
    assert container.dlopen("libcuda.so.1") != "missing"
    with batch_job(others := [(195, minor) for minor in (0, 1, 3)]) as enter:
        for pair in others:
            run("mknod", "-m", "666", f"{DRIVER}/dev/nvidia{pair[1]}", "c", *pair)
        with (container := rootless("all", *enter)).cleanup:
            assert container.start().sh("ls /dev/nvidia[0-9]*").split() == ["/dev/nvidia2"]
    host.add_mig_device(0, 1)
    os.mkdir(f"{DRIVER}/dev/nvidia-caps")
    for minor in (sim.cap_minor(2, 1), sim.cap_minor(2, 1, 0)):
        node = f"/dev/nvidia-caps/nvidia-cap{minor}"
        run("mknod", "-m", "444", DRIVER + node, "c", host.majors["nvidia-caps"], minor)
    # The host has no modeset node either.
    assert rootless(f"MIG-{sim.uuid(0)}/1/0").start().sh(f"probe access {node}") == "1010"
    os.chmod(f"{DRIVER}/dev/nvidia2", 0o660)
    with pytest.raises(AssertionError, match="keep-groups"):
        rootless().start()


@pytest.mark.parametrize(
    ("traits", "granted"),
    [("", False), ("admin", False), ("admin unmasked", False), ("admin unmasked open", True)]
    + [("admin no-rules", False), ("admin unmasked no-rules", True)],
)
def test_an_engine_in_a_user_namespace_trusts_only_its_privileged(make, host, traits, granted):
    make("0").start()  # makes the host's nodes, which such an engine cannot
    container = make(
        env=["NVIDIA_VISIBLE_DEVICES=all"],
        runtime=["unshare", "-Urm", "runc", "--root=/run/nested"],
    )
    linux = container.with_capabilities(*["SYS_ADMIN"] * ("admin" in traits)).config["linux"]
    del linux["cgroupsPath"]
    if "unmasked" in traits:
        linux["maskedPaths"] = []
    if "open" in traits or "no-rules" in traits:
        linux["resources"]["devices"] = ALLOW_ALL * ("open" in traits)
    container.config["process"]["args"] = ["sh", "-c", "ls /dev"]
    listing = container.write_config().call("run", "-b", container.bundle, container.id).stdout
    assert ("nvidia2" in listing) == granted


def test_create_container_names_create_runtime_for_user_namespaces(make, usable_by_anyone):
    for unreadable in (False, True):
        container = make("0", stage="createContainer").in_user_namespace().write_config()
        (container.bundle / "config.json").chmod(0o600 if unreadable else 0o644)
        with pytest.raises(AssertionError, match="createRuntime"):
            container.start()
        container = make(env=["NVIDIA_VISIBLE_DEVICES=all"], stage="createContainer")
        container.in_user_namespace().write_config()
        (container.bundle / "config.json").chmod(0o600 if unreadable else 0o644)
        assert container.start().minors() == []

"""Grants last: the matrix of runtime, cgroup driver and event."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest
from support.container import USER_MAP, Refused, assert_rules_outlast_a_new_root
from support.images import put
from support.programs import SHIM, gpuhook, run, wait_for

from gpuhook import sim
from gpuhook.apply.cgroup.group import is_unified

NAMES = ("runc", "newer-runc", "crun", "newer-crun")
SETUPS = [f"{name}/{driver}" for name in NAMES for driver in ("systemd", "cgroupfs")]
DENY_ALL = {"devices": [{"allow": False, "access": "rwm"}]}
MIG = f"MIG-{sim.uuid(1)}/1/0"


def setups(*names):
    return pytest.mark.parametrize("runtime", names or SETUPS, indirect=True)


def unit(container):
    return f"test-{container.id}.scope"


def with_sibling(action):
    """On systemd 257 a reload takes effect only when another unit of the slice starts."""
    run("systemctl", action)
    run("systemd-run", "--quiet", "--scope", "--slice=system.slice", "true")


def events(container):
    """Causes each event, and yields its name."""
    for name, resources in {
        "cpu": {"cpu": {"quota": 900000, "period": 100000}},
        "cpuset": {"cpu": {"cpus": "0"}},
        "memory": {"memory": {"limit": 1 << 30}},
    }.items():
        container.update(resources)
        yield f"update {name}"
    if "--systemd-cgroup" in container.runtime:
        run("systemctl", "set-property", "--runtime", unit(container), "TasksMax=500")
        yield "set-property"
    for action in ("daemon-reload", "daemon-reexec"):
        with_sibling(action)
        yield action
    container.call("pause", container.id)
    container.call("resume", container.id)
    yield "pause and resume"


def prepare(make, host, **options):
    host.add_mig_device(1, 1)
    container = make("0", MIG, env=["NVIDIA_GDRCOPY=enabled"], **options)
    # The engine's own: no /dev/char link, and no GPU that we know.
    container.with_device("/dev/other", 399, 7)
    container.config["linux"]["resources"] |= {"cpu": {"cpus": "0", "mems": "0"}}
    return container


def paths(container, host):
    """Those that must open, then those that must not."""
    granted = container.sh("find /dev -type c | grep -E 'nvidia|gdrdrv'").split()
    assert len(granted) == 8
    denied = [(195, 0), (host.majors["nvidia-caps"], sim.cap_minor(3, 2)), (399, 8)]
    return [*granted, "/dev/other", "/dev/null"], [container.node(*pair) for pair in denied]


def leftovers(container):
    gpuhook("status", check=False)  # or the next GPU start: either sweeps
    folders = (
        Path("/run/systemd/transient"),
        Path("/run/systemd/system.control"),
        Path("/sys/fs/bpf"),
    )
    ours = (f"*{container.id}.*", f"*{container.id}_scope", "gpuhook-[0-9]*")  # its unit, our pins
    return [path for folder in folders for name in ours for path in folder.rglob(name)]


@setups()
def test_the_hooks_grant_survives_every_event(make, host):
    container = prepare(make, host).start()
    allowed, denied = paths(container, host)
    expected = [True] * len(allowed) + [False] * len(denied)
    container.sh(f"probe hammer /tmp/stop {shlex.join(allowed + denied)} >/tmp/counts &")
    for event in events(container):
        assert container.opens(*allowed, *denied) == expected, event
    if "runc" in container.runtime[0]:
        container.update(DENY_ALL)
    assert container.opens(*allowed, *denied, by_exec=True) == expected
    rounds, *denials = map(int, container.sh("touch /tmp/stop; wait; cat /tmp/counts").split())
    assert rounds > 20 and denials[len(allowed) :] == [rounds] * len(denied)
    if is_unified():  # on v1, systemd briefly denies every device while it rewrites them
        assert denials[: len(allowed)] == [0] * len(allowed)
    container.call("kill", container.id, "KILL")
    container.delete()
    wait_for(lambda: not leftovers(container), 20)


@pytest.fixture
def readable_programs():
    """crun 1.28 reads its filter back for such an update, and fails on a hardened kernel."""
    names = ("net.core.bpf_jit_harden", "kernel.kptr_restrict")
    before = run("sysctl", *names).stdout.replace(" ", "").split()
    run("sysctl", *(f"{name}=0" for name in names))
    yield
    run("sysctl", *before)


@setups()
@pytest.mark.usefixtures("readable_programs")
def test_the_shims_grant_survives_an_update_that_carries_devices(make, host, runtime, settings):
    settings.write_text(f'runtime = "{runtime[0]}"')
    container = prepare(make, host, stage=None, runtime=[SHIM, *runtime[1:]]).start()
    allowed, denied = paths(container, host)
    for _ in range(2):  # as containerd does, with its own copy of the list
        container.update({"devices": container.config["linux"]["resources"]["devices"]})
        with_sibling("daemon-reload")
        assert container.opens(*allowed, *denied) == [True] * len(allowed) + [False] * len(denied)


@setups("runc/systemd", "newer-crun/cgroupfs")
def test_a_containers_mounts_do_not_matter_and_no_pin_outlasts_it(make):
    container = make("0").with_device("/dev/other", 399, 7).with_capabilities("SYS_ADMIN")
    assert_rules_outlast_a_new_root(container)
    container.delete()
    wait_for(lambda: not leftovers(container), 20)


@setups("runc/systemd", "crun/systemd")
def test_a_withdrawn_number_stays_so_after_a_reload(make, host):
    container, old = make("0").start(), host.majors["nvidia-uvm"]
    try:
        host.majors["nvidia-uvm"] = 400
        host.publish_majors()
        assert "Withdrew" in gpuhook("repair", check=False).stdout
        with_sibling("daemon-reload")
        assert container.opens((old, 0), (195, 2), "/dev/null", (195, 0)) == [
            False,
            True,
            True,
            False,
        ]
    finally:
        host.majors["nvidia-uvm"] = old
        host.publish_majors()


def without_the_cure(container):
    code = f"import sys; sys.path = {sys.path}; import gpuhook.apply.cgroup, gpuhook.hook; "
    code += "c = gpuhook.apply.cgroup; L = c.Lasting; c.Lasting = lambda *_: L(None, [], []); "
    code += "gpuhook.hook.main()"
    container.config["hooks"]["createRuntime"][0] |= {
        "path": sys.executable,
        "args": [sys.executable, "-ISc", code],
    }
    return container


@setups("runc/systemd", "crun/systemd", "newer-crun/systemd")
def test_without_the_cure_the_grant_is_lost_and_repair_restores_it(make, runtime):
    if "crun" in runtime[0] and not is_unified():
        pytest.skip("on v1 a reload does not revoke a grant under crun, so there is no loss to see")
    container = without_the_cure(make("0")).start()
    if not run("systemctl", "show", "-P", "DeviceAllow,BPFProgram", unit(container)).stdout.strip():
        pytest.skip("crun 1.8 tells systemd nothing of devices, so there is no loss to see")
    # Under crun 1.21 systemd's own filter is there from the start, so the grant never begins.
    assert container.minors() == (
        [] if "version 1.21" in container.call("--version").stdout else [2]
    )
    with_sibling("daemon-reload")
    assert container.minors() == []
    status = gpuhook("status", "--json", check=False)
    assert (
        status.returncode == 1
        and "/dev/nvidia2" in json.loads(status.stdout)["containers"][0]["lost"]
    )
    gpuhook("repair")
    assert container.minors() == [2]
    with_sibling("daemon-reload")
    assert container.minors() == [2] and "holds" in gpuhook("status").stdout


@setups("crun/systemd", "crun/cgroupfs")
def test_cruns_update_with_devices_revokes_a_hooks_grant_until_repair(make):
    container = make("0").start()
    container.update(DENY_ALL)
    assert container.minors() == []
    gpuhook("repair")
    assert container.minors() == [2] and container.opens("/dev/null") == [True]


@setups("runc/systemd", "newer-runc/systemd", "crun/systemd", "newer-crun/systemd")
def test_other_stages_user_namespaces_and_privilege(make):
    inside = make("0", stage="createContainer").restricted()
    if inside.runtime[0] == "/usr/bin/crun":  # 1.21 makes the root read-only before that stage
        assert "register gpuhook at createRuntime" in inside.refusal()
        inside = make("0", stage="createContainer")
    inside.config["linux"]["namespaces"].append({"type": "cgroup"})
    trio = [
        inside.start(),
        make("1", stage="prestart").in_user_namespace().start(),
        make("2").privileged().start(),
    ]
    with_sibling("daemon-reload")
    assert [container.minors(4) for container in trio] == [[2], [3], [0, 1, 2, 3]]
    assert trio[1].opens("/dev/nvidia3") == [True]


@setups("runc/systemd", "crun/systemd")
def test_a_restricted_slice_is_never_loosened(make):
    put(
        Path("/run/systemd/system"),
        "tight.slice",
        "[Slice]\nDevicePolicy=closed\nDeviceAllow=char-* m\nDeviceAllow=block-* m\n"
        "DeviceAllow=/dev/char/10:200\nDeviceAllow=/dev/char/5:1\n",
    )
    container = make("0")
    container.config["linux"]["cgroupsPath"] = f"tight.slice:test:{container.id}"
    if not is_unified():
        pytest.skip("tests/containers/test_hook.py has the v1 case")
    assert "shared with others" in container.refusal()
    assert "195" not in run("systemctl", "show", "-p", "DeviceAllow", "tight.slice").stdout


def test_a_hung_systemd_is_refused_in_time(make):
    fake = put(Path("/usr/local/sbin"), "systemctl", "#!/bin/sh\nsleep 600")
    fake.chmod(0o755)
    try:
        assert "systemd did not take the device rules" in make("0").refusal()
        assert make().start().minors() == []
    finally:
        os.unlink(fake)
    assert make("0").start().minors() == [2]


@setups("crun/systemd")
def test_the_shim_cures_an_id_mapped_marker(make, runtime, settings):
    settings.write_text(f'runtime = "{runtime[0]}"')
    direct, shimmed = make("0"), make("0", runtime=[SHIM, *runtime[1:]])
    for container in (direct, shimmed):
        container.in_user_namespace().config["mounts"][-1] |= {
            "uidMappings": USER_MAP,
            "gidMappings": USER_MAP,
        }
    with pytest.raises(Refused, match="mount_setattr"):
        direct.start()
    assert shimmed.start().minors() == [2]


@setups("runc/systemd", "newer-crun/systemd")
def test_attach_and_detach_outlast_a_reload_and_leave_no_filter(make):
    container = make("0").start()
    for words in ("attach 1", "detach 0", "attach 0", "detach 0"):
        gpuhook(words.split()[0], container.id, words.split()[1])
    assert container.minors(4) == [3]
    with_sibling("daemon-reload")
    assert container.minors(4) == [3]
    container.delete()
    wait_for(lambda: not leftovers(container), 20)

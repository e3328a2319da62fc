"""The main job, judged by the kernel and the loader."""

import json
import os
import subprocess
import sys

import pytest
from support.container import assert_rules_outlast_a_new_root, deny_major
from support.fixtures import everywhere
from support.hosts import DRIVER
from support.programs import HOOK, TESTS, hook_entry, log, run

from gpuhook.base.linux.mounts import mounted


@everywhere
@pytest.mark.parametrize("stage", ["createRuntime", "prestart", "createContainer"])
def test_a_marker_opens_only_its_gpu(make, stage):
    container = make("0", stage=stage)
    container.config["linux"]["namespaces"].append({"type": "cgroup"})
    container.start()
    assert container.minors() == [2]
    nodes = ["/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia2", "/dev/nvidiactl"]
    assert container.sh("ls -1 /dev/nvidia*").split() == nodes
    assert container.opens(*nodes, "/dev/null", (195, 254)) == [True] * 5 + [False]
    assert container.sh(f"probe access {' '.join(nodes)}").split() == ["1111"] * 4
    assert container.dlopen("libcuda.so.1") == "/usr/lib/gpuhook/lib/libcuda.so.1"
    assert container.sh("nvidia-smi") == "simulated GPU at /dev/nvidia2"


@everywhere
def test_a_node_that_the_container_makes_opens_no_other_gpu(make):
    container = make("0").with_capabilities("MKNOD").start()
    container.sh("mknod /dev/mine c 195 2 && mknod /dev/theirs c 195 0 && mknod /dev/blk b 195 2")
    assert container.opens("/dev/mine", "/dev/theirs", "/dev/blk") == [True, False, False]


@everywhere
def test_a_restricted_container_opens_gdrdrv(make):
    container = make("1", env=["NVIDIA_GDRCOPY=enabled"]).restricted().start(umask=0o077)
    assert container.opens("/dev/gdrdrv", "/dev/nvidia3") == [True, True]
    assert container.dlopen("libnvidia-ml.so.1").startswith("/usr/lib/gpuhook/")
    assert "nvidia3" in container.sh("nvidia-smi")


@everywhere
def test_a_grant_survives_update_pause_and_exec(make):
    container = make("0").start()
    container.update({})
    container.call("pause", container.id)
    container.call("resume", container.id)
    assert container.opens((195, 2), (195, 0), by_exec=True) == [True, False]


def after_another_hook(container, code):
    """`code` runs first, with `bpf` and the descriptor `group` of the container's cgroup."""
    opening = "import os; from gpuhook.base.linux import bpf; "
    opening += f"group = os.open('/sys/fs/cgroup/{container.id}', 0)"
    entry = {"path": sys.executable, "args": [sys.executable, "-c", f"{opening}; {code}"]}
    container.config["hooks"]["prestart"] = [entry]
    return container


def test_another_hooks_denials_are_kept(make):
    deny = f"bpf.prog_attach(group, bpf.prog_load({deny_major(399)!r}, 'theirs'))"
    container = after_another_hook(make("0").with_device("/dev/other", 399, 0), deny).start()
    assert container.opens("/dev/nvidia2", "/dev/other", "/dev/null") == [True, False, True]


def test_a_cgroup_without_a_filter_gets_none(make):
    detach = "[bpf.prog_detach(group, bpf.prog_get_fd_by_id(n)) for n in bpf.prog_query(group)]"
    container = after_another_hook(make("0"), detach).start()
    assert container.minors(4) == [0, 1, 2, 3]


def test_a_runtime_that_does_not_pivot(make):
    container = make("0")
    container.config["process"]["args"] = ["probe", "dlopen", "libcuda.so.1"]
    result = container.write_config().call(
        "run", "--no-pivot", "-b", container.bundle, container.id
    )
    assert result.stdout.startswith("/usr/lib/gpuhook/")


def test_many_nodes_need_few_descriptors(make):
    container = make("0", *[f"imex/{n}" for n in range(300)]).in_user_namespace()
    entry = container.config["hooks"]["createRuntime"][0]
    entry |= {
        "path": "/bin/sh",
        "args": ["sh", "-c", 'ulimit -n 128; exec "$@"', "-", *entry["args"]],
    }
    assert container.start().opens("/dev/nvidia-caps-imex-channels/channel299") == [True]


def test_a_mount_label_is_harmless_without_selinux(make):
    container = make("0")
    container.config["linux"]["mountLabel"] = "system_u:object_r:container_file_t:s0:c1,c2"
    del container.config["mounts"][1]  # the runtime would pass the label to its own tmpfs, and fail
    assert container.start().dlopen("libcuda.so.1") != "missing"


def test_env_counts_only_for_a_privileged_container(make):
    env = ["NVIDIA_VISIBLE_DEVICES=1"]
    assert make(env=env).with_capabilities("SYS_ADMIN").start().minors() == []
    assert "CAP_SYS_ADMIN" in log()[-1]["reason"]
    assert make(env=env).privileged().start().sh("ls /dev/nvidia[0-9]") == "/dev/nvidia3"


def test_the_single_tenant_profile_trusts_env(make, host):
    profile = (TESTS.parent / "config/single-tenant.toml").read_text()
    host.write("/etc/gpuhook/conf.d/50-single-tenant.toml", profile)
    assert make(env=["NVIDIA_VISIBLE_DEVICES=1,2"]).start().minors() == [0, 3]


def test_a_node_merely_named_like_a_gpu_gains_nothing(make):
    container = make().with_device("/dev/nvidia0", 10, 229).start()
    assert container.minors() == []
    assert container.dlopen("libcuda.so.1") == "missing"


def test_a_wrong_node_in_the_way_is_replaced(make):
    container = make("0").with_device("/dev/nvidia2", 10, 229).start()
    assert container.sh("stat -c %t:%T /dev/nvidia2") == "c3:2"


def test_numbers_are_read_afresh_at_each_start(make, host):
    old = host.majors["nvidia-uvm"]
    make("0").start()
    host.majors["nvidia-uvm"] = 400
    host.publish_majors()
    container = make("0").start()
    assert container.sh("stat -c %t /dev/nvidia-uvm") == f"{400:x}"
    assert container.opens((400, 0), (old, 0)) == [True, False]


def test_uvm_is_loaded_where_possible(make, host):
    loaded = host.write("/run/devices-with-uvm", host.path("/proc/devices").read_text())
    del host.majors["nvidia-uvm"]
    host.publish_majors()
    with mounted("tmpfs", "/usr/local/sbin", "tmpfs"):
        modprobe = "/usr/local/sbin/modprobe"
        run("install", host.write("/run/m", "#!/bin/sh\necho no such module >&2; exit 1"), modprobe)
        assert "modprobe failed (no such module)" in make("0").refusal()
        assert make("0", env=["NVIDIA_DRIVER_CAPABILITIES=utility"]).start().minors() == [2]
        run("install", host.write("/run/m", f"#!/bin/sh\ncat {loaded} >/proc/devices"), modprobe)
        assert make("0").start().opens("/dev/nvidia-uvm") == [True]


def test_without_a_driver_only_real_requests_fail(make, host):
    host.remove("/proc/driver/nvidia")
    assert "driver is not loaded" in make("0").refusal()
    assert (
        not make(env=["NVIDIA_VISIBLE_DEVICES=all"]).privileged().start().exists("/dev/nvidiactl")
    )
    assert make().start().minors() == []


@everywhere
def test_applying_twice_equals_applying_once(make):
    once, twice = make("0").start(), make("0")
    twice.config["hooks"]["prestart"] = [hook_entry("prestart")]
    twice.start()
    for script in ("cut -d' ' -f5 /proc/self/mountinfo", "md5sum /etc/ld.so.cache", "ls -A /dev"):
        assert once.sh(script) == twice.sh(script)
    assert twice.minors() == [2]


def test_driver_files_are_read_only_even_for_root(make):
    container = make("0").with_capabilities("DAC_OVERRIDE", "FOWNER").start()
    for path in ("lib/libcuda.so.1", "bin/nvidia-smi", "new"):
        assert "Read-only" in container.sh(f"touch /usr/lib/gpuhook/{path}", check=False)


def test_nothing_that_a_container_does_to_its_mounts_changes_its_devices(make):
    container = (
        make("0").with_device("/dev/other", 399, 7).with_capabilities("SETFCAP", "SYS_ADMIN")
    )
    assert_rules_outlast_a_new_root(container)


@pytest.mark.parametrize("runtime", ["runc-v1", "runc-v2"], indirect=True)
def test_a_shared_ancestor_is_never_loosened(make):
    outer = make().start()
    inner = make("0")
    inner.config["linux"]["cgroupsPath"] = f"/{outer.id}/inner"
    assert "shared with others, denies device 195:2" in inner.refusal()
    assert outer.minors() == []


def test_a_vm_runtime_is_left_alone(make, host):
    host.remove("/proc/driver/nvidia")
    container = make("0").write_config()
    for prefix in ([], ["unshare", "--mount"]):
        with subprocess.Popen(
            [*prefix, "sh", "-c", "echo; read x"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as vm:
            vm.stdout.readline()
            state = {"id": "kata", "pid": vm.pid, "bundle": str(container.bundle)}
            run(HOOK, "createRuntime", input=json.dumps(state))
        assert log()[-1]["event"] == "skipped"
    assert os.listdir(container.bundle / "upper") == []


@everywhere
def test_no_mount_leaks_with_shared_propagation(make, scratch):
    container = make("0")
    container.config["linux"]["rootfsPropagation"] = "rshared"
    shared = [scratch, container.rootfs, "/run"]
    for path in shared:
        run("mount", "--make-shared", path)
        container.cleanup.callback(run, "mount", "--make-private", path)
    before = run("findmnt", "-ln", "-o", "TARGET,SOURCE").stdout
    container.start()
    assert container.dlopen("libcuda.so.1") != "missing"
    after = run("findmnt", "-ln", "-o", "TARGET,SOURCE").stdout
    ours = ("lib/gpuhook", ".gpuhook", DRIVER)
    assert [
        line for line in after.splitlines() if line not in before and any(w in line for w in ours)
    ] == []

"""The main job, judged by the kernel and the loader."""

import json
import os
import subprocess
import sys

import pytest
from harness import (
    ALLOW_ALL,
    DRIVER,
    HOOK,
    TESTS,
    assert_rules_outlast_a_new_root,
    deny_major,
    hook_entry,
    log,
    run,
)

from gpuhook import journal, sim
from gpuhook.host import Host
from gpuhook.request import marker
from gpuhook.sim import namespace

everywhere = pytest.mark.parametrize(
    "runtime", ["runc-v1", "runc-v2", "crun-v1", "crun-v2"], indirect=True
)
EXPECTED = json.loads((TESTS / "bundles/expected.json").read_text())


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


def test_a_rootless_runtime_binds_the_hosts_nodes(make, host, usable_by_anyone):
    def rootless(gpu="0"):
        user = ["setpriv", "--reuid=4242", "--regid=4242", "--clear-groups"]
        env = ["NVIDIA_GDRCOPY=enabled"]
        env.append("NVIDIA_DRIVER_CAPABILITIES=compute" + ",display" * (gpu != "0"))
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


def after_another_hook(container, code):
    """`code` runs first, with `bpf` and the descriptor `group` of the container's cgroup."""
    opening = "import os; from gpuhook.linux import bpf; "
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


@pytest.mark.parametrize("name", EXPECTED)
def test_bundles_of_real_engines(name, make, host):
    host.remove("/proc/driver/nvidia/gpus")
    host.minors.clear()
    for minor in range(8):
        host.add_gpu(minor)
    container = make()
    config = json.loads((TESTS / "bundles" / name / "config.json").read_text())
    adapt_to_this_machine(config, container)
    container.start()
    assert container.minors() == EXPECTED[name]["gpus"]
    assert container.exists("/dev/gdrdrv") == EXPECTED[name]["gdrdrv"]
    assert (container.dlopen("libcuda.so.1") != "missing") == bool(EXPECTED[name]["gpus"])
    if name == "crio-envvar-one-gpu":
        assert "DEVICE_LIST_STRATEGY" in log()[-1]["reason"]
        assert log()[-1]["pod"].startswith("default/")


def adapt_to_this_machine(config, container):
    """Replace what belonged to the pod's own node; keep all that bears on GPUs."""
    linux, process = config["linux"], config["process"]
    config["root"]["path"], config["hooks"] = "rootfs", container.config["hooks"]
    process["args"], process["terminal"] = ["/bin/sh"], False
    for key in ("oomScoreAdj", "rlimits", "apparmorProfile"):
        process.pop(key, None)
    for key in ("sysctl", "seccomp"):
        linux.pop(key, None)
    for kind, names in process.get("capabilities", {}).items():
        process["capabilities"][kind] = [name for name in names if name != "CAP_SYS_RESOURCE"]
    linux["cgroupsPath"] = container.config["linux"]["cgroupsPath"]
    linux["resources"] = {"devices": linux["resources"]["devices"]}
    linux["namespaces"] = [{"type": entry["type"]} for entry in linux["namespaces"]]
    config["mounts"] = [m for m in config["mounts"] if not m["source"].startswith(("/run", "/var"))]
    container.config = config
    if linux.get("uidMappings"):
        container.owned_by(linux["uidMappings"][0]["hostID"])
        if linux.get("devices"):  # runc binds the host's nodes, so the host must have them
            dev = container.bundle / "dev"
            run("cp", "-ax", "/dev", dev)
            for node in linux["devices"]:
                run("mknod", dev / node["path"][5:], "c", node["major"], node["minor"], check=False)
            container.cleanup.enter_context(namespace.mounted(dev, "/dev"))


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
    with namespace.mounted("tmpfs", "/usr/local/sbin", "tmpfs"):
        modprobe = "/usr/local/sbin/modprobe"
        run("install", host.write("/run/m", "#!/bin/sh\necho no such module >&2; exit 1"), modprobe)
        assert "modprobe failed (no such module)" in make("0").refusal()
        assert make("0", env=["NVIDIA_DRIVER_CAPABILITIES=utility"]).start().minors() == [2]
        run("install", host.write("/run/m", f"#!/bin/sh\ncat {loaded} >/proc/devices"), modprobe)
        assert make("0").start().opens("/dev/nvidia-uvm") == [True]


@everywhere
def test_a_refusal_is_logged_since_crun_drops_stderr(make):
    reason = make("7").refusal()
    assert "unknown GPU '7'" in reason and sim.uuid(3) in reason


def test_a_grant_is_logged_as_one_line(make):
    container = make("1")
    container.config["annotations"] = {
        "io.kubernetes.pod.name": "a\nb\x1b[2J",
        "io.kubernetes.pod.namespace": "ml",
    }
    container.start()
    (entry,) = log()
    assert (entry["event"], entry["container"], entry["source"]) == (
        "granted",
        container.id,
        "marker",
    )
    assert (entry["pod"], entry["gpus"]) == ("ml/a\nb\x1b[2J", [sim.uuid(1)])


def test_debug_logs_the_plan_in_the_same_schema(make, host):
    host.write("/etc/gpuhook/config.toml", "debug = true")
    make("1").start()
    granted, plan = log()
    assert {"timestamp", "level", "event", "container", "pod"} <= granted.keys() & plan.keys()
    assert len(plan["timestamp"]) == len(granted["timestamp"])
    assert "lib/libcuda.so.1" in plan["links"]


def test_the_log_is_bounded(make, host):
    host.write("/var/log/gpuhook.log", "x" * (8 << 20))
    make("0").start()
    make("0").start()
    assert len(log()) == 1 and host.path("/var/log/gpuhook.log.1").exists()


def test_two_writers_that_rotate_the_log_at_once_keep_the_previous_file(host, monkeypatch):
    host.write("/var/log/gpuhook.log", "x" * (8 << 20))
    rename = journal.posix.rename

    def after_the_other(*paths):
        monkeypatch.undo()
        for line in (b"other", b"later"):
            journal.append(Host.current(), line)
        rename(*paths)

    monkeypatch.setattr(journal.posix, "rename", after_the_other)
    journal.append(Host.current(), b"first")
    assert host.path("/var/log/gpuhook.log.1").stat().st_size > 8 << 20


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

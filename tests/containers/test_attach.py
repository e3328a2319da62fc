"""`gpuhook attach` and `detach`, judged by the kernel."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.container import apply_cdi, revoke, volume
from support.fixtures import everywhere
from support.hosts import add_amd
from support.images import put, snapshot
from support.programs import SHIM, gpuhook

from gpuhook import sim
from gpuhook.apply.cgroup.group import MOUNT, Cgroup, folder_of, is_unified
from gpuhook.base.linux import bpf
from gpuhook.node import holders


def status():
    return json.loads(gpuhook("status", "--json").stdout)["containers"]


def refusal(*words):
    result = gpuhook(*words, check=False)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    return result.stderr


def shown(container):
    """By /dev and by /proc."""
    nodes = container.sh("ls /dev | grep '^nvidia[0-9]'", check=False).split()
    return nodes, container.sh("ls /proc/driver/nvidia/gpus", check=False).split()


@everywhere
def test_a_container_without_a_gpu_gets_one_and_the_driver(make, runtime):
    container = make()
    if runtime == ["runc"]:  # the script that shows the simulated procfs reads runc's state
        container.with_simulated_procfs()
    assert container.start().minors() == []
    assert sim.uuid(1) in gpuhook("attach", container.id, "1").stdout
    assert container.minors() == [3] and container.dlopen("libcuda.so.1") != "missing"
    gpuhook("attach", container.bundle, sim.uuid(2))
    assert container.minors() == [0, 3] and status()[0]["gpus"] == [sim.uuid(1), sim.uuid(2)]
    gpuhook("detach", container.id, "1")
    container.update({"pids": {"limit": 99}} if runtime == ["crun"] else {})
    assert container.minors() == [0] and "0x1]" in container.sh(
        "cat /etc/nvidia/*/10-container.conf"
    )
    if runtime == ["runc"]:
        assert shown(container) == (["nvidia0"], [sim.address(2)])
    gpuhook("detach", container.id)
    assert container.minors() == [] and status() == [] and not container.exists("/dev/nvidiactl")
    assert container.opens((195, 255), (1, 3)) == [False, True]


@pytest.mark.parametrize("trait", ["restricted", "in_user_namespace"])
def test_with_a_read_only_root_or_a_user_namespace(make, trait):
    container = getattr(make(), trait)().start()
    gpuhook("attach", container.id, "0")
    assert container.opens("/dev/nvidia2") == [True] and "simulated" in container.sh("nvidia-smi")
    assert container.dlopen("libcuda.so.1") != "missing"
    gpuhook("detach", container.id, "0")
    assert not container.exists("/dev/nvidia2")


@pytest.mark.parametrize("runtime", ["runc-v2", "crun-v1"], indirect=True)
def test_a_gpu_of_the_engines_stays_detached_through_updates_and_repairs(make, host, runtime):
    host.write("/etc/gpuhook/config.toml", f'runtime = "{runtime[0]}"')
    container = make(stage=None, runtime=[SHIM])
    apply_cdi(container.config, json.loads(gpuhook("cdi", "generate", "-o", "-").stdout), "1")
    gpuhook("attach", container.start().id, "0")
    gpuhook("detach", container.id, "1")
    assert container.minors() == [2] and not container.exists("/dev/dri/renderD129")
    container.update({"devices": container.config["linux"]["resources"]["devices"]})
    assert container.minors() == [2]
    revoke(container)
    gpuhook("repair")
    assert container.minors() == [2]


def traces(container):
    pid = container.state()["pid"]
    folder = os.open(folder_of(pid), os.O_RDONLY)
    programs = [bpf.prog_get_fd_by_id(n) for n in bpf.prog_query(folder)] if is_unified() else []
    mounts = Path(f"/proc/{pid}/mountinfo").read_text().count("\n")
    names = container.sh("find /dev /etc /usr | sort"), sorted(os.listdir("/run/gpuhook"))
    return [len(bpf.prog_instructions(program)) for program in programs], mounts, names


@pytest.mark.parametrize(("users", "cycles"), [(False, 100), (True, 5)])
def test_many_cycles_leave_nothing_behind(make, users, cycles):
    container = make("0").with_simulated_procfs()
    (container.in_user_namespace() if users else container).start()
    code = f"""from gpuhook.host import Host; from gpuhook.node import attach
for n in range({{}}):
    for detach in (False, True):
        attach.change({container.id!r}, (str(n % 3 + 1),), Host.real(), detach=detach)"""
    subprocess.run([sys.executable, "-c", code.format(3)], check=True)
    before = traces(container)
    subprocess.run([sys.executable, "-c", code.format(cycles)], check=True)
    assert traces(container) == before and shown(container) == (["nvidia2"], [sim.address(0)])


@pytest.mark.parametrize("runtime", ["runc-v1", "runc-v2"], indirect=True)
@pytest.mark.parametrize("node", ["/dev/nvidia2", "/dev/nvidiactl", "/dev/nvidia3"])
def test_a_process_that_has_the_gpu_open_is_named(make, node):
    container = make("0", "1").start()
    container.sh(f"probe hold {node} >/tmp/said & until test -s /tmp/said; do :; done")
    if node != "/dev/nvidia3":  # which stays
        assert "in use by probe (pid " in refusal("detach", container.id, "0")
        assert container.minors() == [2, 3] and len(status()[0]["gpus"]) == 2
        container.sh("kill $!; wait", check=False)
    gpuhook("detach", container.id, "0")
    assert container.minors() == [3]


HIDERS = {
    "a mapping": "libc.mmap(None, 4096, 1, 2, fd, 0)",
    "a socket's queue": "a, b = socket.socketpair(); socket.send_fds(a, [b'x'], [fd])",
    "a thread's own table": "threading.Thread(target=lambda: (os.unshare(os.CLONE_FILES), "
    "gate.set(), time.sleep(60))).start(); gate.wait()",
    "nowhere": "",
}


@pytest.mark.parametrize("where", HIDERS)
def test_a_descriptor_cannot_be_hidden(runtime, where):
    code = "import ctypes, os, socket, threading, time; libc = ctypes.CDLL(None)\n"
    code += f"gate, fd = threading.Event(), os.open('/dev/zero', 0)\n{HIDERS[where]}\n"
    code += "os.close(fd); print(flush=True); time.sleep(60)"
    (folder := Path(MOUNT, f"gpuhook-test-{os.getpid()}-holder")).mkdir()
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        (folder / "cgroup.procs").write_text(str(process.pid))
        found = holders.of(Cgroup(str(folder), 1, ""), [(1, 5)])
        process.kill()
    folder.rmdir()
    assert len(found) == (where != "nowhere")


def test_a_container_that_swaps_paths_reaches_nothing_outside(make, host):
    outside = put(host.root, "outside/volume/file", "theirs").parents[1]
    before = snapshot(outside)
    folders = ["/etc", "/usr/lib", "/usr/lib/gpuhook", "/usr/bin", "/usr/share", "/dev/dri", "/var"]
    for number in range(12):
        container = make(env=["NVIDIA_DRIVER_CAPABILITIES=all"])
        with container.with_mount(volume(outside / "volume", "/volume")).cleanup:
            mine, to = folders[number % 7 :][:3], ("/volume", f"../../../../../../..{outside}")
            links = "".join(f"mkdir -p {f}; ln -s {to[number % 2]} {f}.link; " for f in mine)
            pairs = " ".join(f"{folder} {folder}.link" for folder in mine)
            container.start().sh(f"{links} probe swap {pairs} &")
            for words in ("attach 0", "attach 1", "detach 0"):
                command, gpu = words.split()
                said = gpuhook(command, container.id, gpu, check=False).stderr
                assert "internal error" not in said
    assert snapshot(outside) == before


def test_other_vendors_and_mig_devices(make, host, mig):
    add_amd(host)
    container = make().start()
    gpuhook("attach", container.id, "amd:0,1:0", "MIG-bbbb")
    caps = [(host.majors["nvidia-caps"], sim.cap_minor(3, gi)) for gi in (5, 2)]
    assert container.opens((226, 140), *caps) == [True] * 3
    gpuhook("detach", container.id, "MIG-aaaa", "amd:0")
    assert container.opens((226, 140), *caps) == [False, False, True] and container.minors() == [3]
    assert container.sh("ls -A /dev/dri/by-path") == ""


def test_what_is_refused_changes_nothing(make):
    container, pod, privileged = make("0").start(), make("0"), make("0").privileged().start()
    pod.config["annotations"] = {"io.kubernetes.cri.sandbox-name": "trainer"}
    for words, cause in {
        ("attach", pod.start().id, "1"): "the kubelet's to allocate",
        ("detach", pod.id): "the kubelet's to allocate",
        ("detach", privileged.id): "may open every device",
        ("attach", container.id, "1", "9"): "unknown GPU '9'",
        ("detach", container.id, "1"): "has no such GPU",
        ("attach", "nobody", "1"): "no running container is named 'nobody'",
        ("attach", container.id.rpartition("-")[0], "1"): "ambiguous",
    }.items():
        assert cause in refusal(*words)
    assert container.minors() == pod.minors() == [2]


def test_a_paused_container_stays_so(make):
    container = make("0").start()
    container.call("pause", container.id)
    gpuhook("detach", container.id)
    assert container.state()["status"] == "paused"
    container.call("resume", container.id)
    assert container.minors() == []


def test_a_node_that_the_engine_has_granted_goes_with_its_gpu(make):
    container = make("0").with_device("/dev/nvidia3", 195, 3).with_device("/dev/nvidia0", 195, 0)
    gpuhook("attach", container.with_device("/dev/dri/renderD128", 226, 128).start().id, "1")
    gpuhook("detach", container.id, "0", "1")
    assert container.minors() == [0] and container.opens((226, 128)) == [False]
    gpuhook("attach", container.id, "0")
    gpuhook("detach", container.id)
    assert container.minors() == []


def test_one_vendors_all_and_a_gpu_that_was_reserved_since(make, host):
    add_amd(host)
    container = make("0", "1").start()
    gpuhook("attach", container.id, "amd:all")
    host.write("/etc/gpuhook/config.toml", 'reserved_gpus = ["nvidia:0", "nvidia:2"]')
    gpuhook("detach", container.id, "amd:all")
    assert container.minors() == [2, 3] and container.opens((226, 140)) == [False]
    assert "is reserved" in refusal("attach", container.id, "2")
    gpuhook("detach", container.id, "0")
    assert container.minors() == [3]


def test_an_attach_after_a_modules_reload_is_left_alone_by_repair(make, host):
    container = make("0").start()
    old, host.majors["nvidia-uvm"] = host.majors["nvidia-uvm"], 400
    host.publish_majors()
    gpuhook("attach", container.id, "1")
    assert "No grant is lost" in gpuhook("repair").stdout
    assert container.opens("/dev/nvidia-uvm", (400, 0), (old, 0)) == [True, True, False]


def test_a_short_id_names_no_other_cgroup(make):
    container = make()
    container.id = "c"
    del container.config["linux"]["cgroupsPath"]
    gpuhook("attach", container.start().bundle, "0")
    assert container.minors() == [2]

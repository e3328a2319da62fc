"""Faults and load. A GPU start is whole or refused; others always start."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from support.container import GPU_BY_ENV, Refused, is_whole
from support.hosts import DRIVER, MINORS
from support.programs import SHIM, gpuhook, log, run, wait_for

from gpuhook.apply.cgroup.group import MOUNT as CGROUPS
from gpuhook.base import files
from gpuhook.base.linux import bpf
from gpuhook.base.linux.mounts import mounted


def test_an_old_kernel_stops_only_gpu_containers(make):
    for markers in (["0"], []):
        container = make(*markers, env=GPU_BY_ENV)
        entry = container.config["hooks"]["createRuntime"][0]
        entry |= {
            "path": shutil.which("setarch"),
            "args": ["setarch", "--uname-2.6", *entry["args"]],
        }
        assert "too old" in container.refusal() if markers else container.start().minors() == []


def test_broken_settings_never_loosen_the_policy(make, host):
    host.write("/etc/gpuhook/config.toml", 'trust_env = "always"')
    assert make(env=GPU_BY_ENV).start().minors() == [0, 1, 2, 3]
    host.write("/etc/gpuhook/conf.d/strict.toml", 'trust_env = "priviledged"')
    assert make(env=GPU_BY_ENV).start().minors() == []
    assert "strict.toml: trust_env" in log()[-1]["reason"]
    assert "'privileged', 'sys-admin' or 'always'" in make("0").refusal()
    assert make().start().minors() == []


@pytest.mark.parametrize(
    "damage",
    [
        "rm -r $PWD",
        "truncate -s 40 *",
        "for f in *; do echo [] >$f; done",
        "for f in *; do rm $f; mkfifo $f; done",
        "rm -r $PWD; touch $PWD",
    ],
)
def test_a_damaged_cache_costs_only_time(make, host, damage):
    host.write("/etc/gpuhook/config.toml", "debug = false")
    earlier = make("0").start()
    run("sh", "-c", damage, cwd="/run/gpuhook")
    assert is_whole(make("0").start()) and is_whole(earlier)
    gpuhook("status")


def test_full_disks_stop_nothing(make, host):
    host.write("/etc/gpuhook/config.toml", "debug = true")
    Path("/run/gpuhook").mkdir()
    with (
        mounted("full", "/run/gpuhook", "tmpfs", "size=4k,mode=700"),
        mounted("full", "/var/log", "tmpfs", "size=4k"),
    ):
        for folder in ("/run/gpuhook", "/var/log"):
            Path(folder, "filler").write_bytes(bytes(4096))
        assert is_whole(make("0").start())
        assert make(env=GPU_BY_ENV).start().minors() == []
        assert not list(Path("/run/gpuhook").glob("*.tmp"))


def traced(command, *options):
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    return [shutil.which("strace"), "-o", "/dev/null", *options, *command]


def with_traced_hook(container, *options):
    entry = container.config["hooks"]["createRuntime"][0]
    command = traced(entry["args"], *options)
    entry |= {"path": command[0], "args": command}
    return container


STEPS = (
    "renameat,rename,renameat2:1 rename,renameat,renameat2:2 capset:1 open_tree:1 "
    "setns:1 mknodat:2 fsmount:1 move_mount:1 move_mount:5 mount_setattr:1 "
    "symlinkat:12 linkat:1 setns:2 bpf:1 bpf:5 bpf:6 bpf:7"
)


@pytest.mark.parametrize("fault", ["signal=KILL", "error=ENOMEM"])
def test_a_hook_that_dies_at_any_step_leaves_the_next_start_clean(make, fault):
    container = make("0")
    clean = json.dumps(container.config)
    refused = 0
    for step in STEPS.split():
        calls, when = step.split(":")
        calls = ",".join(f"?{call}" for call in calls.split(","))
        container.config, logged = json.loads(clean), len(log())
        try:
            assert is_whole(
                with_traced_hook(container, "-e", f"inject={calls}:{fault}:when={when}").start()
            ), step
        except Refused as error:
            refused += 1
            if "ENOMEM" in fault:  # in one line that names the cause, and in the log
                assert "Traceback" not in str(error) and len(log()) > logged, step
                assert "Cannot allocate memory" in log()[-1]["reason"], step
            else:
                assert "signal: killed" in str(error), step
        container.delete()
        container.config = json.loads(clean)
        assert is_whole(container.start()), step
        container.delete()
    assert refused >= 12


@pytest.mark.parametrize(
    "calls", ["?chown,?fchownat", "?chmod,?fchmodat", "?rename,?renameat,?renameat2", "write"]
)
def test_a_killed_shim_leaves_config_json_whole(make, calls):
    make("0").start()
    container = make("0", stage=None, runtime=[SHIM]).write_config()
    command = traced(
        [SHIM, "create", "-b", container.bundle, container.id], "-e", f"inject={calls}:signal=KILL"
    )
    assert run(*command, check=False).returncode == -signal.SIGKILL
    assert json.loads((container.bundle / "config.json").read_text()) == container.config
    assert is_whole(container.start())


def test_a_driver_that_goes_in_mid_start(make, host):
    make("0").start()
    container = with_traced_hook(make("0"), "-e", "inject=open_tree:delay_enter=1500000:when=3")
    with subprocess.Popen(["sh", "-c", f"sleep 1; rm -r {DRIVER}"]):
        assert "vanished while the container was starting" in container.refusal()
    host.install_driver()
    assert is_whole(make("0").start())


def test_a_hung_driver_is_refused_at_the_deadline(make, host):
    version = host.path("/proc/driver/nvidia/version")
    version.unlink()
    os.mkfifo(version)
    assert make(env=GPU_BY_ENV).start().minors() == []
    assert "gave up after 25 seconds" in make("0").refusal()


def is_loaded(program):
    with suppress(FileNotFoundError):
        os.close(bpf.prog_get_fd_by_id(program))
        return True


def test_many_starts_at_once_from_a_cold_cache(make, host, nvml):
    """GPUHOOK_LOAD=1000 runs the full round."""
    host.write("/etc/gpuhook/config.toml", "debug = false")
    env = [*GPU_BY_ENV, "NVIDIA_REQUIRE_CUDA=cuda>=12.4"]

    def traces():
        cgroups = list(Path(CGROUPS).glob(f"gpuhook-test-{os.getpid()}-*"))
        return Path("/proc/self/mountinfo").read_text(), cgroups, len(os.listdir("/proc/self/fd"))

    def start(number):
        index = number % 6
        through = {"stage": None, "runtime": [SHIM]} if number % 5 == 0 else {}
        container = make(*[str(index)] * (index < 4), env=env, **through)
        with container.cleanup:
            container.start()
            assert container.minors(4) == MINORS[index : index + 1]
            assert (container.dlopen("libcuda.so.1") != "missing") == (index < 4)
            with files.Descriptor(os.open(f"{CGROUPS}/{container.id}", os.O_RDONLY)) as group:
                filters.extend(bpf.prog_query(group))
            if number % 2:
                container.call("kill", container.id, "KILL")

    before, filters = traces(), []
    count = int(os.environ.get("GPUHOOK_LOAD", 96))
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(start, range(count)))
    assert traces() == before and len(log()) == count and len(nvml.calls()) == 1
    assert len(list(Path("/run/gpuhook").glob("container-*"))) <= 64
    gpuhook("status")
    assert {path.name.split(".")[0] for path in Path("/run/gpuhook").iterdir()} == {
        "driver",
        "gpus",
        "settings",
        "nvml-cuda",
    }
    assert len(filters) == count
    wait_for(lambda: not any(map(is_loaded, filters)), 60)  # the kernel frees them in its own time

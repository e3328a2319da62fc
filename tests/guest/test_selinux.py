"""SELinux, enforcing from boot, with every boolean at its default."""

import json
from pathlib import Path

import pytest
from support.container import verdicts
from support.hosts import DRIVER
from support.programs import gpuhook, log, run, wait_for

NODES = "/dev/nvidia2 /dev/nvidiactl /dev/nvidia-uvm /dev/gdrdrv /dev/dri/renderD128"


@pytest.fixture(scope="module")
def packaged_driver(host):
    """Installed on the host, with the labels that the policy gives it."""
    run(
        "sh", "-c", f"tar -C {DRIVER} -c usr etc | tar -C / -x --no-overwrite-dir && rm -r {DRIVER}"
    )
    run("restorecon", "-R", "/etc/vulkan", "/usr/share/glvnd")
    run(
        "sh",
        "-c",
        "restorecon /usr/lib/*/lib*[nc][vu]* /usr/bin/nvidia-smi",
    )
    run("chcon", "-t", "proc_t", "-R", host.path("/proc"))
    run("chcon", "-t", "var_run_t", "/run/nvidia")
    run("chcon", "-t", "sysfs_t", "-R", host.path("/sys"))
    return "ls -Z /usr/lib/*/lib*[nc][vu]* /usr/bin/nvidia-smi"


@pytest.fixture(scope="module")
def our_module():
    run("sh", "-c", "cp /payload/policy/* /etc/selinux/default/policy/ && load_policy")


@pytest.fixture(params=["unconfined", "confined"])
def engine(request):
    """RHEL's policy leaves engines unconfined. Debian's confines those that systemd starts."""
    run("sysctl", "kernel.printk_ratelimit=0")
    run("dmesg", "--clear")
    run("chcon", "--reference=/usr/bin/crun", "/opt/newer/usr/bin/crun", "/usr/bin/gpuhook-runc")
    prefix = []
    if request.param == "confined":
        request.getfixturevalue("our_module")
        run(
            "sh",
            "-c",
            "rm -rf /run/gpuhook /var/log/gpuhook.log /dev/shm/libpod_lock /run/lock/netavark.lock",
        )
        run(
            "sh",
            "-c",
            "restorecon -R /var/lib/containers /run/containers /run/libpod; restorecon -R "
            "/run/crun /run/runc",
            check=False,
        )
        prefix = ["systemd-run", "--wait", "--collect", "-p", "KillMode=none"]

    def engine(*command):
        result = run(*prefix, *command, check=False)
        print(
            run(
                "sh", "-c", "dmesg | grep avc | cut -d: -f4- | sort -u; journalctl -n 9 -o cat"
            ).stdout
        )
        assert result.returncode == 0, result.stderr

    engine.confined = bool(prefix)
    return engine


def test_it_is_enforcing():
    assert Path("/sys/fs/selinux/enforce").read_text() == "1"
    for boolean in Path("/sys/fs/selinux/booleans").glob("container_use_*devices"):
        assert "dri" in boolean.name or boolean.read_text() == "0 0"


def test_verify_runs_confined_and_doctor_agrees(packaged_driver):
    said = gpuhook("verify", check=False, timeout=1200).stdout
    assert " 0 failed" in said and ":container_t:" in said, said[:2000]
    found = json.loads(gpuhook("doctor", "--json", check=False).stdout)["findings"]
    assert [f["verdict"] for f in found if f["check"] == "selinux"] == ["ok"], found


@pytest.mark.parametrize(
    "options",
    [
        "--runtime=crun run",
        "--runtime=runc run",
        "--runtime=/opt/newer/usr/bin/crun run",
        "--runtime=/usr/bin/gpuhook-runc run",
        "--runtime=crun run --uidmap=0:1000000:65536",
    ],
)
def test_a_confined_process_uses_its_gpu(packaged_driver, archive, engine, options):
    if "uidmap" in options and engine.confined:
        pytest.skip("Debian's policy does not let a confined podman set up a user namespace")
    labels = run("sh", "-c", packaged_driver).stdout
    script = "until test -e /tmp/go; do sleep 1; done; { cat /proc/self/attr/current; echo; "
    script += f"probe dlopen libcuda.so.1; nvidia-smi; probe open {NODES}; }} >/tmp/out 2>&1; "
    script += "mv /tmp/out /tmp/done; sleep 999"
    command = ["podman", *options.split(), "-d", "--name=c", "--network=none", "--user=1000"]
    command += ["--cap-drop=all", "--volume=/dev/null:/var/run/nvidia-container-devices/0"]
    command += ["--env=NVIDIA_GDRCOPY=enabled", "--env=NVIDIA_DRIVER_CAPABILITIES=all"]
    try:
        engine(*command, "localhost/cuda:1", "sh", "-c", script)
        run("systemctl", "daemon-reload")
        run("systemd-run", "--quiet", "--scope", "--slice=machine.slice", "true")
        (entry,) = json.loads(gpuhook("status", "--json").stdout)["containers"]
        assert log()[-1]["container"] == entry["container"]
        inside = Path(f"/proc/{entry['pid']}/root/tmp")
        (inside / "go").touch()
        wait_for((inside / "done").exists)
        context, library, smi, *opened = (inside / "done").read_text().splitlines()
        assert ":container_t:" in context and library.startswith("/usr/lib/gpuhook/")
        assert "nvidia2" in smi and verdicts(" ".join(opened)) == [True] * 5
    finally:
        run("podman", "rm", "-f", "-t0", "c", check=False)
    assert run("sh", "-c", packaged_driver).stdout == labels

"""SELinux, enforcing from boot, with every boolean at its default."""

import json
from pathlib import Path

import pytest

from harness import DRIVER, gpuhook, log, run, verdicts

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
        "restorecon /usr/lib/*/lib*{nv,cuda}* /usr/bin/nvidia-smi".replace("{nv,cuda}", "[nc][vu]"),
    )
    run("chcon", "-t", "proc_t", "-R", host.path("/proc"))
    run("chcon", "-t", "sysfs_t", "-R", host.path("/sys"))
    return "ls -Z /usr/lib/*/lib*[nc][vu]* /usr/bin/nvidia-smi"


@pytest.fixture(autouse=True)
def denials():
    yield
    print(run("sh", "-c", "dmesg -c | grep avc | cut -d: -f3- | sort -u", check=False).stdout)


def test_it_is_enforcing():
    assert Path("/sys/fs/selinux/enforce").read_text() == "1"
    for boolean in Path("/sys/fs/selinux/booleans").glob("container_use_*devices"):
        assert "dri" in boolean.name or boolean.read_text() == "0 0"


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
def test_a_confined_process_uses_its_gpu(packaged_driver, archive, options):
    run("chcon", "--reference=/usr/bin/crun", "/opt/newer/usr/bin/crun")
    labels = run("sh", "-c", packaged_driver).stdout
    command = ["podman", *options.split(), "-d", "--network=none", "--user=1000", "--cap-drop=all"]
    command += ["--volume=/dev/null:/var/run/nvidia-container-devices/0"]
    command += ["--env=NVIDIA_GDRCOPY=enabled", "--env=NVIDIA_DRIVER_CAPABILITIES=all"]
    container = run(*command, "localhost/cuda:1").stdout.strip()
    try:
        run("systemctl", "daemon-reload")
        run("systemd-run", "--quiet", "--scope", "--slice=machine.slice", "true")
        script = f"cat /proc/self/attr/current; echo; probe dlopen libcuda.so.1; nvidia-smi; probe open {NODES}"
        context, library, smi, *opened = run(
            "podman", "exec", container, "sh", "-c", script
        ).stdout.splitlines()
        assert ":container_t:" in context and library.startswith("/usr/lib/gpuhook/")
        assert "nvidia2" in smi and verdicts(" ".join(opened)) == [True] * 5
        assert log()[-1]["container"] == container
        assert [
            entry["container"]
            for entry in json.loads(gpuhook("status", "--json").stdout)["containers"]
        ] == [container]
    finally:
        run("podman", "rm", "-f", "-t0", container)
    assert run("sh", "-c", packaged_driver).stdout == labels

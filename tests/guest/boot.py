"""Run the tests in this folder inside QEMU guests: systemd, SELinux, sysctls and the packages.

usage: boot.py [v2|v1|252|selinux|driver|rhel ...] [-- ARGUMENTS OF PYTEST]

GPUHOOK_GDRCOPY=/folder (with gdrdrv.ko and libgdrapi.so.2) adds GDRCopy to the driver's.
GPUHOOK_RHEL_POLICY=/folder and GPUHOOK_CRIO=/path/to/crio are what `rhel` needs.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import guests
from support.packages import dist
from support.programs import PROJECT
from support.real_files import CACHE

DEADLINE_SECONDS = 2400
V1 = "systemd.unified_cgroup_hierarchy=0 systemd.legacy_systemd_cgroup_controller=1"
HARDENED = "sysctl.net.core.bpf_jit_harden=2 sysctl.kernel.kptr_restrict=2"
# Name: kernel, its arguments, and the tests. The slowest come first, so that all cores end alike.
GUESTS = {
    "rhel": ("6.12", "security=selinux", "test_rhel.py"),
    "v2": ("6.12", f"selinux=0 {HARDENED}", "test_lasting.py test_engines.py test_package.py"),
    "252": ("6.1", "selinux=0", "test_lasting.py"),
    "v1": ("6.1", f"selinux=0 {V1} SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1", "test_lasting.py"),
    "driver": ("6.12", "selinux=0", "test_real_module.py"),
    "selinux": ("6.12", f"security=selinux enforcing=1 {HARDENED}", "test_selinux.py"),
}
DECOYS = 3
RUN = """set -e
stty -F /dev/ttyS1 -onlcr
if command -v rpm >/dev/null; then
    rpm --install --nodeps /payload/dist/gpuhook-[0-9]*.rpm 2>/dev/null
else
    dpkg --install /payload/dist/gpuhook_*.deb >/dev/null
fi
if [ -e /sys/fs/selinux/enforce ]; then restorecon -R /usr/lib64 /usr/libexec /etc/gpuhook; fi
mkdir /opt/lib
(cd /usr/lib64/gpuhook/*/lib/python*/site-packages && cp -a gpuhook prctl.py _prctl.so /opt/lib)
modprobe overlay
echo >/proc/sys/kernel/modprobe # else each open() of a node without a driver runs it
export PYTHONPATH=/opt/lib:/payload/tests GPUHOOK_BIN=/usr/bin HOME=/root
cd /payload/tests/guest
"""


def gather_payload(payload):
    shutil.copytree(dist(), payload / "dist", ignore=shutil.ignore_patterns("*.tar*"))
    shutil.copytree(guests.policy() / "policy", payload / "policy")
    for name in ("tests", "benchmarks"):
        shutil.copytree(
            PROJECT / name, payload / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    (payload / "tests/conftest.py").unlink()  # the guest's own takes its place
    shutil.copytree(guests.python(), payload / "python", symlinks=True)
    (payload / "bin").mkdir()
    if not guests.lack_of_rhel():
        for path in (*dist().glob("*.oci.tar"), *dist("check", name="check").glob("*.check")):
            shutil.copy(path, payload / "bin")
    if gdrcopy := os.environ.get("GPUHOOK_GDRCOPY"):
        for name in ("gdrdrv.ko", "libgdrapi.so.2"):
            shutil.copy(Path(gdrcopy, name), payload / "bin")


def boot(name, disk, cores):
    """Relay what the guest prints, and return its script's exit status."""
    kernel, arguments, _ = GUESTS[name]
    folder = guests.older_image() if name == "252" else guests.image()
    vmlinuz = max((folder / "root/boot").glob(f"vmlinuz-{kernel}.*"))
    root = {"driver": guests.driver_image, "rhel": guests.rhel_image}.get(name, lambda: folder)()
    command = guests.qemu(name, vmlinuz, arguments, [root / "root.img", disk], cores)
    command += ["-nic", "none", "-no-reboot"]
    for number in range(DECOYS if name == "driver" else 0):
        command += ["-object", f"memory-backend-ram,id=gpu{number},size=64M"]
        command += ["-device", f"ivshmem-plain,memdev=gpu{number}"]
    began = time.monotonic()
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, errors="replace"
    ) as qemu:
        watchdog = threading.Timer(DEADLINE_SECONDS, qemu.kill)
        watchdog.start()
        try:
            for line in qemu.stdout:
                if line.startswith("@exit "):
                    print(f"[{name}] took {time.monotonic() - began:.0f} s", flush=True)
                    return int(line.split()[1])
                if line.strip():
                    print(f"[{name}] {line.rstrip()}", flush=True)
        finally:
            watchdog.cancel()
            qemu.kill()
    print(f"[{name}] ended without a result; see {guests.console(name)}")
    return 1


def run_scripts(scripts, extras=(), cores=1):
    """Boot a guest for each name in `scripts`, and run that shell script in it."""
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        payload = Path(work, "payload")
        payload.mkdir()
        gather_payload(payload)
        for extra in extras:
            shutil.copytree(extra, payload / "extra", symlinks=True)
        for name, script in scripts.items():
            guests.write_disk(payload, f"{RUN}{script}\n", f"{work}/{name}.img")
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            statuses = pool.map(lambda name: boot(name, f"{work}/{name}.img", cores), scripts)
            return max(statuses, default=0)


def main():
    words = sys.argv[1:] + ["--"]
    names, options = words[: words.index("--")], words[words.index("--") + 1 : -1]
    if reason := guests.lack():
        print(f"Skipped: {reason}.")
        return 0
    names = names or list(GUESTS)
    if "rhel" in names and (reason := guests.lack_of_rhel()):
        print(f"[rhel] skipped: {reason}.")
        names.remove("rhel")
    pytest = (
        f"{guests.PYTHON} -m pytest -v --tb=short --no-summary --color=no {shlex.join(options)}"
    )
    return run_scripts({name: f"{pytest} {GUESTS[name][2]}" for name in names})


if __name__ == "__main__":
    sys.exit(main())

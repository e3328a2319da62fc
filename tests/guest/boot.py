"""Run the tests in this folder inside QEMU guests: systemd, SELinux, sysctls, packages, a kubelet.

usage: boot.py [v2|v1|252|selinux|cluster|driver ...] [-- ARGUMENTS OF PYTEST]

GPUHOOK_CRIO=/path/to/crio (with pinns beside it) adds CRI-O to the cluster tests.
GPUHOOK_GDRCOPY=/folder (with gdrdrv.ko and libgdrapi.so.2) adds GDRCopy to the driver's.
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

from support.packages import dist
from support.real_files import CACHE, built

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parents[1]
DEADLINE_SECONDS = 2400
V1 = "systemd.unified_cgroup_hierarchy=0 systemd.legacy_systemd_cgroup_controller=1"
HARDENED = "sysctl.net.core.bpf_jit_harden=2 sysctl.kernel.kptr_restrict=2"
# Name: kernel, its arguments, and the tests.
GUESTS = {
    "v2": ("6.12", f"selinux=0 {HARDENED}", "test_lasting.py test_engines.py"),
    "cluster": ("6.12", "selinux=0", "test_cluster.py test_package.py"),
    "252": ("6.1", "selinux=0", "test_lasting.py"),
    "v1": ("6.1", f"selinux=0 {V1} SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1", "test_lasting.py"),
    "selinux": ("6.12", f"security=selinux enforcing=1 {HARDENED}", "test_selinux.py"),
    "driver": ("6.12", "selinux=0", "test_real_module.py"),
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
cp -a /usr/lib64/gpuhook/*/lib/python*/site-packages/gpuhook /opt/lib
modprobe overlay
echo >/proc/sys/kernel/modprobe # else each open() of a node without a driver runs it
export PYTHONPATH=/opt/lib:/payload/tests GPUHOOK_BIN=/usr/bin HOME=/root
cd /payload/tests/guest
"""
# In the guest's tree, at this machine's speed: the SELinux policy with our module in it.
BUILD_POLICY = """set -e
mkdir "$0/upper" "$0/work" "$0/root"
mount -t overlay overlay -o "lowerdir=$1/root,upperdir=$0/upper,workdir=$0/work" "$0/root"
cp "$2" "$0/root/gpuhook.cil"
chroot "$0/root" semodule -n -i /gpuhook.cil
cp -r "$0/root/etc/selinux/default/policy" "$0"
"""


def in_private_mounts(*command):
    subprocess.run(["unshare", "--mount", *command], check=True)


def image():
    recipe = HERE / "build-image"
    return built("guest", [recipe], lambda folder: in_private_mounts(recipe, folder))


def older_image():
    recipe = HERE / "build-older-image"
    recipes = [HERE / "build-image", recipe]
    return built("older-guest", recipes, lambda folder: in_private_mounts(recipe, folder, image()))


def driver_image():
    recipe = HERE / "build-driver-image"
    recipes = [HERE / "build-image", recipe, HERE / "decoy/decoy.c"]
    return built("driver-guest", recipes, lambda folder: in_private_mounts(recipe, folder, image()))


def policy():
    module = PROJECT / "packaging/gpuhook.cil"
    recipes = [HERE / "build-image", module]
    return built(
        "policy",
        recipes,
        lambda to: in_private_mounts("sh", "-c", BUILD_POLICY, to, image(), module),
    )


def gather_payload(payload):
    shutil.copytree(dist(), payload / "dist", ignore=shutil.ignore_patterns("*.tar*"))
    shutil.copytree(policy() / "policy", payload / "policy")
    for name in ("tests", "benchmarks"):
        shutil.copytree(
            PROJECT / name, payload / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    (payload / "tests/conftest.py").unlink()  # the guest's own takes its place
    (payload / "bin").mkdir()
    kubelet = CACHE / "kubernetes/bin/kubelet"
    if not kubelet.exists() and shutil.which("micromamba"):
        create = ["micromamba", "create", "-qy", "-p", kubelet.parents[1], "-c", "conda-forge"]
        subprocess.run([*create, "kubernetes-node=1.34"], check=True, stdout=subprocess.DEVNULL)
    programs = [kubelet] if kubelet.exists() else []
    if crio := os.environ.get("GPUHOOK_CRIO"):
        programs += [Path(crio), Path(crio).with_name("pinns")]
    if gdrcopy := os.environ.get("GPUHOOK_GDRCOPY"):
        programs += [Path(gdrcopy, "gdrdrv.ko"), Path(gdrcopy, "libgdrapi.so.2")]
    for program in programs:
        shutil.copy(program, payload / "bin")


def boot(name, folder, disk, cores):
    """Relay what the guest prints, and return its script's exit status."""
    kernel, arguments, _ = GUESTS[name]
    folder = older_image() if name == "252" else folder
    vmlinuz = max((folder / "root/boot").glob(f"vmlinuz-{kernel}.*"))
    console = CACHE / f"console-{name}.log"
    common = "root=/dev/vda rw console=ttyS0 quiet mitigations=off"
    root = driver_image() if name == "driver" else folder
    command = [
        *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem"),
        *("-smp", str(cores), "-m", "4096"),
        *("-nodefaults", "-display", "none", "-nic", "none", "-no-reboot", "-snapshot"),
        *("-kernel", vmlinuz, "-initrd", str(vmlinuz).replace("vmlinuz", "initrd.img")),
        *("-append", f"{common} {arguments}", "-device", "virtio-rng-pci"),
        *("-drive", f"file={root}/root.img,format=raw,if=virtio"),
        *("-drive", f"file={disk},format=raw,if=virtio"),
        *("-serial", f"file:{console}", "-serial", "stdio"),
    ]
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
    print(f"[{name}] ended without a result; see {console}")
    return 1


def run_scripts(scripts, extras=()):
    """Boot a guest for each name in `scripts`, and run that shell script in it."""
    folder = image()
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        payload = Path(work, "payload")
        payload.mkdir()
        gather_payload(payload)
        for extra in extras:
            shutil.copytree(extra, payload / "extra", symlinks=True)
        for name, script in scripts.items():
            (payload / "run").write_text(RUN + script + "\n")
            subprocess.run(
                ["mke2fs", "-q", "-t", "ext4", "-d", payload, f"{work}/{name}.img", "2G"],
                check=True,
                stdout=subprocess.DEVNULL,
            )
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            cores = {
                name: 2 if name == "cluster" else 1 for name in scripts
            }  # the CPU manager needs two
            return max(pool.map(lambda n: boot(n, folder, f"{work}/{n}.img", cores[n]), scripts))


def main():
    words = sys.argv[1:] + ["--"]
    names, options = words[: words.index("--")], words[words.index("--") + 1 : -1]
    if os.uname().machine != "x86_64" or not shutil.which("mmdebstrap"):
        print("Skipped: the guest is built with Debian's mmdebstrap, on x86-64.")
        return 0
    pytest = f"python3 -m pytest -v --tb=short --no-summary --color=no {shlex.join(options)}"
    return run_scripts({name: f"{pytest} {GUESTS[name][2]}" for name in names or GUESTS})


if __name__ == "__main__":
    sys.exit(main())

"""QEMU guests: their cached images, and the command that boots one."""

import os
import shutil
import subprocess
from pathlib import Path

from .programs import PROJECT, TESTS, run
from .real_files import CACHE, built

PYTHON = "/payload/python/bin/python3"
HERE = TESTS / "guest"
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


def lack_of_rhel():
    if not {"GPUHOOK_RHEL_POLICY", "GPUHOOK_CRIO"} <= os.environ.keys():
        return "set GPUHOOK_RHEL_POLICY to a ready-built policy of RHEL's, and GPUHOOK_CRIO"
    return ""


def rhel_image():
    recipe = HERE / "build-rhel-image"
    folder, crio = (Path(os.environ[f"GPUHOOK_{n}"]).resolve() for n in ("RHEL_POLICY", "CRIO"))
    recipes = [HERE / "build-image", recipe, crio, *sorted(folder.glob("policy/*"))]
    return built(
        "rhel-guest", recipes, lambda to: in_private_mounts(recipe, to, image(), folder, crio)
    )


def policy():
    module = PROJECT / "packaging/gpuhook.cil"
    recipes = [HERE / "build-image", module]
    return built(
        "policy",
        recipes,
        lambda to: in_private_mounts("sh", "-c", BUILD_POLICY, to, image(), module),
    )


def python():
    """One that runs from any folder, with pytest. The guests' own are older."""

    def build(folder):
        packages = ["-c", "conda-forge", "--always-copy", "python=3.15"]
        run("micromamba", "create", "-qy", *packages, "-p", folder / "env", timeout=900)
        install = [PROJECT / ".tools/bin/uv", "pip", "install", "--compile-bytecode"]
        run(*install, f"--python={folder}/env/bin/python3", "pytest", "grpcio", timeout=900)

    return built("guest-python", [], build) / "env"


def lack():
    """Why this machine can have no guest, if so."""
    if os.uname().machine != "x86_64" or not (
        shutil.which("mmdebstrap") and shutil.which("micromamba")
    ):
        return "the guest is built with Debian's mmdebstrap and with micromamba, on x86-64"
    return ""


def write_disk(payload, script, path):
    """At each boot the guest mounts it at /payload, and runs `script`."""
    (payload / "run").write_text(script)
    command = ["mke2fs", "-q", "-t", "ext4", "-d", payload, path, "2G"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def console(name):
    return CACHE / f"console-{name}.log"


def qemu(name, vmlinuz, arguments, disks, cores):
    """What the script prints comes out on standard output."""
    # QEMU translates code anew for each address at which it runs, so addresses are not random.
    common = "root=/dev/vda rw console=ttyS0 quiet mitigations=off norandmaps"
    return [
        *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem"),
        *("-smp", str(cores), "-m", "4096", "-nodefaults", "-display", "none", "-snapshot"),
        *("-kernel", vmlinuz, "-initrd", str(vmlinuz).replace("vmlinuz", "initrd.img")),
        *("-append", f"{common} {arguments}", "-device", "virtio-rng-pci"),
        *(word for disk in disks for word in ("-drive", f"file={disk},format=raw,if=virtio")),
        *("-serial", f"file:{console(name)}", "-serial", "stdio"),
    ]

"""The root file system of the tests' containers."""

import shutil
from pathlib import Path

from gpuhook.base.programs import SYSTEM_PATH
from gpuhook.diagnose import containers
from gpuhook.diagnose.verify.sandbox import GLIBC_PARTS

from .programs import TESTS, run


def compile_c(source, output, *flags):
    run("gcc", "-o", output, source, *flags, "-ldl")
    return Path(output)


def build_image(rootfs):
    """A Debian-style image: this machine's glibc and ldconfig, busybox and the probe."""
    for folder in (
        "usr/bin",
        "usr/sbin",
        "usr/lib",
        "usr/lib64",
        "usr/local/bin",
        "etc",
        "tmp",
        "run",
        "var",
        "probe",
    ):
        (rootfs / folder).mkdir(parents=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (rootfs / name).symlink_to(f"usr/{name}")
    (rootfs / "var/run").symlink_to("/run")
    (rootfs / "tmp").chmod(0o1777)
    probe = compile_c(TESTS / "support/c/probe.c", rootfs.parent / "probe")
    containers.copy_program(probe, rootfs, "/usr/bin/probe")
    containers.copy_program(shutil.which("busybox"), rootfs, "/usr/bin/busybox")
    (libc,) = rootfs.rglob("libc.so.6")
    for name in GLIBC_PARTS:
        shutil.copy(Path("/", libc.relative_to(rootfs)).with_name(name), libc.parent)
    ldconfig = shutil.which("ldconfig.real", path=SYSTEM_PATH) or shutil.which(
        "ldconfig", path=SYSTEM_PATH
    )
    containers.copy_program(ldconfig, rootfs, "/usr/sbin/ldconfig")
    for applet in set(run("busybox", "--list").stdout.split()) - {"busybox"}:
        (rootfs / "usr/bin" / applet).symlink_to("busybox")
    (rootfs / "etc/ld.so.conf.d").mkdir()
    (rootfs / "etc/ld.so.conf").write_text("include /etc/ld.so.conf.d/*.conf\n")
    (rootfs / "etc/ld.so.conf.d/libc.conf").write_text("/usr/local/lib\n")
    (rootfs / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\n")
    run(ldconfig, "-r", rootfs)
    return rootfs


def put(rootfs, path, content):
    file = rootfs / path.lstrip("/")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return file


def snapshot(folder):
    """All that could show that someone wrote below `folder`."""
    return {
        str(p): (p.lstat().st_mode, p.lstat().st_ctime_ns) for p in [folder, *folder.rglob("*")]
    }

"""The debs. They are written here and not by dpkg-deb, which would put all links last: on a first
install, the hooks.d file would then name a link that is not there yet."""

import email.utils
import gzip
import hashlib

import system
from common import GLIBC, GO_ARCH, NOW, PACKAGING, VERSION, write_tar
from common import write as put

MAINTAINER = "The gpuhook developers <nobody@gpuhook.invalid>"
MAIN = """Recommends: crun | runc
Description: gives containers exactly the GPUs they were allocated
 An OCI hook and runc shim that injects device nodes, cgroup rules and driver
 files for NVIDIA, AMD and Intel GPUs. CRI-O and podman find it by themselves.
 Environment variables select GPUs for privileged containers only.
"""
SINGLE_TENANT = """Conflicts: nvidia-container-toolkit
Description: settings for gpuhook on hosts with one tenant
 Lets any container select GPUs by NVIDIA_VISIBLE_DEVICES. For hosts such as
 Amazon ECS instances, and never for a shared cluster.
"""
TOOLKIT_NAMES = """Conflicts: nvidia-container-toolkit, nvidia-container-toolkit-base
Description: gpuhook under the names of NVIDIA's Container Toolkit
 For engines, CDI specs and scripts that call nvidia-container-runtime, its
 hook, nvidia-cdi-hook or nvidia-ctk. Who gets which GPU stays as gpuhook's
 settings have it.
"""
# The single-tenant package has that link too, and dpkg lets only one own it.
DIVERT = f"dpkg-divert --package gpuhook-toolkit-names --quiet --rename %s /{system.DOCKERS_HOOK}"
KEEP_NAME = (PACKAGING / "scripts/dockers-hook.sh").read_text()
DIVERSION = {
    "preinst": f"{DIVERT % '--add'}\n",
    "postrm": f"""if [ "$1" = remove ] || [ "$1" = abort-install ] || [ "$1" = disappear ]; then
    {DIVERT % "--remove"}
fi
{KEEP_NAME}""",
}
# dpkg removes the old version's files right after its postrm, and containers may still need them.
POSTRM = """if [ "$1" = upgrade ]; then sleep 5; fi
if [ "$1" = remove ] && [ -d /run/systemd/system ]; then systemctl daemon-reload || :; fi
"""
# dpkg keeps a conffile until a purge, and this one would go on trusting every container.
PUT_ASIDE = f"""file=/{system.SINGLE_TENANT_SETTINGS}
if [ "$1" = remove ] && [ -e $file ]; then mv $file $file.removed; fi
if [ "$1" = purge ]; then rm -f $file.removed; fi
"""
TAKE_BACK = f"""file=/{system.SINGLE_TENANT_SETTINGS}
if [ "$1" = install ] && [ -e $file.removed ]; then mv $file.removed $file; fi
"""


def write(build):
    version = f"{VERSION}-{build.release}"
    main, single = build.work / "deb/gpuhook", build.work / "deb/gpuhook-single-tenant"
    system.install(build.folder, main, version)
    system.install_single_tenant(build.folder, single)
    installed, removing = (
        (PACKAGING / f"scripts/{name}.sh").read_text() for name in ("installed", "removing")
    )
    scripts = {"postinst": installed, "prerm": f'[ "$1" = remove ] || exit 0\n{removing}'}
    fields = f"Depends: libc6 (>= {GLIBC[0]}.{GLIBC[1]})\n{MAIN}"
    first = _wrap(build, main, GO_ARCH[build.arch], fields, scripts | {"postrm": POSTRM})
    fields = f"Depends: gpuhook (= {version})\n{SINGLE_TENANT}"
    second = _wrap(
        build, single, "all", fields, {"preinst": TAKE_BACK, "postrm": PUT_ASIDE + KEEP_NAME}
    )
    system.install_toolkit_names(names := build.work / "deb/gpuhook-toolkit-names")
    fields = f"Depends: gpuhook (= {version})\n{TOOLKIT_NAMES}"
    return [first, second, _wrap(build, names, "all", fields, DIVERSION)]


def _wrap(build, root, arch, fields, scripts):
    name, version = root.name, f"{VERSION}-{build.release}"
    _add_debians_documents(build, root, version)
    files = [path for path in sorted(root.rglob("*")) if path.is_file() and not path.is_symlink()]
    sums = {path.relative_to(root): hashlib.md5(path.read_bytes()).hexdigest() for path in files}
    size = sum(path.stat().st_size for path in files) >> 10
    control = root.with_suffix(".control")
    head = f"Package: {name}\nSource: gpuhook\nVersion: {version}\nArchitecture: {arch}\n"
    head += (
        f"Maintainer: {MAINTAINER}\nInstalled-Size: {size}\nSection: admin\nPriority: optional\n"
    )
    put(control / "control", head + fields)
    if conffiles := "".join(f"/{path}\n" for path in sums if path.parts[0] == "etc"):
        put(control / "conffiles", conffiles)
    put(control / "md5sums", "".join(f"{v}  {p}\n" for p, v in sums.items() if p.parts[0] != "etc"))
    for script, text in scripts.items():
        put(control / script, f"#!/bin/sh\nset -e\n{text}", 0o755)
    members = {"debian-binary": b"2.0\n"}
    for member, folder in {"control.tar.xz": control, "data.tar.xz": root}.items():
        members[member] = write_tar(
            root.parent / member, "w:xz", folder, ".", preset=2
        ).read_bytes()
    archive = b"!<arch>\n"
    for member, data in members.items():
        header = f"{member:<16}{NOW:<12}{0:<6}{0:<6}{100644:<8}{len(data):<10}`\n"
        archive += header.encode() + data + b"\n" * (len(data) % 2)
    put(path := build.output / f"{name}_{version}_{arch}.deb", archive)
    return path


def _add_debians_documents(build, root, version):
    folder = root / "usr/share/doc" / root.name
    others = "\nThe bundled components and their licences are in /usr/share/licenses/gpuhook.\n"
    put(folder / "copyright", (build.folder / "share/licenses/LICENSE").read_text() + others)
    entry = f"gpuhook ({version}) stable; urgency=medium\n\n  * See CHANGELOG.md.\n\n"
    entry += f" -- {MAINTAINER}  {email.utils.formatdate(NOW).replace('-0000', '+0000')}\n"
    put(folder / "changelog.Debian.gz", gzip.compress(entry.encode(), 9, mtime=0))
    overrides = (PACKAGING / "lintian-overrides").read_text().split("\n\n")
    ours = [part.strip() for part in overrides if f"\n{root.name}: " in part]
    put(root / "usr/share/lintian/overrides" / root.name, "\n\n".join(ours) + "\n")

"""What scripts/package makes, judged by the tools of those who receive it."""

import json
import os
import sys
import tarfile

import pytest
from support.images import compile_c
from support.packages import dist, need, one
from support.programs import PROJECT, TESTS, run

from gpuhook import __version__

NAME = f"gpuhook-{__version__}-linux-{os.uname().machine}"
DEBIANS_OWN = ("copyright", "changelog.Debian.gz", "overrides/gpuhook")


def test_the_tarball_is_small_whole_and_roots(tmp_path):
    path = dist() / f"{NAME}.tar.gz"
    assert path.stat().st_size <= 30 << 20
    with tarfile.open(path) as archive:
        members = archive.getmembers()
    names = {member.name for member in members}
    assert {name.split("/")[0] for name in names} == {NAME}
    assert all(m.uid == m.gid == 0 and not m.mode & 0o022 for m in members)
    compiled = {n.replace("__pycache__/", "").split(".cpython")[0] for n in names if ".pyc" in n}
    assert {name[:-3] for name in names if name.endswith(".py")} == compiled


def test_each_component_is_listed_with_its_licence(tmp_path):
    run("tar", "-C", tmp_path, "-xf", dist() / f"{NAME}.tar.gz")
    folder = tmp_path / NAME / "share/licenses"
    rows = [line.split("\t") for line in (folder / "COMPONENTS").read_text().splitlines()[1:]]
    listed = {(name.lower().replace("-", "_"), version) for name, version, *_ in rows}
    installed = {tuple(p.stem.lower().split("-")) for p in tmp_path.rglob("*.dist-info")}
    python = run(tmp_path / NAME / "python/bin/python3", "-V").stdout.split()[1]
    assert len(installed) > 5 and installed | {("python", python)} <= listed
    assert ["python-prctl", "1.8.1", "GPL-3.0-only"] in [row[:3] for row in rows]
    assert {"COPYING", "_prctlmodule.c"} <= set(os.listdir(folder / "python-prctl"))
    for name in (name for name, _, licence, _ in rows if licence != "blessing"):
        assert "copyright" in "".join(p.read_text() for p in (folder / name).iterdir()).lower()


def test_the_deb_and_the_rpm_have_the_same_files():
    need("dpkg-deb")
    pairs = {"gpuhook_*": "gpuhook-0*", "*-tenant_*": "*-tenant-*", "*-names_*": "*-names-*"}
    for deb, rpm in pairs.items():
        deb, rpm = one(dist(), f"{deb}.deb"), one(dist(), f"{rpm}.rpm")
        rows = map(str.split, run("dpkg-deb", "--contents", deb).stdout.splitlines())
        in_deb = {(row[5][1:], row[0]) for row in rows if row[0][0] != "d"}
        in_deb = {row for row in in_deb if not any(own in row[0] for own in DEBIANS_OWN)}
        query = run("rpm", "-qp", "--qf", "[%{FILENAMES} %{FILEMODES:perms}\n]", rpm).stdout
        in_rpm = {tuple(row) for row in map(str.split, query.splitlines()) if row[1][0] != "d"}
        assert in_deb == in_rpm
        conffiles = run("dpkg-deb", "--info", deb, "conffiles", check=False).stdout
        assert conffiles == run("rpm", "-qpc", rpm).stdout
        assert bool(conffiles) != ("names" in deb.name)


def test_lintian_and_rpmlint():
    need("lintian", "rpmlint")
    run("lintian", "--fail-on=error,warning", *dist().glob("*.deb"), timeout=600)
    report = run("rpmlint", "-c", PROJECT / "packaging/rpmlint.toml", *dist().glob("*.rpm")).stdout
    assert " 0 errors, 0 warnings" in report


def test_a_binary_that_needs_a_newer_glibc_fails_the_build(tmp_path):
    if os.confstr("CS_GNU_LIBC_VERSION") < "glibc 2.34":
        pytest.skip("this machine's compiler makes no such binary")
    compile_c(TESTS / "support/c/probe.c", tmp_path / "newer")
    code = f"import binaries, pathlib; binaries.check(pathlib.Path('{tmp_path}'))"
    result = run(sys.executable, "-Bc", code, cwd=PROJECT / "packaging/builder", check=False)
    assert result.returncode and "newer needs glibc 2.3" in result.stderr


def test_a_download_with_another_hash_is_not_unpacked(tmp_path):
    (tmp_path / "changed.conda").write_text("x")
    address, target = f"file://{tmp_path}/changed.conda", tmp_path / "out"
    result = run(PROJECT / "packaging/fetch", "0" * 64, address, target, check=False)
    assert "pinned hash" in result.stderr and result.returncode and not target.exists()


def from_index(package, arch, folder):
    code = (
        f"import components as c; print(*c.from_index({package!r}, {arch!r}, c.Path('{folder}')))"
    )
    return run(sys.executable, "-Bc", code, cwd=PROJECT / "packaging/builder", check=False)


def test_the_index_gives_a_usual_build_and_its_hash(tmp_path):
    digest, address = from_index("python=3.15", "x86_64", tmp_path).stdout.split()
    run(PROJECT / "packaging/fetch", digest, address, tmp_path / "python")
    assert (tmp_path / "python/lib/python3.15/os.py").exists()
    assert "has no python=2.99" in from_index("python=2.99", "x86_64", tmp_path).stderr


def test_the_arm64_build_runs(tmp_path):
    need("qemu-aarch64", "aarch64-linux-gnu-gcc")
    for package in ("python=3.15", "libcap=2"):
        if "has no" in (found := from_index(package, "aarch64", tmp_path)).stderr:
            pytest.skip(found.stderr.strip())
    built = dist("--arch", "aarch64", "oci", name="arm64-packages")
    run("tar", "-C", tmp_path, "-xf", one(built, "*.oci.tar"))
    (layer,) = json.loads((tmp_path / "manifest.json").read_text())[0]["Layers"]
    run("tar", "-C", tmp_path, "-xf", tmp_path / layer)
    python = ["qemu-aarch64", "-L", tmp_path, tmp_path / "opt/gpuhook/python/bin/python3", "-IS"]
    command = [*python, tmp_path / "usr/bin/gpuhook"]
    assert len(json.loads(run(*command, "list", "--simulate", "--json").stdout)["gpus"]) == 8
    assert "trust_env" in run(*command, "config", "schema").stdout  # pydantic's compiled core

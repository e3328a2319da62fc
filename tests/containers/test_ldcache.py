"""The loader cache that we write, judged by real glibc."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.images import put
from support.programs import run

from gpuhook.base import elf
from gpuhook.base.ldcache import Cache
from gpuhook.sim.library import MACHINES, shared_object

names = st.from_regex(
    r"lib[aZ_-]{0,2}(0|[1-9][0-9]{0,2})?[a-]?\.so(\.(0|[1-9][0-9]?)){1,2}", fullmatch=True
)


def entry(root, path):
    with open(root / path[1:], "rb") as file:
        return Path(path).name, elf.read(file.fileno()).flags, path


def listing(root):
    return [line for line in run("ldconfig", "-r", root, "-p").stdout.splitlines() if "=>" in line]


@settings(max_examples=40)
@given(
    st.sets(names, max_size=30),
    st.sets(names, min_size=1, max_size=8),
    st.sampled_from(["new", "compat", "old"]),
)
def test_a_merged_cache_resolves_as_ldconfigs_own(scratch, theirs, ours, layout):
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        root = Path(folder)
        put(root, "/etc/ld.so.conf", "/image\n")
        for place, members in (("image", theirs), ("ours", ours)):
            for name in members:
                put(root, f"/{place}/{name}", shared_object(name))
        run("ldconfig", "-r", root, "-c", layout)
        cache = root / "etc/ld.so.cache"
        cache.write_bytes(
            Cache(cache.read_bytes()).merged([entry(root, f"/ours/{n}") for n in ours], [])[0]
        )
        merged = listing(root)
        put(root, "/etc/ld.so.conf", "/ours\n/image\n")
        run("ldconfig", "-r", root)
        shadowed = {f"/image/{name}" for name in ours}
        assert merged == [line for line in listing(root) if line.split()[-1] not in shadowed]


def test_the_loader_finds_every_library_and_its_hwcaps_variants(make):
    container = make("0")
    own = [
        f"lib{stem}{n}.so.{n % 12}" for stem in ("a", "cuda", "nvidia-", "z") for n in range(150)
    ]
    for name in own:
        put(container.rootfs, f"/opt/lib/{name}", shared_object(name))
    put(container.rootfs, f"/opt/lib/glibc-hwcaps/x86-64-v2/{own[0]}", shared_object(own[0]))
    put(container.rootfs, "/etc/ld.so.conf.d/opt.conf", "/opt/lib")
    run("ldconfig", "-r", container.rootfs)
    before = listing(container.rootfs)
    container.start()
    found = container.sh(f"probe dlopen libcuda.so.1 {' '.join(own)}").split()
    assert [Path(path).name for path in found] == ["libcuda.so.1", *own]
    assert [line for line in listing(container.rootfs) if "gpuhook" not in line] == before
    assert ("hwcaps" in found[1]) == any("x86-64-v2" in line for line in before)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=8), st.integers(0, 400)
)
def test_a_damaged_cache_still_takes_our_entries(damage, length):
    data = bytearray(
        Cache(b"").merged([(f"lib{n}.so", 0x303, f"/lib{n}.so") for n in range(8)], [])[0]
    )
    for at, byte in damage:
        data[at % len(data)] = byte
    merged = Cache(bytes(data[: length or None])).merged([("libcuda.so.1", 0x303, "/ours")], [])[0]
    assert b"/ours\0libcuda.so.1\0" in merged and Cache(merged).count >= 1


def test_arm64s_loader_reads_our_cache(tmp_path):
    loader = Path("/usr/aarch64-linux-gnu/lib/ld-linux-aarch64.so.1")
    if not loader.exists() or not shutil.which("qemu-aarch64"):
        pytest.skip("needs qemu-user and libc6-arm64-cross")
    arm = MACHINES["aarch64"]
    put(tmp_path, "/ours/libcuda.so.1", shared_object("libcuda.so.1", machine=arm))
    app = put(tmp_path, "/app.so", shared_object("app.so", ("libcuda.so.1",), arm))
    put(
        tmp_path,
        "/etc/ld.so.cache",
        Cache(b"").merged([entry(tmp_path, "/ours/libcuda.so.1")], [])[0],
    )
    assert (
        "=> /ours/libcuda.so.1" in run("qemu-aarch64", "-L", tmp_path, loader, "--list", app).stdout
    )

"""An image loses nothing, and behaves as a fresh copy does, whatever has served it before."""

import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import real_files
from support.container import Container, apply_cdi, volume, with_hooks
from support.hosts import DRIVER, LIBS
from support.images import put
from support.programs import gpuhook, hook_entry, run

from gpuhook import sim
from gpuhook.diagnose.containers import marker
from gpuhook.sim.library import shared_object

LIB = LIBS.removeprefix(DRIVER)
CUDA = f"libcuda.so.{sim.VERSION}"
ICD = "/etc/OpenCL/vendors/nvidia.icd"
PLACES = [
    f"{LIB}/libcuda.so.1",
    f"{LIB}/libcuda.so",
    f"{LIB}/libnvidia-ml.so.1",
    f"{LIB}/gbm/nvidia-drm_gbm.so",
    "/usr/bin/nvidia-smi",
    ICD,
    "/usr/share/vulkan/icd.d/nvidia_icd.json",
    "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
    "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf",
]
KINDS = ["file", "empty", "relative link", "absolute link", "dangling link"]
WAYS = ["none", "hook", "our cdi", "their cdi", "by hand", "volume"]
LIBRARIES = ["libcuda.so.1", "libown.so.1"]


def add(rootfs, place, kind, mark):
    """As a package manager does: in place of what is there."""
    path, name = rootfs / place[1:], place.rpartition("/")[2]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    data = shared_object(name) + mark.encode()
    if kind in ("file", "empty"):
        path.write_bytes(data * (kind == "file"))
    elif kind == "relative link":
        path.with_name(f"real-{name}-{mark}").write_bytes(data)
        path.symlink_to(f"real-{name}-{mark}")
    else:
        path.symlink_to(f"/opt/{name}-{mark}")
        put(rootfs, f"/opt/{name}-{mark}" + "-not" * (kind == "dangling link"), data)


@pytest.fixture
def world(scratch, image, host, runtime, tmp_path):
    """Each start is a new container on a copy of `source`, which is what a commit makes."""
    spec = json.loads(gpuhook("cdi", "generate", "-o", "-").stdout)
    by_hand = put(host.root, "by-hand", shared_object("libcuda.so.1") + b"by hand")

    def serve(stack, source, way, entry=None):
        container = Container(scratch, source, runtime, stage=None)
        stack.enter_context(container.cleanup)
        if way in ("hook", "by hand", "volume"):
            container.with_mount(marker("0")).config["hooks"]["createRuntime"] = [
                entry or hook_entry()
            ]
        if way == "by hand":
            container.with_mount(volume(by_hand, f"{LIB}/libcuda.so.1", "ro"))
        elif way == "volume":
            container.with_mount(volume(tmp_path, "/usr/lib/gpuhook"))
        elif way == "our cdi":
            apply_cdi(container.config, spec, "1")
        elif way == "their cdi":
            container.with_mount(volume(f"{LIBS}/{CUDA}", f"{LIB}/{CUDA}", "ro"))
            links = f"create-symlinks --link libcuda.so.1::{LIB}/libcuda.so"
            with_hooks(container, links, f"update-ldcache --folder {LIB}")
        return container.start()

    def copy(stack, source):
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=scratch))
        run("cp", "-a", f"{source}/.", folder)
        return Path(folder)

    return serve, copy


def seen(container, places):
    script = "".join(f"cat {path} 2>/dev/null | md5sum; " for path in places)
    loaded = (container.dlopen(name) for name in LIBRARIES)
    script += "".join(f"cat {path} 2>/dev/null | md5sum; " for path in loaded)
    return dict(zip([*places, *LIBRARIES], container.sh(script).splitlines(), strict=True))


def with_own_library(rootfs):
    """Only the loader's cache leads to it."""
    put(rootfs, "/usr/local/lib/libown.so.1", shared_object("libown.so.1"))
    run("ldconfig", "-r", rootfs)


ENTRIES = st.dictionaries(st.sampled_from(PLACES), st.sampled_from(KINDS), max_size=4)


@settings(max_examples=25)
@given(ENTRIES, st.lists(st.tuples(st.sampled_from(WAYS), ENTRIES), min_size=2, max_size=4))
@example({}, [("hook", {}), ("by hand", {}), ("volume", {}), ("their cdi", {})])
@example(dict.fromkeys(PLACES, "file"), [(way, {}) for way in reversed(WAYS)])
@example(dict.fromkeys(PLACES, "relative link"), [(way, {}) for way in WAYS])
def test_after_any_history_it_behaves_as_a_fresh_image(world, image, own, history):
    serve, copy = world
    with ExitStack() as stack:
        with_own_library(fresh := copy(stack, image))
        for place, kind in own.items():
            add(fresh, place, kind, "first")
        used, owned = copy(stack, fresh), set(own)
        for number, (way, changes) in enumerate([*history, ("none", {})]):
            with ExitStack() as running:
                container = serve(running, used, way)
                # A manifest of ours stays where the image had none, and names a missing library.
                places = [p for p in PLACES if p in owned or way == "hook" or "/usr/bin" in p]
                assert seen(container, places) == seen(serve(running, fresh, way), places), way
                container.delete()
                used = copy(stack, container.rootfs)
            for place, kind in changes.items():
                add(used, place, kind, str(number))
                add(fresh, place, kind, str(number))
            owned |= changes.keys()


@pytest.mark.parametrize("way", WAYS)
def test_an_image_that_was_committed_under_release_0_2(world, image, way):
    serve, copy = world
    code = f"import sys; sys.path[:0] = [{str(real_files.release('0.2.0') / 'src')!r}]; "
    code += "from gpuhook.hook import main; main()"
    old = hook_entry() | {"path": sys.executable, "args": [sys.executable, "-c", code, "prestart"]}
    with ExitStack() as stack:
        with_own_library(fresh := copy(stack, image))
        for place, kind in {"/usr/bin/nvidia-smi": "file", PLACES[2]: "relative link"}.items():
            add(fresh, place, kind, "first")
        first = serve(stack, fresh, "hook", old)
        assert "/image/!" in first.sh("readlink /etc/ld.so.cache")
        used = copy(stack, first.rootfs)
        run("rm", "-r", "/run/gpuhook")
        places = ["/usr/bin/nvidia-smi", PLACES[2]]
        for step in (way, "none"):
            container = serve(stack, used, step)
            assert seen(container, places) == seen(serve(stack, fresh, step), places)
            used = copy(stack, container.rootfs)


def test_a_libcuda_by_hand_wins_in_a_committed_image(world, image):
    serve, copy = world
    with ExitStack() as stack:
        container = serve(stack, copy(stack, serve(stack, image, "hook").rootfs), "by hand")
        for name in ("libcuda.so.1", "libcuda.so", f"{LIB}/libcuda.so.1"):
            assert "by hand" in container.sh(f"strings {container.dlopen(name)}")


def test_the_hosts_manifest_wins_over_an_old_one(make):
    container, paths = make("0"), [p for p in PLACES if p.endswith(".json")]
    for path in paths:
        put(container.rootfs, path, "old")
    assert container.start().sh(f"cat {' '.join(paths)}").count("_nvidia.so.0") == 2
    assert container.restart().sh(f"cat {' '.join(paths)}") == "oldold"

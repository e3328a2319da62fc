"""An image's requirements, and its compatibility libraries."""

import json

import pytest
from support.images import put
from support.programs import run

from gpuhook import sim
from gpuhook.sim.library import shared_object


def test_a_refusal_states_found_against_needed(make, nvml):
    nvml.set("cuda", 9000)
    rule = "NVIDIA_REQUIRE_CUDA=cuda>=10.0 brand=tesla,driver>=384,driver<385"
    reason = make("0", env=[rule]).refusal()
    assert "needs 'cuda>=10.0'" in reason and f"has cuda 9.0, driver {sim.VERSION}" in reason
    assert "brand" not in reason and nvml.calls() == ["init 2"]  # no GPU was woken
    assert make("0", env=[rule, "NVIDIA_DISABLE_REQUIRE=true"]).start().minors() == [2]
    assert "cuda>=10.2" in make("0", env=["CUDA_VERSION=10.2.89"]).refusal()
    assert "malformed term 'cuda>>1'" in make("0", env=["NVIDIA_REQUIRE_X=cuda>>1"]).refusal()


def test_requirements_hold_for_each_selected_gpu(make, nvml):
    nvml.set(f"{sim.address(1)}/brand", 5)
    env = ["NVIDIA_REQUIRE_BRAND=brand=tesla,arch>=7.5", "NVIDIA_REQUIRE_JETPACK=csv-mounts=all"]
    make("0", env=env).start()
    make("none", env=env).start()
    assert "brand geforce" in make("0", "1", env=env).refusal()


def with_compat(container, version, branches=None):
    note = json.dumps({"driver": branches}).encode() if branches else b""
    folder = "/usr/local/cuda-12.9/compat"
    library = put(
        container.rootfs, f"{folder}/libcuda.so.{version}", shared_object("libcuda.so.1", note=note)
    )
    library.with_name("libcuda.so.1").symlink_to(library.name)
    put(container.rootfs, "/etc/ld.so.conf.d/00-cuda-compat.conf", folder)
    (container.rootfs / "etc/cuda").symlink_to("/usr/local/cuda-12.9")
    (container.rootfs / "usr/local/cuda").symlink_to("/etc/cuda")
    run("ldconfig", "-r", container.rootfs)
    return container


@pytest.mark.parametrize(
    ("version", "branches", "model", "mode", "wins"),
    [
        ("575.51.03", [535, 550], "A100", "auto", True),
        ("575.51.03", None, "A100", "auto", True),
        ("550.90.07", [550], "A100", "auto", True),
        ("550.90.07", None, "A100", "auto", False),
        ("575.51.03", 550, "A100", "auto", False),  # a note that cannot be read
        ("575.51.03", [535, 570], "A100", "auto", False),
        ("535.104.05", [550], "A100", "always", False),  # error 803
        ("575.51.03", [550], "GeForce RTX 4090", "auto", False),  # error 804
        ("575.51.03", [550], "GeForce RTX 4090", "always", True),
        ("575.51.03", [550], "A100", "never", False),
    ],
)
def test_when_the_images_compat_library_wins(make, host, version, branches, model, mode, wins):
    host.add_gpu(4, f"NVIDIA {model}")
    host.write("/etc/gpuhook/config.toml", f'cuda_compat = "{mode}"')
    container = with_compat(make("4"), version, branches).start()
    for _ in range(2):
        assert ("/compat/" in container.sh(f"realpath {container.dlopen('libcuda.so.1')}")) == wins
        container.sh("ldconfig")
    assert "compat" not in container.sh("cat /proc/self/mountinfo")

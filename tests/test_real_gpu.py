"""On a host with an NVIDIA GPU and its driver. Nothing is simulated, and no setting is changed."""

import ctypes.util
import os
import shutil

import pytest
from harness import Container, compile_c, put

from gpuhook.sim import containers, namespace

pytestmark = pytest.mark.skipif(
    not os.path.exists("/proc/driver/nvidia/version"), reason="this machine has no NVIDIA GPU"
)

CU_INIT = """#include <dlfcn.h>
#include <stdio.h>
int main(void) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
    int count = 0, status = ((int (*)(unsigned))dlsym(cuda, "cuInit"))(0);
    ((int (*)(int *))dlsym(cuda, "cuDeviceGetCount"))(&count);
    printf("%d %d\\n", status, count);
}"""


@pytest.fixture
def real(scratch, image, tmp_path):
    made = []

    def real(*markers, env=()):
        made.append(container := Container(scratch, image, [shutil.which("runc")], markers, env))
        container.with_mount(
            {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]}
        )
        program = compile_c(put(tmp_path, "cu.c", CU_INIT), tmp_path / "cu-init")
        containers.copy_program(program, container.rootfs, "/usr/bin/cu-init")
        (libc,) = container.rootfs.rglob("libc.so.6")
        for name in ("m", "dl", "rt", "pthread"):  # what the driver needs of an image
            soname = ctypes.util.find_library(name)
            shutil.copy(f"/{libc.parent.relative_to(container.rootfs)}/{soname}", libc.parent)
        return container.start()

    with namespace.mounted("tmpfs", "/var/log", "tmpfs"):
        yield real
    for container in made:
        container.cleanup.close()


def test_a_marked_container_uses_one_gpu(real):
    container = real("0")
    assert container.sh("nvidia-smi -L").count("GPU-") == 1
    assert container.sh("cu-init") == "0 1"


def test_a_container_without_a_request_is_denied(real):
    container = real(env=["NVIDIA_VISIBLE_DEVICES=all"])
    assert container.minors(16) == [] and container.opens((195, 255)) == [False]

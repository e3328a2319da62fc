"""Fixtures that the tests on this machine and those in the guest share."""

from contextlib import ExitStack

import pytest

from support.container import Container
from support.hosts import Nvml
from support.images import build_image, compile_c
from support.programs import TESTS


@pytest.fixture(scope="session")
def image(scratch):
    return build_image(scratch / "image")


@pytest.fixture(scope="session")
def nvml_library(scratch):
    flags = ("-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1")
    return compile_c(TESTS / "support/c/nvml.c", scratch / "libnvidia-ml.so", *flags)


@pytest.fixture
def nvml(host, nvml_library):
    return Nvml(host, nvml_library)


@pytest.fixture
def make(scratch, image, host, runtime):
    """Makes containers, and removes them when the test ends."""
    with ExitStack() as stack:

        def make(*markers, env=(), stage="createRuntime", runtime=runtime, image=image):
            container = Container(scratch, image, runtime, markers, env, stage)
            stack.enter_context(container.cleanup)
            return container

        yield make


everywhere = pytest.mark.parametrize(
    "runtime", ["runc-v1", "runc-v2", "crun-v1", "crun-v2"], indirect=True
)


@pytest.fixture
def mig(nvml):
    """GPU 1 (minor 3) has two slices, which NVML lists in the other order."""
    nvml.add_mig(1, 0, gi=5, uuid="MIG-aaaa")
    nvml.add_mig(1, 1, gi=2, uuid="MIG-bbbb")
    return nvml

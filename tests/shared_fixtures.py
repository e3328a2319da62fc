"""Fixtures that the tests on this machine and those in the guest share."""

from contextlib import ExitStack

import pytest
from harness import TESTS, Container, Nvml, build_image, compile_c


@pytest.fixture(scope="session")
def image(scratch):
    return build_image(scratch / "image")


@pytest.fixture(scope="session")
def nvml_library(scratch):
    flags = ("-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1")
    return compile_c(TESTS / "c/nvml.c", scratch / "libnvidia-ml.so", *flags)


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

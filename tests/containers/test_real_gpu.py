"""On a host with an NVIDIA GPU and its driver. Nothing is simulated, and no setting is changed."""

import json
import os

import pytest
from support.programs import gpuhook


@pytest.mark.skipif(
    not os.path.exists("/proc/driver/nvidia/version"), reason="this machine has no NVIDIA GPU"
)
def test_verify_shows_everything():
    checks = json.loads(gpuhook("verify", "--json", check=False).stdout)["checks"]
    assert checks and [check for check in checks if check["verdict"] != "pass"] == []

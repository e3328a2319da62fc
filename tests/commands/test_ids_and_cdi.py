"""The names that `gpuhook list` and `gpuhook cdi` give to GPUs."""

import json
import os
from pathlib import Path

from support.hosts import swap_minors
from support.programs import gpuhook

from gpuhook import sim


def test_each_listed_id_is_one_that_a_request_may_use(make, host, nvml):
    nvml.add_mig(1, 0, 3, "MIG-abc")
    report = json.loads(gpuhook("list", "--json").stdout)
    assert report["driver"]["root"] == sim.OPERATOR_ROOT and report["features"]["gdrcopy"]
    gpu, mig = report["gpus"][1:3]
    assert mig["ids"] == ["1:0", f"MIG-{sim.uuid(1)}/3/0", "MIG-abc"]
    assert [make(name).start().minors() for name in gpu["ids"] + mig["ids"]] == [[3]] * 6
    assert "MIG-abc" in gpuhook("list").stdout


def test_cdi_has_the_usual_names_and_spares_other_tools_specs(host, nvml):
    nvml.add_mig(1, 0, 3, "MIG-abc")
    spec = json.loads(gpuhook("cdi", "generate", "-o", "-").stdout)
    names = {device["name"] for device in spec["devices"]}
    assert spec["kind"] == "nvidia.com/gpu" and {"0", sim.uuid(0), "1:0", "MIG-abc", "all"} <= names
    theirs = host.write("/run/cdi/nvidia.yaml", "cdiVersion: 0.5.0\nkind: nvidia.com/gpu\n")
    for options, message in (
        (["-o", "/run/cdi/nvidia.yaml"], "not written by gpuhook"),
        ([], "defines nvidia.com/gpu too"),
    ):
        assert message in gpuhook("cdi", "generate", *options, check=False).stderr
    assert os.listdir("/run/cdi") == ["nvidia.yaml"] and theirs.read_text().startswith("cdiVersion")


def test_a_refresh_keeps_each_specs_kind_and_devices(engine_files, host):
    gpuhook(
        "ctk", "--", "cdi", "generate", "--output=/etc/cdi/a.yaml", "--class=x", "--device-id=0"
    )
    gpuhook("cdi", "generate", "-o", "/etc/cdi/b.json")
    swap_minors(host)
    gpuhook("watch", "--once", "--cdi")
    narrow, whole = (json.loads(Path("/etc/cdi", n).read_text()) for n in ("a.yaml", "b.json"))
    assert narrow["kind"] == "nvidia.com/x" and narrow["devices"] == whole["devices"][:1]
    assert "/dev/nvidia3" in str(narrow["devices"]) and not os.path.exists("/run/cdi")

"""Bundles that real engines wrote, started here."""

import json

import pytest
from support.programs import TESTS, log, run

from gpuhook.base.linux.mounts import mounted

EXPECTED = json.loads((TESTS / "bundles/expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_bundles_of_real_engines(name, make, host):
    host.remove("/proc/driver/nvidia/gpus")
    host.minors.clear()
    for minor in range(8):
        host.add_gpu(minor)
    container = make()
    config = json.loads((TESTS / "bundles" / name / "config.json").read_text())
    adapt_to_this_machine(config, container)
    container.start()
    assert container.minors() == EXPECTED[name]["gpus"]
    assert container.exists("/dev/gdrdrv") == EXPECTED[name]["gdrdrv"]
    assert (container.dlopen("libcuda.so.1") != "missing") == bool(EXPECTED[name]["gpus"])
    if name == "crio-envvar-one-gpu":
        assert "ask for nvidia.com/gpu" in log()[-1]["reason"]
        assert log()[-1]["pod"].startswith("default/")


def adapt_to_this_machine(config, container):
    """Replace what belonged to the pod's own node; keep all that bears on GPUs."""
    linux, process = config["linux"], config["process"]
    config["root"]["path"], config["hooks"] = "rootfs", container.config["hooks"]
    process["args"], process["terminal"] = ["/bin/sh"], False
    for key in ("oomScoreAdj", "rlimits", "apparmorProfile"):
        process.pop(key, None)
    for key in ("sysctl", "seccomp"):
        linux.pop(key, None)
    for kind, names in process.get("capabilities", {}).items():
        process["capabilities"][kind] = [name for name in names if name != "CAP_SYS_RESOURCE"]
    linux["cgroupsPath"] = container.config["linux"]["cgroupsPath"]
    linux["resources"] = {"devices": linux["resources"]["devices"]}
    linux["namespaces"] = [{"type": entry["type"]} for entry in linux["namespaces"]]
    config["mounts"] = [m for m in config["mounts"] if not m["source"].startswith(("/run", "/var"))]
    container.config = config
    if linux.get("uidMappings"):
        container.owned_by(linux["uidMappings"][0]["hostID"])
        if linux.get("devices"):  # runc binds the host's nodes, so the host must have them
            dev = container.bundle / "dev"
            run("cp", "-ax", "/dev", dev)
            for node in linux["devices"]:
                run("mknod", dev / node["path"][5:], "c", node["major"], node["minor"], check=False)
            container.cleanup.enter_context(mounted(dev, "/dev"))

"""A bug report, and the runbook for a driver upgrade."""

import json
from pathlib import Path

import pytest
from support.container import Refused, apply_cdi
from support.hosts import DRIVER, swap_minors
from support.images import put
from support.programs import gpuhook, log, run

from gpuhook import __version__, sim
from gpuhook.base.linux.mounts import mounted

NEXT = "570.86.10"


def test_a_report_has_the_facts_and_no_secret(engine_files, make, nvml, tmp_path):
    hook = {"path": "/bin/true", "args": ["true", "--token=s3cret"], "env": ["TOKEN=s3cret"]}
    put(Path("/"), "/etc/containers/hooks/other.json", json.dumps({"hook": hook}))
    settings = '[engine]\nhooks_dir = ["/etc/containers/hooks"]\nenv = ["PROXY=s3cret"]'
    put(Path("/"), "/etc/containers/containers.conf", settings)
    running = make("0", env=["PASSWORD=s3cret", "NVIDIA_VISIBLE_DEVICES=s3cret"]).start()
    make(env=["NVIDIA_VISIBLE_DEVICES=it's s3cret"]).start()
    make(env=["NVIDIA_VISIBLE_DEVICES=s3cret"]).privileged().refusal()
    for name in ("DRIVER_CAPABILITIES", "REQUIRE_CUDA"):
        make("0", env=[f"NVIDIA_{name}=s3cret{'x' * 200}"]).refusal()
    make("0", env=["NVIDIA_IMEX_CHANNELS=x; s3cret"]).privileged().refusal()
    assert all("s3cret" in str(entry) for entry in log())
    gpuhook("report", cwd=tmp_path)
    (file,) = tmp_path.iterdir()
    report = json.loads(text := file.read_text())
    assert "s3cret" not in text and __version__ in report["versions"]["gpuhook"]
    assert report["status"]["containers"][0]["container"] == running.id
    assert "/bin/true" in report["engines"]["podman"]["hooks"].values()
    assert report["log"][2]["reason"] == "unknown GPU ..." and len(report["doctor"]) > 5


@pytest.mark.parametrize("root", [DRIVER, ""], ids=["driver container", "packages"])
def test_the_runbook_for_a_driver_upgrade(make, host, root):
    def install(version):
        """In place of the earlier one."""
        run("find", f"{root}{folder}", "-mindepth", "1", "-delete")
        host.install_driver("/staged", version, "/lib")
        run("cp", "-a", *host.path("/staged/lib").glob("lib*"), f"{root}{folder}")
        host.remove("/staged")

    def drivers():
        findings = json.loads(gpuhook("doctor", "--json", check=False).stdout)["findings"]
        return next(f"{f['verdict']} {f['message']}" for f in findings if f["check"] == "drivers")

    def by_cdi():
        container, spec = make(stage=None), Path("/run/cdi/gpuhook-nvidia.json")
        apply_cdi(container.config, json.loads(spec.read_text()), "0")
        return container

    folder = "/usr/local/lib"
    host.remove(DRIVER)
    host.mkdir(DRIVER + folder)
    with mounted("tmpfs", root + folder, "tmpfs"):
        install(sim.VERSION)
        gpuhook("cdi", "generate")
        forgotten = make("0").start()
        assert forgotten.id in gpuhook("status").stdout
        install(NEXT)
        assert drivers().startswith("fail driver/library version mismatch")
        assert "version mismatch" in make("0").refusal() and make().start()
        with pytest.raises(Refused, match=sim.VERSION):
            by_cdi().start()
        host.load_driver(NEXT)
        swap_minors(host)
        gpuhook("watch", "--once")
        assert drivers().startswith(f"ok NVIDIA {NEXT}") and forgotten.minors() == []
        assert "needs a restart" in gpuhook("status", check=False).stdout
        for container in (forgotten.restart("0"), by_cdi().start()):
            assert container.minors() == [3]
            assert NEXT in container.sh(f"readlink -f {container.dlopen('libcuda.so.1')}")

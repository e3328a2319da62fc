"""Tell whether gpuhook works on this machine. It changes nothing outside its own namespaces."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import time
from pathlib import Path

import gpuhook_packed  # noqa: F401

# isort: split
from gpuhook.apply import cgroup
from gpuhook.apply.cgroup.group import Cgroup, folder_of
from gpuhook.base.linux import mounts
from gpuhook.diagnose import containers
from gpuhook.diagnose.verify import subjects
from gpuhook.diagnose.verify.sandbox import Sandbox
from gpuhook.host import Host, records
from gpuhook.model.errors import explain, printable

HOME = Path(__file__).parents[1]
RUNC = str(HOME / "runtime/runc")
OLD_RUN = 4  # the descriptor of the machine's own /run, which the shell has covered
OF_ENGINES = ("engines", "nvidia-toolkit", "runtimes", "cdi")  # gpuhook is not installed here
ROWS = {
    "every GPU is denied": "isolation",
    "the others are denied": "isolation",
    "outlasts an update": "an update",
}
FIND_TORCH = """import importlib.util, os, sys
site = os.path.dirname(importlib.util.find_spec("torch").submodule_search_locations[0])
print(sys.executable, sys.prefix, sys.base_prefix, site, sep="\\n")"""
USE_TORCH = """import torch
ones = torch.ones(256, 256, device="cuda")
assert (ones @ ones).sum().item() == 256**3 and torch.cuda.device_count() == 1
print("PyTorch", torch.__version__, "on", torch.cuda.get_device_name())"""


def gpuhook(*words):
    result = subprocess.run([HOME / "bin/gpuhook", *words], capture_output=True, text=True)
    if not result.stdout:
        raise RuntimeError(result.stderr.strip())
    return json.loads(result.stdout) if "--json" in words else result.stdout


def bring_run_back():
    """All but systemd's, which would make units for our containers, and gpuhook's own."""
    for entry in os.scandir(OLD_RUN):
        place = Path("/run", entry.name)
        if entry.is_symlink():
            place.symlink_to(os.readlink(entry.name, dir_fd=OLD_RUN))
        elif entry.is_dir() and not entry.name.startswith(("systemd", "gpuhook")):
            place.mkdir()
            source = f"/proc/self/fd/{OLD_RUN}/{entry.name}"
            mounts.mount(source, place, flags=mounts.MS_BIND | mounts.MS_REC)
    os.close(OLD_RUN)


def doctor(_options):
    findings = [f for f in gpuhook("doctor", "--json")["findings"] if f["check"] not in OF_ENGINES]
    faults = [f"{f['message']}; {f['remedy']}" for f in findings if f["verdict"] == "fail"]
    yield "doctor", "fail" if faults else "pass", " ".join(faults)


def verify(_options):
    report = gpuhook("verify", "--compute", "--json", "--runtime", RUNC)
    for name in ("system", "GPUs", "driver", "cgroups"):
        yield name, "", report["node"].get(name, "none")
    for row in ("verify --compute", "isolation", "an update"):
        checks = [c for c in report["checks"] if ROWS.get(c["check"], "verify --compute") == row]
        worst = sorted(checks, key=lambda check: (check["verdict"] == "pass", check["verdict"]))
        if not worst or worst[0]["verdict"] == "pass":
            yield row, "pass" if worst else "unproven", f"{len(checks)} checks"
        else:
            yield row, worst[0]["verdict"], "{gpu} {check}: {detail}".format(**worst[0])


def repair_and_time(_options):
    item = subjects(Host.real())[0]
    with mounts.scratch("repair-") as folder:
        sandbox = Sandbox(folder, RUNC, Host.real())
        sandbox.add_probes(item.numbers)
        with sandbox.container(item.gpu) as container:
            seen = [all(container.ask(item.numbers).allowed.values())]
            (record,) = records.running(Host.real().store)
            cgroup.withdraw(Cgroup(folder_of(record["pid"]), 1, ""), item.numbers)
            seen.append(all(container.ask(item.numbers).allowed.values()))
            gpuhook("repair")
            seen.append(all(container.ask(item.numbers).allowed.values()))
        story = ", then ".join("allowed" if is_allowed else "denied" for is_allowed in seen)
        yield "a repair", "pass" if seen == [True, False, True] else "fail", story
        pairs = [(start_ms(sandbox, item.gpu), start_ms(sandbox, None)) for _ in range(9)]
        with_gpu, without = map(statistics.median, zip(*pairs, strict=True))
        yield "start time", "", f"{with_gpu:.0f} ms with a GPU, {without:.0f} ms without"


def start_ms(sandbox, gpu):
    """Until the container's own Python answers."""
    began = time.perf_counter()
    with sandbox.container(gpu) as container:
        container.ask([])
        return (time.perf_counter() - began) * 1000


def pytorch(options):
    """In the machine's own root, without its other mounts, and with a layer for what is written."""
    found = options.python and subprocess.run(
        [options.python, "-c", FIND_TORCH], capture_output=True, text=True
    )
    if not found or found.returncode:
        yield "PyTorch", "skipped", "found none; name its interpreter with --python"
        return
    python, *folders = found.stdout.splitlines()
    gpu = subjects(Host.real())[0].gpu
    config = containers.config([python, "-B", "-c", USE_TORCH], [f"PYTHONPATH={folders[-1]}"], [])
    config["mounts"] += [
        containers.marker(gpu.lasting_id, gpu.vendor),
        {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]},
        {"destination": "/dev/shm", "type": "tmpfs", "source": "shm"},
        *(
            {"destination": path, "type": "bind", "source": path, "options": ["bind", "ro"]}
            for path in sorted(set(folders))
            if os.stat(path).st_dev != os.stat("/").st_dev
        ),
    ]
    with mounts.scratch("torch-") as bundle:
        for name in ("upper", "work", "rootfs"):
            (bundle / name).mkdir()
        layers = f"lowerdir=/,upperdir={bundle}/upper,workdir={bundle}/work"
        (bundle / "config.json").write_text(json.dumps(config))
        run = [RUNC, f"--root={bundle}/state", "run", f"--bundle={bundle}", bundle.name]
        with mounts.mounted("overlay", bundle / "rootfs", "overlay", layers):
            result = subprocess.run(run, input="", capture_output=True, text=True)
    said = (result.stderr if result.returncode else result.stdout).strip().rpartition("\n")[2]
    yield "PyTorch", "fail" if result.returncode else "pass", said


def main():
    parser = argparse.ArgumentParser(prog="gpuhook's check", description=__doc__)
    parser.add_argument("--python", default=shutil.which("python3"), help="one that has PyTorch")
    options, verdicts = parser.parse_args(), set()
    bring_run_back()
    os.environ["TMPDIR"] = str(HOME)
    for step in (doctor, verify, repair_and_time, pytorch):
        rows = []
        try:
            rows.extend(step(options))
        except Exception as error:
            cause = str(error) if isinstance(error, RuntimeError) else explain(error)
            rows.append((step.__name__.replace("_", " "), "fail", cause))
        for name, verdict, detail in rows:
            print(f"{name:<17} {verdict:<9} {printable(detail)}".rstrip(), flush=True)
            verdicts.add(verdict)
    return "fail" in verdicts


raise SystemExit(main())

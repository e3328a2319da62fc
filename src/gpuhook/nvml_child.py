"""The child process that talks to NVML. It prints one line of JSON."""

import ctypes
import os
import signal
import sys

import pynvml

from . import fastjson
from .fastjson import Json

# NVML's brand numbers, under the names that images' requirements use.
BRANDS = (
    "unknown quadro tesla nvs grid geforce titan vapps vpc vcs vws cloudgaming "
    "quadrortx nvidiartx nvidia geforcertx titanrtx"
)


def main() -> None:
    topic, addresses, libraries = fastjson.loads(os.fsencode(sys.argv[1]))
    signal.alarm(60)  # in case the hook is killed before it can end us
    facts, failure = {}, ""
    try:
        for path in libraries:
            ctypes.CDLL(path)  # from now on its name finds it
        if topic == "cuda":
            pynvml.nvmlInitWithFlags(pynvml.NVML_INIT_FLAG_NO_ATTACH)  # wakes no GPU
            number = pynvml.nvmlSystemGetCudaDriverVersion()
            facts["cuda"] = f"{number // 1000}.{number % 1000 // 10}"
        else:
            pynvml.nvmlInit()
    except (OSError, pynvml.NVMLError) as error:
        addresses, failure = [], str(error)
    for address in addresses:
        try:
            handle = pynvml.nvmlDeviceGetHandleByPciBusId(address)
            facts[address] = _mig_devices(handle) if topic == "mig" else _describe(handle)
        except pynvml.NVMLError as error:  # one GPU's fault leaves the others usable
            failure = f"{address}: {error}"
    os.write(1, b"\n%b\n" % fastjson.dumps({"facts": facts, "failure": failure}))
    os._exit(0)


def _describe(handle: Json) -> Json:
    brand = dict(enumerate(BRANDS.split())).get(pynvml.nvmlDeviceGetBrand(handle), "unknown")
    arch = "{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle))
    return {"uuid": pynvml.nvmlDeviceGetUUID(handle), "brand": brand, "arch": arch}


def _mig_devices(handle: Json) -> Json:
    rows = []
    for place in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        try:
            device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, place)
        except pynvml.NVMLError_NotFound:
            continue
        gi = pynvml.nvmlDeviceGetGpuInstanceId(device)
        ci = pynvml.nvmlDeviceGetComputeInstanceId(device)
        rows.append([place, pynvml.nvmlDeviceGetUUID(device), gi, ci])
    return rows

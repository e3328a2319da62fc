"""The child process that talks to NVML. It stores its answer, and prints it as JSON."""

import ctypes
import os
import signal
import sys
import time

import pynvml

from ...base import fastjson
from ...host.store import Store

# NVML's brand numbers, under the names that images' requirements use.
BRANDS = (
    "unknown quadro tesla nvs grid geforce titan vapps vpc vcs vws cloudgaming "
    "quadrortx nvidiartx nvidia geforcertx titanrtx"
)


def main() -> None:
    topic, addresses, libraries, (folder, name, key), life = fastjson.loads(sys.argv[1].encode())
    signal.alarm(life)  # whoever started us does not wait this long
    facts: dict[str, object] = {}
    failure = ""
    try:
        loaded = [ctypes.CDLL(path) for path in libraries]  # from now on their names find them
        if topic == "cuda":
            number = _cuda_version(loaded[0])
            facts["cuda"] = f"{number // 1000}.{number % 1000 // 10}"
        else:
            pynvml.nvmlInit()
        if topic == "all":
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            facts[topic] = [
                [pynvml.nvmlDeviceGetUUID(h), pynvml.nvmlDeviceGetName(h)] for h in handles
            ]
    except (OSError, pynvml.NVMLError) as error:
        addresses, failure = [], str(error)
    for address in addresses:
        try:
            handle = pynvml.nvmlDeviceGetHandleByPciBusId(address)
            facts[address] = _mig_devices(handle) if topic == "mig" else _describe(handle)
        except pynvml.NVMLError as error:  # one GPU's fault leaves the others usable
            failure = f"{address}: {error}"
    answer = {"facts": facts, "failure": failure, "at": time.monotonic()}
    store = Store(folder, writable=bool(folder))
    if not failure or (store.recall(name, key) or answer)["failure"]:  # another try may have won
        store.remember(name, key, answer)
    os.write(1, b"\n%b\n" % fastjson.dumps(answer))
    os._exit(0)


def _cuda_version(library: ctypes.CDLL) -> int:
    """Neither way wakes a GPU. libcuda needs no node either, but a driver can come without it."""
    number = ctypes.c_int()
    if (ask := getattr(library, "cuDriverGetVersion", None)) and not ask(ctypes.byref(number)):
        return number.value
    pynvml.nvmlInitWithFlags(pynvml.NVML_INIT_FLAG_NO_ATTACH)
    return int(pynvml.nvmlSystemGetCudaDriverVersion())


def _describe(handle: object) -> dict[str, str]:
    brand = dict(enumerate(BRANDS.split())).get(pynvml.nvmlDeviceGetBrand(handle), "unknown")
    arch = "{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle))
    return {"uuid": pynvml.nvmlDeviceGetUUID(handle), "brand": brand, "arch": arch}


def _mig_devices(handle: object) -> list[list[object]]:
    rows = []
    for position in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        try:
            device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, position)
        except pynvml.NVMLError_NotFound:
            continue
        gi = pynvml.nvmlDeviceGetGpuInstanceId(device)
        ci = pynvml.nvmlDeviceGetComputeInstanceId(device)
        rows.append([position, pynvml.nvmlDeviceGetUUID(device), gi, ci])
    return rows

"""Runs inside a container, with nothing but the standard library. It answers each line of input."""

import ctypes
import json
import os
import re
import sys
import uuid


class Failed(Exception):
    pass


def call(library: ctypes.CDLL, name: str, *arguments: object) -> None:
    if status := getattr(library, name)(*arguments):
        raise Failed(f"{name} returns {status}")


def nvml() -> list[str]:
    library, count, found = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_uint(), []
    call(library, "nvmlInit_v2")
    call(library, "nvmlDeviceGetCount_v2", ctypes.byref(count))
    for index in range(count.value):
        handle, text = ctypes.c_void_p(), ctypes.create_string_buffer(96)
        call(library, "nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(handle))
        call(library, "nvmlDeviceGetUUID", handle, text, len(text))
        found.append(text.value.decode())
    return found


def cuda() -> list[str]:
    library, count, found = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), []
    call(library, "cuInit", 0)
    call(library, "cuDeviceGetCount", ctypes.byref(count))
    for index in range(count.value):
        device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
        call(library, "cuDeviceGet", ctypes.byref(device), index)
        call(library, "cuDeviceGetUuid", raw, device)  # a MIG device gives its parent's
        found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return found


def open_nodes() -> dict[str, int]:
    """The errno of opening each GPU node that the container was given, by its numbers."""
    opened = {}
    for folder in filter(os.path.isdir, ("/dev", "/dev/nvidia-caps", "/dev/dri")):
        for name in os.listdir(folder):
            if name.startswith(("nvidia", "card", "renderD")) and name[-1].isdigit():
                number = os.stat(f"{folder}/{name}").st_rdev
                key = f"{os.major(number)}:{os.minor(number)}"
                try:
                    os.close(os.open(f"{folder}/{name}", os.O_RDWR))
                    opened[key] = 0
                except OSError as error:
                    opened[key] = error.errno or -1
    return opened


def answer(devices: list[list[int]], *, libraries: bool) -> dict[str, object]:
    # access() is judged by the cgroup as open() is, and reaches no other tenant's GPU.
    keys = [f"{major}:{minor}" for major, minor in devices]
    allowed = {k: any(os.access(f"/probe/{k}", way) for way in (os.R_OK, os.W_OK)) for k in keys}
    uuids, errors = {}, {}
    for name, ask in {"NVML": nvml, "CUDA": cuda}.items() if libraries else ():
        try:
            uuids[name], errors[name] = ask(), ""
        except (Failed, OSError, AttributeError) as error:  # without the path, which differs
            uuids[name], errors[name] = [], re.sub(r"^/\S+: ", "", str(error))
    opened = open_nodes() if keys else {}
    return {"allowed": allowed, "opened": opened, "uuids": uuids, "errors": errors}


def only(uuid: str) -> dict[str, str]:
    """The environment that leaves CUDA one GPU."""
    return {"CUDA_VISIBLE_DEVICES": uuid} if uuid else {}


if __name__ == "__main__":
    for path in sys.argv[1:]:  # on the host, whose loader may not know the driver
        ctypes.CDLL(path)
    for line in sys.stdin:
        print(json.dumps(answer(**json.loads(line))), flush=True)

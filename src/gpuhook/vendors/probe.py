"""Runs inside a container, with nothing but the standard library. It answers each line of input."""

import ctypes
import json
import os
import re
import sys
import uuid

WRONG = "its result is wrong"
THREADS = 256
# Each thread writes the square of its index. The driver compiles this text for whichever GPU it is.
KERNEL = b"""
.version 6.0
.target sm_30
.address_size 64
.visible .entry squares(.param .u64 results) {
    .reg .u32 index, square;
    .reg .u64 start, place;
    ld.param.u64 start, [results];
    cvta.to.global.u64 start, start;
    mov.u32 index, %tid.x;
    mul.lo.u32 square, index, index;
    mad.wide.u32 place, index, 4, start;
    st.global.u32 [place], square;
    ret;
}
"""


class Failed(Exception):
    pass


FAULTS = (Failed, OSError, AttributeError)


def without_path(error: Exception) -> str:
    """A library's path differs between a container and the host."""
    return re.sub(r"^/\S+: ", "", str(error))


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


def compute() -> None:
    """Run the kernel on the first GPU that CUDA sees."""
    library, device, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_uint64()
    context, module, kernel = (ctypes.c_void_p() for _ in range(3))
    results = (ctypes.c_uint32 * THREADS)()
    size = ctypes.c_size_t(ctypes.sizeof(results))
    call(library, "cuInit", 0)
    call(library, "cuDeviceGet", ctypes.byref(device), 0)
    call(library, "cuCtxCreate_v2", ctypes.byref(context), 0, device)
    try:
        call(library, "cuModuleLoadData", ctypes.byref(module), KERNEL)
        call(library, "cuModuleGetFunction", ctypes.byref(kernel), module, b"squares")
        call(library, "cuMemAlloc_v2", ctypes.byref(memory), size)
        call(library, "cuMemcpyHtoD_v2", memory, results, size)  # an earlier run's may lie there
        grid, block, arguments = (1, 1, 1), (THREADS, 1, 1), ctypes.pointer(ctypes.pointer(memory))
        call(library, "cuLaunchKernel", kernel, *grid, *block, 0, None, arguments, None)
        call(library, "cuMemcpyDtoH_v2", results, memory, size)  # it waits for the kernel
    finally:
        library.cuCtxDestroy_v2(context)  # in exclusive mode, a GPU has only one
    if list(results) != [index * index for index in range(THREADS)]:
        raise Failed(WRONG)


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


def answer(devices: list[list[int]], *, libraries: bool, kernel: bool) -> dict[str, object]:
    # access() is judged by the cgroup as open() is, and reaches no other tenant's GPU.
    keys = [f"{major}:{minor}" for major, minor in devices]
    allowed = {k: any(os.access(f"/probe/{k}", way) for way in (os.R_OK, os.W_OK)) for k in keys}
    uuids, errors = {}, {}
    for name, ask in {"NVML": nvml, "CUDA": cuda}.items() if libraries else ():
        try:
            uuids[name], errors[name] = ask(), ""
        except FAULTS as error:
            uuids[name], errors[name] = [], without_path(error)
    try:
        errors["kernel"] = ""
        if kernel:
            compute()
    except FAULTS as error:
        errors["kernel"] = without_path(error)
    opened = open_nodes() if keys else {}
    return {"allowed": allowed, "opened": opened, "uuids": uuids, "errors": errors}


def only(uuid: str) -> dict[str, str]:
    """The environment that leaves CUDA one GPU, and keeps it from writing to the host."""
    return {"CUDA_CACHE_DISABLE": "1"} | ({"CUDA_VISIBLE_DEVICES": uuid} if uuid else {})


if __name__ == "__main__":
    for path in sys.argv[1:]:  # on the host, whose loader may not know the driver
        ctypes.CDLL(path)
    for line in sys.stdin:
        print(json.dumps(answer(**json.loads(line))), flush=True)

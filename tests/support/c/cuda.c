/* A stand-in for libcuda and NVML that sees the simulated GPUs which this process may open. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const int minors[] = {2, 3, 0, 1, 4, 5, 6, 7, 8, 9, 10, 11};
static int visible[12], count;

static int start(void) {
    char path[32];
    count = 0;
    for (int index = 0; index < 12; index++) {
        snprintf(path, sizeof path, "/dev/nvidia%d", minors[index]);
        if (SEES)
            visible[count++] = index;
    }
    return count ? 0 : 100;
}

int cuInit(unsigned flags) { return start(); }
int cuDeviceGetCount(int *out) { return *out = count, 0; }
int cuDeviceGet(int *out, int place) { return *out = visible[place], 0; }
int cuDeviceGetUuid(unsigned char *out, int index) {
    for (int at = 0; at < 15; at++)
        sscanf("123456781234123412341234567800" + 2 * at, "%2hhx", out + at);
    return out[15] = index / 10 * 16 + index % 10, 0;
}

/* It cannot run PTX, so a launch writes RESULT for each thread. */
typedef unsigned long long pointer;
int cuCtxCreate_v2(void **context, unsigned flags, int device) { return *context = visible, 0; }
int cuCtxDestroy_v2(void *context) { return 0; }
int cuModuleLoadData(const char **module, const char *text) {
    return *module = text, dlopen("libnvidia-ptxjitcompiler.so.1", RTLD_LAZY) ? 0 : 221;
}
int cuModuleGetFunction(char **kernel, const char *module, const char *name) {
    return (*kernel = strstr(module, name)) ? 0 : 500;
}
int cuMemAlloc_v2(pointer *out, size_t size) { return *out = (pointer)malloc(size), 0; }
int cuMemcpyHtoD_v2(pointer to, void *from, size_t size) { return !memcpy((void *)to, from, size); }
int cuMemcpyDtoH_v2(void *to, pointer from, size_t size) { return !memcpy(to, (void *)from, size); }
int cuLaunchKernel(void *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned threads, unsigned y,
                   unsigned z, unsigned shared, void *stream, void **arguments, void **extra) {
    for (unsigned index = 0; index < threads; index++)
        (*(unsigned **)arguments[0])[index] = RESULT;
    return 0;
}

int nvmlInit_v2(void) { return start(); }
int nvmlDeviceGetCount_v2(int *out) { return *out = count, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned place, long *out) { return *out = visible[place], 0; }
int nvmlDeviceGetUUID(long index, char *out, unsigned size) {
    return snprintf(out, size, "GPU-12345678-1234-1234-1234-12345678%04ld", index), 0;
}

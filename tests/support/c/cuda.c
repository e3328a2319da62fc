/* A stand-in for libcuda and NVML that sees the simulated GPUs which this process may open. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const int minors[] = {2, 3, 0, 1};
static int visible[4], count;

static int start(void) {
    char path[32];
    count = 0;
    for (int index = 0; index < 4; index++) {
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
    return out[15] = index, 0;
}

int nvmlInit_v2(void) { return start(); }
int nvmlDeviceGetCount_v2(int *out) { return *out = count, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned place, long *out) { return *out = visible[place], 0; }
int nvmlDeviceGetUUID(long index, char *out, unsigned size) {
    return snprintf(out, size, "GPU-12345678-1234-1234-1234-12345678%04ld", index), 0;
}

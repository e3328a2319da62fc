/* A stand-in for NVML that answers from files below /run/nvml, and can hang, fail or crash. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS, NOT_FOUND = 6, DRIVER_NOT_LOADED = 9 };
#define TOP "/run/nvml"

static int word(const char *folder, const char *name, char *out) {
    char path[512];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "r");
    int found = file && fscanf(file, "%79s", out) == 1;
    if (file)
        fclose(file);
    return found ? SUCCESS : NOT_FOUND;
}

static int number(const char *folder, const char *name, int *out) {
    char text[80] = "0";
    int status = word(folder, name, text);
    *out = atoi(text);
    return status;
}

int nvmlInitWithFlags(unsigned flags) {
    char mode[80] = "";
    int seconds;
    FILE *calls = fopen(TOP "/calls", "a");
    if (calls)
        fprintf(calls, "init %u\n", flags), fclose(calls);
    word(TOP, "mode", mode);
    number(TOP, "seconds", &seconds); /* as cold GPUs take */
    sleep(seconds);
    if (!strcmp(mode, "hang"))
        sleep(45), abort();
    if (!strcmp(mode, "crash"))
        abort();
    return strcmp(mode, "fail") ? SUCCESS : DRIVER_NOT_LOADED;
}

const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetCudaDriverVersion(int *out) { return number(TOP, "cuda", out); }

/* A handle is the name of a folder. */
int nvmlDeviceGetHandleByPciBusId_v2(const char *address, char **out) {
    return asprintf(out, TOP "/%s", address) > 0 && !access(*out, F_OK) ? SUCCESS : NOT_FOUND;
}
int nvmlDeviceGetMigDeviceHandleByIndex(char *gpu, unsigned index, char **out) {
    return asprintf(out, "%s/mig%u", gpu, index) > 0 && !access(*out, F_OK) ? SUCCESS : NOT_FOUND;
}
int nvmlDeviceGetMaxMigDeviceCount(char *gpu, int *out) { return *out = 7, SUCCESS; }
int nvmlDeviceGetUUID(char *device, char *out, unsigned size) { return word(device, "uuid", out); }
int nvmlDeviceGetBrand(char *gpu, int *out) { return number(gpu, "brand", out); }
int nvmlDeviceGetGpuInstanceId(char *device, int *out) { return number(device, "gi", out); }
int nvmlDeviceGetComputeInstanceId(char *device, int *out) { return number(device, "ci", out); }
int nvmlDeviceGetCudaComputeCapability(char *gpu, int *major, int *minor) {
    return *major = 8, *minor = 0, SUCCESS;
}

/* What NVIDIA's toolkit asks beyond that. GPU n is at the simulated host's address n. */
#define ADDRESS TOP "/0000:%02x:00.0"
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return word(TOP, "version", out); }
int nvmlDeviceGetCount_v2(int *out) { return number(TOP, "count", out); }
int nvmlDeviceGetCount(int *out) { return nvmlDeviceGetCount_v2(out); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, char **out) {
    return asprintf(out, ADDRESS, 16 + 8 * index) > 0 ? SUCCESS : NOT_FOUND;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, char **out) {
    char text[80];
    for (int at = 0; at < 4 * 8; at++) {
        asprintf(out, at % 8 ? ADDRESS "/mig%d" : ADDRESS, 16 + at / 8 * 8, at % 8 - 1);
        if (!word(*out, "uuid", text) && !strcmp(text, uuid))
            return SUCCESS;
    }
    return NOT_FOUND;
}
static unsigned bus(char *device) { return strtoul(device + strlen(TOP "/0000:"), NULL, 16); }
int nvmlDeviceGetIndex(char *gpu, int *out) { return *out = bus(gpu) / 8 - 2, SUCCESS; }
int nvmlDeviceGetMinorNumber(char *gpu, int *out) { return number(gpu, "minor", out); }
int nvmlDeviceGetName(char *gpu, char *out, unsigned size) { return strcpy(out, "A100"), SUCCESS; }
int nvmlDeviceGetPciInfo_v3(char *gpu, char *out) {
    return sprintf(out + 36, "00000000:%02X:00.0", bus(gpu)), SUCCESS;
}
int nvmlDeviceIsMigDeviceHandle(char *device, int *out) {
    return *out = !!strstr(device, "mig"), SUCCESS;
}
int nvmlDeviceGetMigMode(char *gpu, int *now, int *next) {
    char *first;
    return *now = *next = !nvmlDeviceGetMigDeviceHandleByIndex(gpu, 0, &first), SUCCESS;
}
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(char *device, char **out) {
    return nvmlDeviceGetHandleByIndex_v2(bus(device) / 8 - 2, out);
}
int nvmlDeviceGetMemoryInfo(char *gpu, unsigned long long *out) { return *out = 1ULL << 36, SUCCESS; }
int nvmlDeviceGetAttributes(char *device, void *out) { return SUCCESS; }
/* Each MIG device has the first profile, whose id is 0. */
int nvmlDeviceGetGpuInstanceById(char *gpu, int id, char **out) { return *out = gpu, SUCCESS; }
int nvmlGpuInstanceGetComputeInstanceById(char *gi, int id, char **out) { return *out = gi, SUCCESS; }
int nvmlGpuInstanceGetInfo(void) { return SUCCESS; }
int nvmlComputeInstanceGetInfo(void) { return SUCCESS; }
int nvmlDeviceGetGpuInstanceProfileInfo(void) { return SUCCESS; }
int nvmlGpuInstanceGetComputeInstanceProfileInfo(void) { return SUCCESS; }

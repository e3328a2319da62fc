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

/* A stand-in for libnvidia-ml.so.1. It answers from the file named by FAKE_NVML, which it reads at every nvmlInit:
 *
 *   INIT_STATUS DRIVER_VERSION CUDA_VERSION
 *   PARENT STATUS MIG MAJOR MINOR TOTAL RESERVED USED PID UUID NAME    (a GPU, whose PARENT is -1, or a MIG slice)
 */
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9 };
typedef unsigned long long bytes;
typedef struct {
    int parent, status, mig, major, minor;
    bytes total, reserved, used;
    unsigned pid;
    char uuid[80], name[96];
} Device;
typedef struct { bytes total, free, used; } Memory;
typedef struct { unsigned version; bytes total, reserved, free, used; } MemoryV2;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } Process;

static Device devices[64];
static int device_count, cuda_version;
static char driver_version[80];

int nvmlInitWithFlags(unsigned flags) {
    int status = DRIVER_NOT_LOADED;
    FILE *file = getenv("FAKE_NVML") ? fopen(getenv("FAKE_NVML"), "r") : NULL;
    if (!file) return status;
    fscanf(file, "%d %79s %d", &status, driver_version, &cuda_version);
    for (device_count = 0; device_count < 64; device_count++) {
        Device *d = &devices[device_count];
        if (fscanf(file, "%d %d %d %d %d %llu %llu %llu %u %79s %95[^\n]", &d->parent, &d->status, &d->mig, &d->major,
                   &d->minor, &d->total, &d->reserved, &d->used, &d->pid, d->uuid, d->name) != 11) break;
    }
    fclose(file);
    return status;
}

static int child(int parent, unsigned position, Device **found) {
    for (int i = 0; i < device_count; i++)
        if (devices[i].parent == parent && position-- == 0) return (*found = &devices[i])->status;
    return NOT_FOUND;
}

int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int status) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned n) { snprintf(out, n, "%s", driver_version); return SUCCESS; }
int nvmlSystemGetCudaDriverVersion(int *out) { *out = cuda_version; return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *out) {
    *out = 0;
    for (int i = 0; i < device_count; i++) *out += devices[i].parent < 0;
    return SUCCESS;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **out) { return child(-1, index, out); }
int nvmlDeviceGetMigDeviceHandleByIndex(Device *d, unsigned slot, Device **out) { return child(d - devices, slot, out); }
int nvmlDeviceGetMaxMigDeviceCount(Device *d, unsigned *out) { *out = 7; return SUCCESS; }
int nvmlDeviceGetMigMode(Device *d, unsigned *now, unsigned *next) { *now = *next = 1; return d->mig ? SUCCESS : NOT_SUPPORTED; }
int nvmlDeviceGetName(Device *d, char *out, unsigned n) { snprintf(out, n, "%s", d->name); return SUCCESS; }
int nvmlDeviceGetUUID(Device *d, char *out, unsigned n) { snprintf(out, n, "%s", d->uuid); return SUCCESS; }
int nvmlDeviceGetCudaComputeCapability(Device *d, int *major, int *minor) { *major = d->major; *minor = d->minor; return SUCCESS; }
int nvmlDeviceGetMemoryInfo(Device *d, Memory *out) {
    *out = (Memory){d->total, d->total - d->reserved - d->used, d->reserved + d->used};
    return d->total ? SUCCESS : NOT_SUPPORTED;
}
int nvmlDeviceGetMemoryInfo_v2(Device *d, MemoryV2 *out) {
    *out = (MemoryV2){out->version, d->total, d->reserved, d->total - d->reserved - d->used, d->used};
    return d->total && atoi(driver_version) >= 510 ? SUCCESS : NOT_SUPPORTED;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Device *d, unsigned *count, Process *out) {
    *count = d->pid != 0;
    if (d->pid && !out) return INSUFFICIENT_SIZE;
    if (d->pid) *out = (Process){d->pid, d->used, 0, 0};
    return SUCCESS;
}

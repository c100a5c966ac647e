/* A stand-in for NVIDIA's driver library, so that the CUDA driver's calls pass through the real bindings without a GPU.

It describes $FAKE_CARDS H100s, or one, on bus 0 from device 0x1b on, whose memory is the host's. It is NVML too.
It checks each call's arguments and logs launches to $FAKE_CUDA_LOG.
It cannot run a cubin, so the two kernels that the tests launch are written again here. */

#include <dlfcn.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { char name[64]; int shared; } Function;
typedef struct { int id, padding; int value[16]; } Attribute;
typedef struct { Function *function; unsigned grid; float *x, *y; int n, dependent; } Node;
typedef struct { int count; Node nodes[64]; } Graph;
typedef struct { Graph *capture; } Stream;
typedef struct { size_t x, y; int type; char *host, *device, *array; size_t pitch; } Side;
typedef struct { Side from, to; size_t width, height; } Area;
typedef struct { unsigned grid[3], block[3], shared; Stream *stream; Attribute *attributes; unsigned count; } Config;

static __thread void *current, *pushed;
#define REQUIRE(condition) if (!(condition)) return 1
#define IN_CONTEXT if (!current) return 201

static void note(const char *event, const char *name, int number) {
    FILE *log = fopen(getenv("FAKE_CUDA_LOG"), "a");
    fprintf(log, "%s %s %d\n", event, name, number);
    fclose(log);
}

static int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetCount(int *count) { *count = setting("FAKE_CARDS", 1); return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Fake H100", size); return 0; }
int cuDeviceTotalMem(size_t *bytes, int device) { *bytes = 80ul << 30; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 1 ? 1024 : which == 16 ? 132 : which == 75 ? 9 : which == 97 ? 227 * 1024 : 0;
    if (which == 91) *value = 1;
    if (which == 34) *value = 0x1b + device;
    return 0;
}
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = (void *)1; return 0; }
int cuCtxSetCurrent(void *context) { current = context; return 0; }
int cuCtxPushCurrent(void *context) { pushed = current; current = context; return 0; }
int cuCtxPopCurrent(void **context) { *context = current; current = pushed; return 0; }

int cuMemAlloc(void **pointer, size_t size) { IN_CONTEXT; REQUIRE(size); *pointer = malloc(size); return 0; }
int cuMemFree(void *pointer) { IN_CONTEXT; free(pointer); return 0; }
int cuMemHostAlloc(void **pointer, size_t size, unsigned flags) { note("pin", "-", 0); return cuMemAlloc(pointer, size); }
int cuMemFreeHost(void *pointer) { note("unpin", "-", 0); return cuMemFree(pointer); }
int cuMemHostRegister(void *pages, size_t size, unsigned flags) { IN_CONTEXT; REQUIRE(size % 4096 == 0); note("register", "-", 0); return 0; }
int cuMemHostUnregister(void *pages) { IN_CONTEXT; note("unregister", "-", 0); return 0; }
int cuMemcpyHtoDAsync(void *to, void *from, size_t size, Stream *s) { REQUIRE(s); memcpy(to, from, size); return 0; }
int cuMemcpyBatchAsync(void **to, void **from, size_t *sizes, size_t count, int *how, size_t *firsts, size_t kinds, Stream *s) {
    REQUIRE(s && kinds == 1 && firsts[0] == 0 && how[0] == 1); /* The sources are read in the stream's order. */
    note("copy", "batch", count);
    for (size_t i = 0; i < count; i++) memcpy(to[i], from[i], sizes[i]);
    return 0;
}
int cuMemcpyDtoHAsync(void *to, void *from, size_t size, Stream *s) { REQUIRE(s); memcpy(to, from, size); return 0; }
int cuMemcpyDtoDAsync(void *to, void *from, size_t size, Stream *s) { note("copy", "line", size); return cuMemcpyHtoDAsync(to, from, size, s); }
int cuMemcpy2DAsync(Area *area, Stream *s) {
    REQUIRE(s && area->from.type == 2 && area->to.type == 2 && !(area->from.x | area->from.y | area->to.x | area->to.y));
    REQUIRE(area->from.pitch % 16 == 0 && area->to.pitch % 16 == 0); /* The real one may refuse a pitch too. */
    note("copy", "area", area->height);
    for (size_t y = 0; y < area->height; y++)
        memcpy(area->to.device + y * area->to.pitch, area->from.device + y * area->from.pitch, area->width);
    return 0;
}
int cuMemsetD8Async(void *to, unsigned char byte, size_t size, Stream *s) { REQUIRE(s); memset(to, byte, size); return 0; }

int cuModuleLoadData(Function **module, const char *image) {
    IN_CONTEXT;
    REQUIRE(!memcmp(image, "\177ELF", 4));
    *module = calloc(1, sizeof(Function));
    return 0;
}
int cuModuleUnload(Function *module) { return cuMemFree(module); }
int cuModuleGetFunction(Function **function, Function *module, const char *name) {
    strcpy((*function = module)->name, name);
    return 0;
}
int cuFuncSetAttribute(Function *function, int which, int value) {
    REQUIRE(which == 14 || (which == 8 && value <= 227 * 1024));
    if (which == 8) function->shared = value;
    return 0;
}

int cuStreamCreate(Stream **s, unsigned flags) { IN_CONTEXT; REQUIRE(flags == 1); *s = calloc(1, sizeof **s); return 0; }
int cuStreamDestroy(Stream *s) { return cuMemFree(s); }
int cuStreamSynchronize(Stream *s) { REQUIRE(s && !s->capture); return 0; }
int cuStreamBeginCapture(Stream *s, int mode) { REQUIRE(!s->capture); s->capture = calloc(1, sizeof(Graph)); return 0; }
int cuStreamEndCapture(Stream *s, Graph **graph) { REQUIRE(s->capture); *graph = s->capture; s->capture = 0; return 0; }
int cuEventCreate(void **event, unsigned flags) { return cuMemAlloc(event, 1); }
int cuEventDestroy(void *event) { return cuMemFree(event); }
int cuEventRecord(void *event, Stream *s) { REQUIRE(event && s); return 0; }
int cuEventSynchronize(void *event) { REQUIRE(event); return 0; }
int cuStreamWaitEvent(Stream *s, void *event, unsigned flags) { REQUIRE(event && s && !s->capture); return 0; }
int cuEventElapsedTime(float *ms, void *start, void *end) { REQUIRE(start != end); *ms = 0.25f; return 0; }

int cuLaunchKernelEx(Config *config, Function *function, void **arguments, void **extra) {
    REQUIRE(!extra && config->stream->capture && config->shared <= function->shared);
    REQUIRE(config->grid[1] == 1 && config->grid[2] == 1 && config->block[0] * config->block[1] * config->block[2] == 1);
    int in_place = !strcmp(function->name, "test");
    int dependent = config->count == 1 && config->attributes[0].id == 6 && config->attributes[0].value[0] == 1;
    Graph *graph = config->stream->capture;
    graph->nodes[graph->count++] = (Node){
        function, config->grid[0], *(float **)arguments[0], *(float **)arguments[1 - in_place],
        *(int *)arguments[2 - in_place], dependent};
    return 0;
}
int cuGraphDestroy(Graph *graph) { return cuMemFree(graph); }
int cuGraphInstantiateWithFlags(Graph **ready, Graph *graph, uint64_t flags) {
    note("instantiate", "-", 0);
    *ready = memcpy(malloc(sizeof(Graph)), graph, sizeof(Graph));
    return 0;
}
int cuGraphExecDestroy(Graph *graph) { note("destroy", "-", 0); return cuMemFree(graph); }
int cuGraphUpload(Graph *graph, Stream *s) { REQUIRE(graph && s); return 0; }
int cuGraphLaunch(Graph *graph, Stream *s) {
    IN_CONTEXT;
    for (Node *node = graph->nodes; node < graph->nodes + graph->count; node++) {
        note("launch", node->function->name, node->dependent);
        for (unsigned i = 0; i < node->grid; i++)
            node->y[i] = (strcmp(node->function->name, "test") ? node->x[i] : sqrtf(node->x[i])) + node->n;
    }
    return 0;
}

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = setting("FAKE_CUDA_VERSION", 13000); return 0; }
int nvmlDeviceGetCount_v2(int *count) { return cuDeviceGetCount(count); }
int nvmlDeviceGetHandleByIndex_v2(int index, long *card) { *card = 0x1b + index; return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(char *address, long *card) { return sscanf(address, "0000:00:%lx.0", card) ? 0 : 6; }
int nvmlDeviceGetCudaComputeCapability(long card, int *major, int *minor) {
    *major = setting("FAKE_CAPABILITY", 90) / 10;
    *minor = setting("FAKE_CAPABILITY", 90) % 10;
    return 0;
}
int nvmlDeviceGetUUID(long card, char *uuid, unsigned size) { sprintf(uuid, "GPU-%lx", card); return 0; }
int nvmlDeviceGetUtilizationRates(long card, unsigned *rates) { rates[0] = 25; return 0; }
int nvmlDeviceGetMemoryInfo(long card, uint64_t *bytes) { bytes[0] = 80ul << 30; bytes[2] = 1 << 30; return 0; }
int nvmlDeviceGetPowerUsage(long card, unsigned *milliwatts) { *milliwatts = 120500; return 0; }
int nvmlDeviceGetEnforcedPowerLimit(long card, unsigned *milliwatts) { return 3; /* not supported */ }
int nvmlDeviceGetTotalEnergyConsumption(long card, uint64_t *millijoules) {
    static uint64_t total = 1000000;
    *millijoules = total += 2000;
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    Dl_info self;
    dladdr(cuInit, &self);
    *function = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
    return 0;
}

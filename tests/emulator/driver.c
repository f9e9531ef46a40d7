/* libcuda for one emulated GPU, whose architecture is $EMULATED_SM or 90. All work is done when it is issued. A kernel
 * from the real NVRTC is loaded, but does nothing. */
#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <utlist.h>

#include "emulator.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters, performance-no-int-to-ptr, readability-inconsistent-declaration-parameter-name)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int contexts;

#define IN_CONTEXT \
    if (!contexts) return CUDA_ERROR_INVALID_CONTEXT

/* ---- The device ---- */

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return (*device = ordinal) ? CUDA_ERROR_INVALID_DEVICE : 0; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { return snprintf(name, size, "emulator"), 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = (CUcontext)&lock, 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts++, 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { return contexts--, 0; }
CUresult cuCtxSynchronize(void) { return contexts ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_INVALID_DEVICE  ? "invalid device ordinal"
            : error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
                                                : "the emulator refuses";
    return CUDA_SUCCESS;
}

static int architecture(void) { return getenv("EMULATED_SM") ? (int)strtol(getenv("EMULATED_SM"), NULL, 10) : 90; }
static int shared_bytes(void) { return (architecture() == 90 ? 228 : architecture() == 80 ? 164 : 100) << 10; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = architecture() / 10, 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = architecture() % 10, 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return *value = getenv("EMULATED_SMS") ? (int)strtol(getenv("EMULATED_SMS"), NULL, 10) : 132, 0;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return *value = shared_bytes(), 0;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return *value = 1980000, 0;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return *value = 2619000, 0;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return *value = 5120, 0;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}

/* ---- Memory: it starts as NaN, and ends at an unreadable page ---- */

typedef struct Block {
    char *pages, *start, *end;
    struct Block *next;
} Block;

static Block *blocks;

CUresult cuMemAlloc(CUdeviceptr *memory, size_t bytes) {
    enum { CAPACITY = 1 << 30 };
    IN_CONTEXT;
    if (bytes > CAPACITY) return CUDA_ERROR_OUT_OF_MEMORY;
    size_t page = getpagesize(), inside = (bytes + page - 1) / page * page;
    char *pages = mmap(NULL, inside + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages + inside, page, PROT_NONE);
    Block *block = malloc(sizeof *block);
    *block = (Block){memset(pages, 0xff, inside), pages + inside - bytes, pages + inside};
    pthread_mutex_lock(&lock);
    LL_PREPEND(blocks, block);
    pthread_mutex_unlock(&lock);
    return *memory = (CUdeviceptr)block->start, 0;
}

static Block *find_block(CUdeviceptr address, bool removes) {
    pthread_mutex_lock(&lock);
    Block *block = blocks;
    while (block && (address < (CUdeviceptr)block->start || address >= (CUdeviceptr)block->end)) block = block->next;
    if (block && removes) LL_DELETE(blocks, block);
    pthread_mutex_unlock(&lock);
    return block;
}

CUresult cuMemFree(CUdeviceptr memory) {
    IN_CONTEXT;
    Block *block = find_block(memory, true);
    munmap(block->pages, block->end - block->pages + getpagesize());
    return free(block), 0;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *which, void **values, CUdeviceptr address) {
    for (unsigned i = 0; i < count; i++)
        *(int *)values[i] =
            which[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE && find_block(address, false) ? CU_MEMORYTYPE_DEVICE : 0;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void **memory, size_t bytes) { return *memory = malloc(bytes), 0; }
CUresult cuMemFreeHost(void *memory) { return free(memory), 0; }

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    return memcpy((void *)to, (const void *)from, bytes), 0;
}

/* ---- Kernels ---- */

struct CUmod_st {
    void *library;
    int file, shared_bytes;
};

/* The file stays open, since the loader tells libraries apart by their paths. */
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT;
    const Elf64_Ehdr *header = image;
    *module = calloc(1, sizeof **module);
    if (header->e_machine == EM_CUDA) return CUDA_SUCCESS;
    char path[32];
    ssize_t size = (ssize_t)header->e_shoff + header->e_shnum * header->e_shentsize;
    snprintf(path, sizeof path, "/proc/self/fd/%d", (*module)->file = memfd_create("kernel", MFD_CLOEXEC));
    if (write((*module)->file, image, size) == size) (*module)->library = dlopen(path, RTLD_NOW);
    return (*module)->library ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleUnload(CUmodule module) {
    if (module->library) dlclose(module->library), close(module->file);
    return free(module), 0;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return *function = (CUfunction)module, 0;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
    return (((CUmodule)function)->shared_bytes = value) > shared_bytes() - 1024 ? CUDA_ERROR_INVALID_VALUE : 0;
}

typedef struct Launch {
    void (*kernel)(const void *);
    CUlaunchConfig config;
    _Alignas(16) char arguments[256];
    struct Launch *prev, *next;
} Launch;

/* The last block goes first. */
static void run(const Launch *launch) {
    pthread_mutex_lock(&lock);
    for (blockIdx.y = launch->config.gridDimY; blockIdx.y--;)
        for (blockIdx.x = launch->config.gridDimX; blockIdx.x--;)
            run_block(launch->kernel, launch->arguments, (int)launch->config.blockDimX,
                      (int)launch->config.sharedMemBytes);
    pthread_mutex_unlock(&lock);
}

/* ---- Streams, graphs and events ---- */

struct CUgraph_st {
    Launch *launches;
};

struct CUstream_st {
    CUgraph recording;
};

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    IN_CONTEXT;
    CUmodule module = (CUmodule)function;
    if (!config->gridDimX || !config->gridDimY || config->gridDimY > 65535 ||
        (int)config->sharedMemBytes > module->shared_bytes)
        return CUDA_ERROR_INVALID_VALUE;
    if (!module->library) return CUDA_SUCCESS;
    Launch launch = {(void (*)(const void *))dlsym(module->library, "kernel"), *config};
    memcpy(launch.arguments, *arguments, *(const int *)dlsym(module->library, "argument_bytes"));
    if (!config->hStream || !config->hStream->recording) return run(&launch), 0;
    Launch *kept = memcpy(malloc(sizeof launch), &launch, sizeof launch);
    DL_APPEND(config->hStream->recording->launches, kept);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { return *stream = calloc(1, sizeof **stream), 0; }
CUresult cuStreamDestroy(CUstream stream) { return free(stream), 0; }
CUresult cuStreamSynchronize(CUstream stream) { return cuCtxSynchronize(); }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    return *status = stream && stream->recording, 0;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    return stream->recording = calloc(1, sizeof *stream->recording), 0;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    return *graph = stream->recording, stream->recording = NULL, 0;
}

CUresult cuGraphDestroy(CUgraph graph) {
    for (Launch *launch = graph->launches, *next; launch; launch = next) next = launch->next, free(launch);
    return free(graph), 0;
}

/* An executable graph takes the launches of its source, which snug never uses again. */
CUresult cuGraphExecUpdate(CUgraphExec executable, CUgraph graph, CUgraphExecUpdateResultInfo *info) {
    struct CUgraph_st old = *(CUgraph)executable;
    return *(CUgraph)executable = *graph, *graph = old, 0;
}

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    CUgraph empty = calloc(1, sizeof *empty);
    return cuGraphExecUpdate(*executable = (CUgraphExec)empty, graph, NULL);
}

CUresult cuGraphExecDestroy(CUgraphExec executable) { return cuGraphDestroy((CUgraph)executable); }

struct CUevent_st {
    double milliseconds;
};

static double skipped_milliseconds;
static _Thread_local bool is_timing;

/* Replays between two events are skipped, and count as 50 ms each: so timing takes little time. */
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    IN_CONTEXT;
    if (is_timing) return skipped_milliseconds += 50, 0;
    for (const Launch *launch = ((CUgraph)executable)->launches; launch; launch = launch->next) run(launch);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) { return *event = calloc(1, sizeof **event), 0; }
CUresult cuEventDestroy(CUevent event) { return free(event), 0; }
CUresult cuEventSynchronize(CUevent event) { return CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
    return event->milliseconds = skipped_milliseconds, is_timing = !is_timing, 0;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    return *milliseconds = (float)(end->milliseconds - start->milliseconds), 0;
}

// NOLINTEND(misc-unused-parameters, performance-no-int-to-ptr, readability-inconsistent-declaration-parameter-name)

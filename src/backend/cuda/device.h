/* The CUDA driver, and the GPU that a program is compiled for. */
#pragma once

#include <cuda.h>

#include "backend/cuda/library.h"
#include "backend/gpu.h"

// clang-format off
#define DRIVER_FUNCTIONS(F) \
    F(cuInit) F(cuGetErrorString) F(cuDeviceGet) F(cuDeviceGetName) F(cuDeviceGetAttribute) \
    F(cuDevicePrimaryCtxRetain) F(cuCtxPushCurrent) F(cuCtxPopCurrent) F(cuCtxSynchronize) \
    F(cuMemAlloc) F(cuMemFree) F(cuMemAllocHost) F(cuMemFreeHost) F(cuMemcpyAsync) F(cuPointerGetAttributes) \
    F(cuModuleLoadData) F(cuModuleUnload) F(cuModuleGetFunction) F(cuFuncSetAttribute) F(cuLaunchKernelEx) \
    F(cuStreamCreate) F(cuStreamDestroy) F(cuStreamSynchronize) F(cuStreamIsCapturing) \
    F(cuStreamBeginCapture) F(cuStreamEndCapture) F(cuGraphDestroy) F(cuGraphInstantiate) F(cuGraphExecUpdate) \
    F(cuGraphLaunch) F(cuGraphExecDestroy) \
    F(cuEventCreate) F(cuEventDestroy) F(cuEventRecord) F(cuEventSynchronize) F(cuEventElapsedTime)
// clang-format on

extern struct Driver { DRIVER_FUNCTIONS(AS_POINTER) } driver;

/* For a function that returns a CUresult. */
#define TRY(call)                    \
    do {                             \
        CUresult result_ = (call);   \
        if (result_) return result_; \
    } while (0)

typedef struct {
    Gpu gpu;
    Pool *pool;
    snug_options options;
    CUcontext context;
    int architecture; /* 90 for sm_90 */
    bool has_wgmma;
    int processors;
    int shared_bytes;        /* of each processor */
    double hertz, bandwidth; /* the second in bytes per second */
    void **handles;          /* by Handle, once a solver has wanted one */
} Device;

typedef enum { OF_CUDNN, OF_CUBLASLT, HANDLES } Handle;

static inline const Device *device_of(const Gpu *gpu) { return (const Device *)gpu; }

const char *driver_message(CUresult result);
void require_success(Pool *pool, CUresult result, const char *doing);

/* The calling thread has the device's context until this child of `pool` is freed. */
Pool *enter_device(Pool *pool, const Device *device);

/* Calls `release(object)` in the device's context when the pool is freed. */
void defer_on_device(Pool *pool, const Device *device, void (*release)(void *), void *object);

/* From the allocator of the options, or else from CUDA, until the pool is freed. NULL for 0 bytes. */
void *device_block(Pool *pool, const Device *device, int64_t bytes);

#include "backend/cuda/device.h"

#include <strings.h>

#include "backend/cuda/program.h"
#include "base/held.h"
#include "base/units.h"

struct Driver driver;
LIBRARY(driver_library, "libcuda", 1, driver, DRIVER_FUNCTIONS);

const char *driver_message(CUresult result) {
    const char *message = NULL;
    if (result) driver.cuGetErrorString(result, &message);
    return result && !message ? "unknown error" : message;
}

void require_success(Pool *pool, CUresult result, const char *doing) {
    if (result)
        fail(pool, result == CUDA_ERROR_OUT_OF_MEMORY ? SNUG_NO_MEMORY : SNUG_INTERNAL, "CUDA cannot %s: %s", doing,
             driver_message(result));
}

/* ---- Contexts and memory ---- */

static void leave_device(void *unused) {
    (void)unused;
    driver.cuCtxPopCurrent(&(CUcontext){0});
}

Pool *enter_device(Pool *pool, const Device *device) {
    Pool *scope = pool_child(pool);
    require_success(pool, driver.cuCtxPushCurrent(device->context), "enter the GPU's context");
    pool_defer(scope, leave_device, NULL);
    return scope;
}

typedef struct {
    CUcontext context;
    void (*release)(void *), *object;
} Deferred;

/* If the driver has shut down with the process, there is nothing left to release. */
static void release_on_device(void *object) {
    const Deferred *deferred = object;
    if (driver.cuCtxPushCurrent(deferred->context)) return;
    deferred->release(deferred->object);
    leave_device(NULL);
}

void defer_on_device(Pool *pool, const Device *device, void (*release)(void *), void *object) {
    pool_defer(pool, release_on_device,
               pool_copy(pool, &(Deferred){device->context, release, object}, 1, sizeof(Deferred)));
}

static void free_memory(void *memory) {
    if (*(CUdeviceptr *)memory) driver.cuMemFree(*(CUdeviceptr *)memory);
}

static void *device_memory(Pool *pool, const Gpu *gpu, int64_t bytes) {
    if (!bytes) return NULL;
    void **memory = NEW(pool, void *, 1);
    defer_on_device(pool, device_of(gpu), free_memory, memory);
    Pool *scope = enter_device(pool, device_of(gpu));
    require_success(pool, driver.cuMemAlloc((CUdeviceptr *)memory, round_up(bytes, SNUG_ALIGNMENT)),
                    pool_printf(scope, "allocate %s", size_text(scope, bytes)));
    pool_free(scope);
    return *memory;
}

void *device_block(Pool *pool, const Device *device, int64_t bytes) {
    const snug_allocator *allocator = &device->options.allocator;
    return allocator->allocate || allocator->release ? hold_block(pool, allocator, bytes)
                                                     : device_memory(pool, &device->gpu, bytes);
}

static CUresult copy_alone(void *to, const void *from, int64_t bytes) {
    TRY(driver.cuCtxSynchronize());
    TRY(driver.cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, NULL));
    return driver.cuCtxSynchronize();
}

static void copy_memory(Pool *pool, const Gpu *gpu, void *to, const void *from, int64_t bytes) {
    Pool *scope = enter_device(pool, device_of(gpu));
    if (bytes) require_success(pool, copy_alone(to, from, bytes), "copy memory");
    pool_free(scope);
}

/* ---- Detection ---- */

static int attribute(CUdevice ordinal, CUdevice_attribute which) {
    int value = 0;
    driver.cuDeviceGetAttribute(&value, which, ordinal);
    return value;
}

static CUresult open_device(Device *device, char *name, int size) {
    CUdevice gpu;
    TRY(driver.cuInit(0));
    TRY(driver.cuDeviceGet(&gpu, device->options.gpu));
    TRY(driver.cuDeviceGetName(name, size, gpu));
    device->architecture = 10 * attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                           attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    device->processors = attribute(gpu, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    device->shared_bytes = attribute(gpu, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
    device->hertz = 1e3 * attribute(gpu, CU_DEVICE_ATTRIBUTE_CLOCK_RATE);
    device->bandwidth = 2e3 * attribute(gpu, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
                        attribute(gpu, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
    /* It is kept for the life of the process, as CUDA's runtime keeps it: making it anew takes most of a second. */
    return driver.cuDevicePrimaryCtxRetain(&device->context, gpu);
}

static bool allows_wgmma(Pool *pool, const char *isa) {
    if (isa && strcasecmp(isa, "sm_80") != 0 && strcasecmp(isa, "sm_90") != 0)
        fail(pool, SNUG_INVALID, "instruction set '%s' is not sm_80 or sm_90", isa);
    return !isa || !strcasecmp(isa, "sm_90");
}

const Gpu *detect_gpu(Pool *pool, const snug_options *options) {
    if (options->device == SNUG_CPU) return NULL;
    char name[128];
    Device *device = NEW(pool, Device, 1);
    *device = (Device){{NULL, load_program, run_program, device_memory, copy_memory},
                       pool,
                       *options,
                       .handles = NEW(pool, void *, HANDLES)};
    device->options.tf32 &= !options->exact;
    const char *failure = load_library(&driver_library);
    if (failure) fail(pool, SNUG_UNSUPPORTED, "cannot use CUDA, since there is no NVIDIA driver: %s", failure);
    if ((failure = driver_message(open_device(device, name, sizeof name))))
        fail(pool, SNUG_UNSUPPORTED, "cannot use CUDA on GPU %d: %s", options->gpu, failure);
    if (device->architecture < 80)
        fail(pool, SNUG_UNSUPPORTED, "cannot use CUDA on the %s: it is sm_%d, and snug needs sm_80 or later", name,
             device->architecture);
    device->has_wgmma = allows_wgmma(pool, options->isa) && device->architecture == 90;
    device->gpu.key = pool_printf(pool, "%s, %s%s%s", name, device->has_wgmma ? "sm_90" : "sm_80",
                                  device->options.tf32 ? ", tf32" : "", options->atomics ? ", atomics" : "");
    return &device->gpu;
}

#include "backend/cuda/compiler.h"

#include <nvrtc.h>
#include <unistd.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/file.h"
#include "base/fork.h"
#include "base/hash.h"
#include "src/backend/cuda/kernels/texts.h"

// clang-format off
#define NVRTC_FUNCTIONS(F) \
    F(nvrtcVersion) F(nvrtcCreateProgram) F(nvrtcCompileProgram) F(nvrtcDestroyProgram) F(nvrtcGetErrorString) \
    F(nvrtcGetProgramLogSize) F(nvrtcGetProgramLog) F(nvrtcGetCUBINSize) F(nvrtcGetCUBIN)
// clang-format on

static struct { NVRTC_FUNCTIONS(AS_POINTER) } nvrtc;
LIBRARY(library, "libnvrtc", CUDA_VERSION / 1000, nvrtc, NVRTC_FUNCTIONS);

static const char *const file_names[] = {KERNEL_NAMES}, *const file_texts[] = {KERNEL_TEXTS};

/* A distinct source. */
typedef struct {
    const Launch *launch;
    const char *path; /* in the cache, or NULL */
    nvrtcProgram program;
    nvrtcResult result;
    CUmodule module;
    CUfunction function;
    UT_hash_handle hh;
} Unit;

typedef struct {
    Pool *pool, *scratch;
    const Device *device;
    const char *options[5];
    const char *folder; /* of the cache, or NULL */
    uint64_t seed;      /* stands for all that a binary depends on but its source */
    Unit *units, **missing;
    int n_missing;
} Build;

static void unload(void *module) { driver.cuModuleUnload(module); }
static void destroy_program(void *program) { nvrtc.nvrtcDestroyProgram(program); }

/* ---- The cache: a file is a binary and its checksum. Trouble with it only costs time. ---- */

static void load_cached(Pool *pool, void *object) {
    Unit *unit = object;
    MappedFile file = map_file(pool, unit->path);
    if (file.size <= sizeof(uint64_t)) return;
    uint64_t checksum = XXH3_64bits(file.data, file.size -= sizeof checksum);
    if (!memcmp(file.data + file.size, &checksum, sizeof checksum) && driver.cuModuleLoadData(&unit->module, file.data))
        unit->module = NULL;
}

typedef struct {
    const char *folder, *path;
    char *bytes; /* with room for the checksum */
    size_t size;
} Binary;

static void store_cached(Pool *pool, void *object) {
    const Binary *binary = object;
    memcpy(binary->bytes + binary->size, &(uint64_t){XXH3_64bits(binary->bytes, binary->size)}, sizeof(uint64_t));
    make_directories(pool, binary->folder);
    replace_file(pool, binary->path, binary->bytes, binary->size + sizeof(uint64_t));
}

/* ---- Compiling ---- */

/* Multiply-adds are fused by hand only, as on the CPU. */
static Build start_build(Pool *pool, const Device *device) {
    const char *failure = load_library(&library);
    if (failure) fail(pool, SNUG_UNSUPPORTED, "cannot use CUDA without its compiler, NVRTC: %s", failure);
    Pool *scratch = pool_child(pool);
    const char *target = pool_printf(scratch, "-arch=sm_%d%s", device->architecture, device->has_wgmma ? "a" : "");
    Build b = {pool,
               scratch,
               device,
               {target, "-std=c++17", "-default-device", "-fmad=false", "-no-cache"},
               cache_path(scratch, "SNUG_KERNEL_CACHE", "kernels")};
    int major = 0, minor = 0;
    nvrtc.nvrtcVersion(&major, &minor);
    b.seed = 1000 * major + minor;
    for (int i = 0; i < COUNT(b.options); i++)
        b.seed = XXH3_64bits_withSeed(b.options[i], strlen(b.options[i]), b.seed);
    for (int i = 0; i < COUNT(file_texts); i++)
        b.seed = XXH3_64bits_withSeed(file_texts[i], strlen(file_texts[i]), b.seed);
    return b;
}

static Unit *unit_of(Build *b, const Launch *launch) {
    Pool *pool = b->scratch;
    size_t size = strlen(launch->source);
    Unit *unit;
    HASH_FIND(hh, b->units, launch->source, size, unit);
    if (unit) return unit;
    unit = pool_copy(pool, &(Unit){launch}, 1, sizeof *unit);
    HASH_ADD_KEYPTR(hh, b->units, launch->source, size, unit);
    XXH128_hash_t key = XXH3_128bits_withSeed(launch->source, size, b->seed);
    if (b->folder)
        unit->path = pool_printf(pool, "%s/%016llx%016llx", b->folder, (unsigned long long)key.high64,
                                 (unsigned long long)key.low64);
    if (unit->path && !access(unit->path, R_OK)) try_in_own_pool(load_cached, unit, NULL);
    if (unit->module) {
        defer_on_device(b->pool, b->device, unload, unit->module);
        return unit;
    }
    if (nvrtc.nvrtcCreateProgram(&unit->program, launch->source, "step.cu", COUNT(file_names), file_texts, file_names))
        fail(pool, SNUG_NO_MEMORY, "out of memory");
    pool_defer(pool, destroy_program, &unit->program);
    APPEND(pool, b->missing, b->n_missing, unit);
    return unit;
}

static _Noreturn void fail_to_compile(const Build *b, const Unit *unit) {
    size_t size = 0;
    nvrtc.nvrtcGetProgramLogSize(unit->program, &size);
    char *log = NEW(b->scratch, char, size + 1);
    nvrtc.nvrtcGetProgramLog(unit->program, log);
    const Node *step = unit->launch->fill->node;
    const char *first_error = strstr(log, "error");
    fail(b->pool, SNUG_INTERNAL, "%s: NVRTC cannot compile the kernel of solver %s (%s): %s",
         step->origin ? step->origin : prim_name(step->prim), step->offer->name,
         nvrtc.nvrtcGetErrorString(unit->result), first_error ? first_error : log);
}

static void load_compiled(const Build *b, Unit *unit) {
    Binary binary = {b->folder, unit->path};
    if (unit->result || (unit->result = nvrtc.nvrtcGetCUBINSize(unit->program, &binary.size))) fail_to_compile(b, unit);
    binary.bytes = NEW(b->scratch, char, binary.size + sizeof(uint64_t));
    if ((unit->result = nvrtc.nvrtcGetCUBIN(unit->program, binary.bytes))) fail_to_compile(b, unit);
    require_success(b->pool, driver.cuModuleLoadData(&unit->module, binary.bytes), "load a kernel");
    defer_on_device(b->pool, b->device, unload, unit->module);
    if (binary.path) try_in_own_pool(store_cached, &binary, NULL);
}

static CUresult find_function(Unit *unit) {
    TRY(driver.cuModuleGetFunction(&unit->function, unit->module, "kernel"));
    return driver.cuFuncSetAttribute(unit->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                     unit->launch->grid.shared_bytes);
}

void compile_launches(Pool *pool, const Device *device, Launch *launches, int count) {
    Build b = start_build(pool, device);
    for (int i = 0; i < count; i++)
        if (launches[i].source) unit_of(&b, &launches[i]);
#pragma omp parallel for schedule(dynamic) if (b.n_missing > 1 && may_use_threads())
    for (int i = 0; i < b.n_missing; i++)
        b.missing[i]->result = nvrtc.nvrtcCompileProgram(b.missing[i]->program, COUNT(b.options), b.options);
    for (int i = 0; i < b.n_missing; i++) load_compiled(&b, b.missing[i]);
    for (Unit *unit = b.units; unit; unit = unit->hh.next) require_success(pool, find_function(unit), "load a kernel");
    for (int i = 0; i < count; i++)
        if (launches[i].source) launches[i].function = unit_of(&b, &launches[i])->function;
    pool_free(b.scratch);
}

/* All that the rest of snug knows of a GPU back end. */
#pragma once

#include "backend/request.h"
#include "graph/plan.h"

typedef struct Gpu Gpu;
typedef struct GpuProgram GpuProgram;

struct Gpu {
    const char *key; /* the model and all options that a timing depends on */

    /* Compiles the kernels of the plan's main block. The pool owns the program, and its blocks of device memory. */
    GpuProgram *(*load)(Pool *pool, const Gpu *gpu, const Plan *plan, void **persistent);

    /* With no run, it only waits for `stream`. Returns the driver's complaint, or NULL. After waiting, `faulty`
     * gets a step that has met an index out of range since the last wait, or NULL. */
    const char *(*run)(GpuProgram *program, const RunRequest *run, void *stream, const Node **faulty);

    void *(*allocate)(Pool *pool, const Gpu *gpu, int64_t bytes); /* until the pool is freed; NULL for 0 bytes */

    /* In any direction, after all earlier work of the device and before all later work. */
    void (*copy)(Pool *pool, const Gpu *gpu, void *to, const void *from, int64_t bytes);
};

/* NULL if the options ask for the CPU. Fails if they ask for a GPU that is not there. */
const Gpu *detect_gpu(Pool *pool, const snug_options *options);

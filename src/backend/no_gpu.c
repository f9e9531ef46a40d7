/* Stands in for cuda/ in a build without it. */
#include "backend/solver.h"

const Solver *const gpu_solvers[] = {NULL};

const Gpu *detect_gpu(Pool *pool, const snug_options *options) {
    if (options->device == SNUG_CPU) return NULL;
    fail(pool, SNUG_UNSUPPORTED, "cannot use CUDA: this build has no such back end, which needs -Dcuda=enabled");
}

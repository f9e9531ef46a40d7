/* Turns sources into kernels, with NVRTC and a cache on disk. */
#pragma once

#include "backend/cuda/script.h"

/* Gives each launch that has a source its function, which lasts as long as the pool. The thread has the context. */
void compile_launches(Pool *pool, const Device *device, Launch *launches, int count);

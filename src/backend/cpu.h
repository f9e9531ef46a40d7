/* The processor that a program is compiled for. */
#pragma once

#include "backend/kernels/kernels.h"
#include "graph/plan.h"

typedef struct {
    const Kernels *kernels;
    Machine machine;
} Cpu;

/* The cost model counts cycles of a core that starts two vector multiply-adds in each. It times nothing, so that the
 * same graph always gets the same plan. */
#define CYCLE 0.25e-9

/* `isa` caps the instruction set, as $SNUG_ISA does if it is NULL. `threads` 0 means all that the process may use. */
const Cpu *detect_cpu(Pool *pool, const char *isa, int threads);

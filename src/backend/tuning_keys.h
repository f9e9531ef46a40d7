/* The keys of the tuning database: all that a timing depends on, in text that a person can read. */
#pragma once

#include "backend/choose.h"

extern const char *const direction_names[];

/* The processor's model, the instruction set and the thread count. */
const char *machine_key(Pool *pool, const Cpu *cpu);

/* Of a convolution or matmul that has no solver yet: the machine, then " | ", its geometry, operands and epilogue. */
const char *problem_key(Pool *pool, const Node *step, const char *machine);

/* As snug_options.solver takes it: "implicit_gemm" or "winograd:2". */
const char *candidate_name(Pool *pool, Candidate candidate);

/* The name and the solver's revision. */
const char *candidate_key(Pool *pool, Candidate candidate);

/* Lets a series of GEMMs prefetch two boxes of channels-last images, a portion each. */
#pragma once

#include "backend/walk.h"

typedef struct {
    const float *first;
    int64_t count, stride, floats;
} Lines;

typedef struct {
    Lines boxes[2];
    int box;
    int64_t done, portion; /* floats */
} Lookahead;

/* For boxes of the job's result and of its input 0, over `calls` GEMMs. Either may be empty. */
Lookahead plan_lookahead(const Job *job, const Box *result, const Box *input, int64_t calls);

/* Replaces what the GEMM was to prefetch, while there is anything left. */
void take_portion(Lookahead *lookahead, Gemm *gemm);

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

/* For a box of each of two tensors, over `calls` GEMMs. Either may be empty. */
Lookahead plan_lookahead(const Tensor *first, const Box *first_box, const Tensor *second, const Box *second_box,
                         int64_t calls);

/* Replaces what the GEMM was to prefetch, while there is anything left. */
void take_portion(Lookahead *lookahead, Gemm *gemm);

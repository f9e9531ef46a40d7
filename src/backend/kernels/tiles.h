/* What the register tiles of the kernels share. */
#pragma once

#include "backend/kernels/simd.h"

enum { MAX_ROWS = 8, CACHE_LINE = 64 }; /* more row pointers would not fit the registers */

#if PANEL_VECTORS > 2
#define EACH_WIDTH(X, rows) X(rows, 1) X(rows, 2) X(rows, 3) X(rows, 4)
#else
#define EACH_WIDTH(X, rows) X(rows, 1) X(rows, 2)
#endif

// clang-format off
#define EACH_TILE(X) EACH_WIDTH(X, 1) EACH_WIDTH(X, 2) EACH_WIDTH(X, 3) EACH_WIDTH(X, 4) \
                     EACH_WIDTH(X, 5) EACH_WIDTH(X, 6) EACH_WIDTH(X, 7) EACH_WIDTH(X, 8)
// clang-format on

/* Walks through a GEMM's upcoming memory, a little with each step of the depth. */
typedef struct {
    uintptr_t at, step;
} Prefetcher;

INLINE Prefetcher start_prefetching(const Gemm *g, int64_t steps) {
    if (!g->upcoming_bytes) return (Prefetcher){(uintptr_t)g->b, 0};
    return (Prefetcher){(uintptr_t)g->upcoming, min64(ceil_div(g->upcoming_bytes, max64(steps, 1)), CACHE_LINE)};
}

INLINE void prefetch_next(Prefetcher *prefetcher) {
    __builtin_prefetch((const void *)prefetcher->at, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
    prefetcher->at += prefetcher->step;
}

INLINE void prefetch_tile(const float *row, int64_t stride, int rows, int vectors, bool for_writing) {
    UNROLL for (int i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < vectors * LANES; j += CACHE_LINE / sizeof *row) for_writing
            ? __builtin_prefetch(row + j, 1)
            : __builtin_prefetch(row + j);
        ADVANCE(row, stride);
    }
}

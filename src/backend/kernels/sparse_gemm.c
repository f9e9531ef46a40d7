/* A GEMM that skips the zeros of a, of which a ReLU leaves about half. It takes one row at a time, so each multiply-add
 * loads its own vector of b: that runs near the peak only while b stays in L1. */
#include "backend/kernels/simd.h"

/* A row's terms are found this many rows early, so that its loop never waits for the vector units to say. */
enum { EARLY = 2 };

INLINE uint64_t nonzeros_of(const float *a, int64_t depth) {
    uint64_t bits = 0;
    if (depth == SPARSE_DEPTH)
        UNROLL for (int k = 0; k < SPARSE_DEPTH; k += LANES) bits |= (uint64_t)nonzero_lanes(load(a + k)) << k;
    else
        EACH_VECTOR(k, count, depth, bits |= (uint64_t)nonzero_lanes(load_some(a + k, count)) << k);
    return bits;
}

/* The end of each row's loop is mispredicted, so every instruction between two rows counts. Hence `only_adds`, for the
 * calls that add a part of the depth to c and no more. */
INLINE void multiply_rows(const Gemm *g, const float *const *a, uint64_t kept, int vectors, int last, bool only_adds) {
    const Finish finish = only_adds ? (Finish){.lo = -INFINITY, INFINITY} : g->finish;
    const float *addend = finish.addend, *const *end = a + g->m;
    float *c = g->c;
    Prefetcher ahead = start_prefetching(g, g->m * g->depth * 3 / 8);
    uint64_t next = nonzeros_of(a[0], g->depth), after = nonzeros_of(a[1], g->depth);
    for (; a != end; a++, c += g->c_row) {
        uint64_t terms = next | kept;
        next = after;
        after = nonzeros_of(a[EARLY], g->depth);

        vf32 sums[SPARSE_VECTORS];
        UNROLL for (int j = 0; j < vectors; j++) sums[j] = splat(0);
        for (const float *row = *a; terms; terms &= terms - 1) {
            int64_t k = __builtin_ctzll(terms);
            const float *b = g->b;
            ADVANCE(b, k * g->b_step);
            vf32 x = splat(row[k]);
            prefetch_next(&ahead);
            UNROLL for (int j = 0; j < vectors; j++) sums[j] = multiply_add(x, load(b + j * LANES), sums[j]);
        }
        finish_tile(sums, 1, 1, vectors, last, &finish, finish.bias, only_adds ? c : addend, c, 0);
        addend = moved(addend, finish.addend_stride);
    }
}

INLINE void multiply(const Gemm *g, const float *const *a, uint64_t kept, int vectors) {
    const Finish *f = &g->finish;
    int last = (int)g->n - (vectors - 1) * LANES;
    if (last < LANES || kept)
        multiply_rows(g, a, kept, vectors, last, false);
    else if (f->addend == g->c && f->addend_stride == g->c_row && !f->bias && f->lo == -INFINITY && f->hi == INFINITY)
        multiply_rows(g, a, 0, vectors, LANES, true);
    else
        multiply_rows(g, a, 0, vectors, LANES, false);
}

#define EACH_WIDTH(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10)
#define DEFINE_ROWS(vectors)                                                             \
    static void rows_of_##vectors(const Gemm *g, const float *const *a, uint64_t kept) { \
        multiply(g, a, kept, vectors);                                                   \
    }
#define LIST_ROWS(vectors) [vectors] = rows_of_##vectors,

EACH_WIDTH(DEFINE_ROWS)

void KERNEL(sparse_gemm)(const Gemm *g, bool keeps_zeros) {
    static void (*const by_width[])(const Gemm *, const float *const *, uint64_t) = {EACH_WIDTH(LIST_ROWS)};
    const float *a[SPARSE_ROWS + EARLY];
    for (int64_t i = 0; i < g->m; i++) a[i] = g->rows ? g->rows[i] + g->a_row : g->a + i * g->a_row;
    for (int i = 0; i < EARLY; i++) a[g->m + i] = g->rows ? g->rows[0] + g->a_row : g->a;
    by_width[ceil_div(g->n, LANES)](g, a, keeps_zeros ? UINT64_MAX >> (SPARSE_DEPTH - g->depth) : 0);
}

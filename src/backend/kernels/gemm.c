/* The one microkernel behind matmul, implicit GEMM and Winograd. */
#include "backend/kernels/simd.h"

enum { MAX_ROWS = 8 }; /* more row pointers would not fit the registers */

#if PANEL_VECTORS > 2
#define EACH_WIDTH(X, rows) X(rows, 1) X(rows, 2) X(rows, 3) X(rows, 4)
#else
#define EACH_WIDTH(X, rows) X(rows, 1) X(rows, 2)
#endif

// clang-format off
#define EACH_TILE(X) EACH_WIDTH(X, 1) EACH_WIDTH(X, 2) EACH_WIDTH(X, 3) EACH_WIDTH(X, 4) \
                     EACH_WIDTH(X, 5) EACH_WIDTH(X, 6) EACH_WIDTH(X, 7) EACH_WIDTH(X, 8)
// clang-format on

/* A tile's sums, a row of b and one element of a fit the registers. */
#define TILE_ROWS(vectors) ((REGISTERS - 1) / (vectors)-1 < MAX_ROWS ? (REGISTERS - 1) / (vectors)-1 : MAX_ROWS)

const int KERNEL(tile_rows)[PANEL_VECTORS + 1] = {
    0,
    TILE_ROWS(1),
    TILE_ROWS(2),
#if PANEL_VECTORS > 2
    TILE_ROWS(3),
    TILE_ROWS(4),
#endif
};

INLINE void start_sums(vf32 *sums, const float *bias, int rows, int vectors, int last) {
    UNROLL for (int j = 0; j < vectors; j++) {
        vf32 x = bias ? load_some(bias + j * LANES, j == vectors - 1 ? last : LANES) : splat(0);
        UNROLL for (int i = 0; i < rows; i++) sums[i * vectors + j] = x;
    }
}

INLINE void multiply(const Gemm *g, int64_t row, int rows, int vectors, Prefetcher *prefetcher) {
    vf32 sums[MAX_ROWS * PANEL_VECTORS];
    const Finish *f = &g->finish;
    int last = (int)g->n - (vectors - 1) * LANES;
    start_sums(sums, f->bias, rows, vectors, last);
    const float *addend = moved(f->addend, row * f->addend_stride);
    float *c = g->c + row * g->c_row;
    prefetch_tile(c, g->c_row, rows, vectors, true);
    if (addend && addend != c) prefetch_tile(addend, f->addend_stride, rows, vectors, false);
    const float *b = g->b;
    Prefetcher ahead = *prefetcher;
    for (int64_t tap = 0; tap < g->taps; tap++) {
        const float *a[MAX_ROWS], *next = g->rows ? NULL : g->a + tap * g->a_tap + row * g->a_row;
        UNROLL for (int i = 0; i < rows; i++) {
            if (g->rows) break;
            a[i] = next;
            ADVANCE(next, g->a_row);
        }
        if (g->rows) UNROLL for (int i = 0; i < rows; i++) a[i] = (g->rows + tap * g->a_tap + row)[i] + g->a_row;
        const float *end = b + g->depth * g->b_step;
        for (int64_t k = 0; b != end; k += g->a_step, b += g->b_step) {
            vf32 w[PANEL_VECTORS];
            UNROLL for (int j = 0; j < vectors; j++) w[j] = load(b + j * LANES);
            /* A narrow tile has no load to spare. */
            if (vectors > 1) prefetch_next(&ahead);
            UNROLL for (int i = 0; i < rows; i++) {
                vf32 x = splat(a[i][k]);
                UNROLL for (int j = 0; j < vectors; j++) sums[i * vectors + j] =
                    multiply_add(x, w[j], sums[i * vectors + j]);
            }
        }
    }
    *prefetcher = ahead;
    if (last == LANES)
        finish_tile(sums, rows, rows, vectors, LANES, f, NULL, addend, c, g->c_row);
    else
        finish_tile(sums, rows, rows, vectors, last, f, NULL, addend, c, g->c_row);
}

/* Computes `tiles` tiles from `row` on. */
typedef void Tiles(const Gemm *g, int64_t row, int64_t tiles, Prefetcher *prefetcher);

#define DEFINE_TILES(rows, vectors)                                                                           \
    static void tiles_##rows##x##vectors(const Gemm *g, int64_t row, int64_t tiles, Prefetcher *prefetcher) { \
        for (; (rows) <= TILE_ROWS(vectors) && tiles > 0; tiles--, row += (rows))                             \
            multiply(g, row, rows, vectors, prefetcher);                                                      \
    }
#define LIST_TILES(rows, vectors) [vectors][rows] = tiles_##rows##x##vectors,

EACH_TILE(DEFINE_TILES)
static Tiles *const tiles_of[PANEL_VECTORS + 1][MAX_ROWS + 1] = {EACH_TILE(LIST_TILES)};

/* With few terms, setting up a tile would take about as long as its products. So this takes the terms
 * from one list, in the same order. It does only whole tiles, and returns their rows. */
enum { SHALLOW = 32 };

INLINE int64_t multiply_shallow(const Gemm g, int vectors, int last) {
    const int rows = TILE_ROWS(vectors);
    int64_t offsets[SHALLOW], terms = 0, row = 0;
    for (int64_t tap = 0; tap < g.taps; tap++)
        for (int64_t k = 0; k < g.depth; k++) offsets[terms++] = tap * g.a_tap + k * g.a_step;
    Prefetcher ahead = start_prefetching(&g, g.m / rows * terms);
    for (; row + rows <= g.m; row += rows) {
        vf32 sums[MAX_ROWS * PANEL_VECTORS];
        start_sums(sums, g.finish.bias, rows, vectors, last);
        /* A wide tile stores faster than the processor would fetch for it. */
        if (vectors > 2) prefetch_tile(g.c + (row + 4 * rows) * g.c_row, g.c_row, rows, vectors, true);
        const float *a[MAX_ROWS], *next = g.a + row * g.a_row, *b = g.b;
        UNROLL for (int i = 0; i < rows; i++) {
            a[i] = next;
            ADVANCE(next, g.a_row);
        }
        for (const int64_t *at = offsets; at < offsets + terms; at++, b += g.b_step) {
            if (vectors > 1) prefetch_next(&ahead);
            UNROLL for (int i = 0; i < rows * vectors; i++) sums[i] =
                multiply_add(splat(a[i / vectors][*at]), load(b + i % vectors * LANES), sums[i]);
        }
        finish_tile(sums, rows, rows, vectors, last, &g.finish, NULL,
                    moved(g.finish.addend, row * g.finish.addend_stride), g.c + row * g.c_row, g.c_row);
    }
    return row;
}

static __attribute__((noinline)) int64_t shallow_rows(const Gemm *g) {
    if (g->n == LANES) return multiply_shallow(*g, 1, LANES);
    if (g->n == PANEL_VECTORS * LANES) return multiply_shallow(*g, PANEL_VECTORS, LANES);
    return g->n < LANES ? multiply_shallow(*g, 1, (int)g->n) : multiply_shallow(*g, 2, (int)g->n - LANES);
}

/* The rows are dealt out evenly, since a tile of one or two would wait for its own sums. */
static void multiply_rows(const Gemm *gemm) {
    int vectors = (int)ceil_div(gemm->n, LANES);
    bool is_shallow = (vectors <= 2 || (gemm->n == PANEL_VECTORS * LANES && gemm->taps > 1)) && !gemm->rows &&
                      gemm->taps * gemm->depth <= SHALLOW && gemm->m >= SHALLOW;
    int64_t done = is_shallow ? shallow_rows(gemm) : 0, left = gemm->m - done;
    if (!left) return;
    int64_t tiles = ceil_div(left, KERNEL(tile_rows)[vectors]), rows = left / tiles, taller = left % tiles;
    Prefetcher prefetcher = start_prefetching(gemm, tiles * gemm->taps * gemm->depth);
    if (taller) tiles_of[vectors][rows + 1](gemm, done, taller, &prefetcher);
    tiles_of[vectors][rows](gemm, done + taller * (rows + 1), tiles - taller, &prefetcher);
}

/* Rounding errors pile up along a chain of additions, so a long one is summed in parts. */
enum { LONGEST_CHAIN = 512, PART = 256 };

static void multiply_in_parts(const Gemm *g) {
    for (int64_t tap = 0, tap_step = max64(PART / g->depth, 1); tap < g->taps; tap += tap_step) {
        for (int64_t k = 0; k < g->depth; k += PART) {
            Gemm part = *g;
            part.taps = min64(tap_step, g->taps - tap);
            part.depth = min64(PART, g->depth - k);
            part.b += (tap * g->depth + k) * g->b_step;
            if (g->rows) {
                part.rows += tap * g->a_tap;
                part.a_row += k * g->a_step;
            } else {
                part.a += tap * g->a_tap + k * g->a_step;
            }
            if (tap || k) part.finish = (Finish){NULL, g->c, g->c_row, g->finish.lo, g->finish.hi};
            if (tap + tap_step < g->taps || k + PART < g->depth) part.finish.lo = -INFINITY, part.finish.hi = INFINITY;
            multiply_rows(&part);
        }
    }
}

void KERNEL(gemm)(const Gemm *gemm) {
    (gemm->taps * gemm->depth > LONGEST_CHAIN ? multiply_in_parts : multiply_rows)(gemm);
}

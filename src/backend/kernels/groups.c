/* Grouped convolutions whose vectors hold several groups each. */
#include "backend/kernels/simd.h"

enum { ROWS = REGISTERS / 4, TERMS = 9 };

/* Lanes that are not used may pick any. */
INLINE vf32 pick(vf32 x, vi32 lanes) { return shuffle(x, x, lanes); }

/* For each lane of a result, the lane of the input where its group starts. */
INLINE vi32 group_starts(const GroupGemm *g) {
    vi32 starts = {0};
    for (int lane = 0, group = 0; group < g->groups; group++)
        for (int j = 0; j < g->columns; j++) starts[lane++] = group * (int)g->gemm.depth;
    return starts;
}

/* The last rows of a short tile repeat the one before. */
INLINE void multiply_groups(const GroupGemm *groups, vi32 starts, int64_t row, int64_t vector, int in, int out) {
    const Gemm *g = &groups->gemm;
    int filled = (int)min64(ROWS, g->m - row);
    int64_t first = g->a_row + vector * groups->groups * g->depth, column = vector * groups->groups * groups->columns;
    const float *b = g->b + vector * g->b_step;
    vf32 sums[ROWS] = {0}, x[ROWS];
    for (int64_t tap = 0; tap < g->taps; tap++) {
        const float *const *rows = g->rows + tap * g->a_tap + row;
        UNROLL for (int i = 0; i < ROWS; i++) x[i] = load_some(rows[i < filled ? i : 0] + first, in);
        for (int k = 0; k < g->depth; k++, b += LANES)
            UNROLL for (int i = 0; i < ROWS; i++) sums[i] = multiply_add(pick(x[i], starts + k), load(b), sums[i]);
    }
    const Finish *f = &g->finish;
    finish_tile(sums, ROWS, filled, 1, out, f, moved(f->bias, column),
                moved(f->addend, row * f->addend_stride + column), g->c + row * g->c_row + column, g->c_row);
}

void KERNEL(group_gemm)(const GroupGemm *g) {
    vi32 starts = group_starts(g);
    int64_t all = g->gemm.n / g->columns;
    for (int64_t row = 0; row < g->gemm.m; row += ROWS) {
        for (int64_t vector = 0, left = all; left > 0; vector++, left -= g->groups) {
            int in = (int)(min64(left, g->groups) * g->gemm.depth), out = (int)(min64(left, g->groups) * g->columns);
            if (in == LANES && out == LANES)
                multiply_groups(g, starts, row, vector, LANES, LANES);
            else
                multiply_groups(g, starts, row, vector, in, out);
        }
    }
}

/* Up to TERMS rows of the gradient, from `first` on; spare sums repeat the first. Unless it `picks`, each lane has a
 * group of its own. */
INLINE void sum_terms(const GroupGemm *groups, int64_t first, int count, bool picks, int in, int out, float *dw) {
    const Gemm *g = &groups->gemm;
    const float *const *rows[TERMS], *dy = g->b;
    const char *upcoming = g->upcoming;
    int64_t channel = g->a_row, lines_per_pixel = ceil_div(g->upcoming_bytes, g->m * CACHE_LINE);
    vi32 lanes[TERMS], starts = picks ? group_starts(groups) : (vi32){0};
    vf32 sums[TERMS] = {0};
    UNROLL for (int i = 0; i < TERMS; i++) {
        int64_t term = first + (i < count ? i : 0);
        rows[i] = g->rows + (picks ? term / g->depth : term) * g->a_tap;
        lanes[i] = starts + (picks ? (int)(term % g->depth) : 0);
    }
    for (int64_t pixel = 0; pixel < g->m; pixel++, dy += g->b_step) {
        for (int64_t i = 0; i < lines_per_pixel; i++, upcoming += CACHE_LINE) __builtin_prefetch(upcoming, 0, 2);
        vf32 gradient = load_some(dy, out);
        UNROLL for (int i = 0; i < TERMS; i++) {
            vf32 x = load_some(rows[i][pixel] + channel, in);
            sums[i] = multiply_add(picks ? pick(x, lanes[i]) : x, gradient, sums[i]);
        }
    }
    Finish finish = {.addend_stride = g->c_row, .lo = -INFINITY, .hi = INFINITY};
    finish_tile(sums, TERMS, count, 1, out, &finish, NULL, g->finish.addend ? dw : NULL, dw, g->c_row);
}

void KERNEL(group_gradient)(const GroupGemm *g, int64_t first, int64_t terms) {
    int out = (int)g->gemm.n, in = (int)(out / g->columns * g->gemm.depth);
    for (int64_t term = 0; term < terms; term += TERMS) {
        int count = (int)min64(TERMS, terms - term);
        float *dw = g->gemm.c + term * g->gemm.c_row;
        if (in < LANES || out < LANES)
            sum_terms(g, first + term, count, true, in, out, dw);
        else if (g->columns > 1)
            sum_terms(g, first + term, count, true, LANES, LANES, dw);
        else
            sum_terms(g, first + term, count, false, LANES, LANES, dw);
    }
}

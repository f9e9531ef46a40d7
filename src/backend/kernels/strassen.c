/* One level of Strassen's scheme, in Winograd's form, wholly in registers. A block is two neighbouring rows, two
 * neighbouring terms and two vectors of columns, and takes 7 products and 8 additions in place of 8 products. That pays
 * where the adders work beside the multipliers. */
#include "backend/kernels/folds.h"

enum { PRODUCTS = 7, WIDTH = PANEL_VECTORS * LANES, MOST_PAIRS = REGISTERS >= 32 ? 3 : 1 };

#ifndef HAS_SPARE_ADDERS
#define HAS_SPARE_ADDERS false
#endif

bool KERNEL(has_spare_adders)(void) { return HAS_SPARE_ADDERS; }

/* The compiler would otherwise add scalars and repeat their sum, which takes a shuffle. */
INLINE vf32 repeat(const float *x) {
    vf32 lanes = splat(*x);
#ifdef __x86_64__
    __asm__("" : "+v"(lanes));
#endif
    return lanes;
}

/* In this order, the sums and the operands of three pairs of rows just fit the registers. */
INLINE void add_block(vf32 *m, const float *upper, const float *lower, const vf32 *b, const vf32 *t) {
    vf32 a11 = repeat(upper), a21 = repeat(lower);
    m[0] = multiply_add(a11, b[0], m[0]);
    m[6] = multiply_add(a11 - a21, t[2], m[6]);
    vf32 a22 = repeat(lower + 1);
    m[3] = multiply_add(a22, t[3], m[3]);
    vf32 s = a21 + a22;
    m[4] = multiply_add(s, t[0], m[4]);
    s -= a11;
    m[5] = multiply_add(s, t[1], m[5]);
    vf32 a12 = repeat(upper + 1);
    m[1] = multiply_add(a12, b[2], m[1]);
    m[2] = multiply_add(a12 - s, b[3], m[2]);
}

INLINE void combine_products(const vf32 *m, vf32 *sums) {
    vf32 shared = m[0] + m[5], lower = shared + m[6];
    sums[0] = m[0] + m[1];
    sums[1] = shared + m[4] + m[2];
    sums[2] = lower - m[3];
    sums[3] = lower + m[4];
}

INLINE void multiply(const Gemm *g, int64_t row, int64_t column, int pairs, Prefetcher *prefetcher) {
    const Finish *f = &g->finish;
    const float *addend = moved(f->addend, row * f->addend_stride + column), *a[2 * MOST_PAIRS];
    const float *next = g->a + row * g->a_row, *b = g->b + column;
    float *c = g->c + row * g->c_row + column;
    prefetch_tile(c, g->c_row, 2 * pairs, 2, true);
    if (addend && addend != c) prefetch_tile(addend, f->addend_stride, 2 * pairs, 2, false);
    UNROLL for (int i = 0; i < 2 * pairs; i++) {
        a[i] = next;
        ADVANCE(next, g->a_row);
    }
    vf32 m[MOST_PAIRS][PRODUCTS], sums[4 * MOST_PAIRS];
    UNROLL for (int i = 0; i < pairs * PRODUCTS; i++) m[i / PRODUCTS][i % PRODUCTS] = splat(0);
    Prefetcher ahead = *prefetcher;
    for (int64_t k = 0; k < g->depth; k += 2, b += 2 * WIDTH) {
        vf32 w[] = {load(b), load(b + LANES), load(b + WIDTH), load(b + WIDTH + LANES)};
        vf32 t[] = {w[1] - w[0], w[3] - (w[1] - w[0]), w[3] - w[1], w[3] - (w[1] - w[0]) - w[2]};
        prefetch_next(&ahead);
        UNROLL for (int i = 0; i < pairs; i++) add_block(m[i], a[2 * i] + k, a[2 * i + 1] + k, w, t);
    }
    *prefetcher = ahead;
    UNROLL for (int i = 0; i < pairs; i++) combine_products(m[i], sums + 4 * i);
    finish_tile(sums, 2 * pairs, 2 * pairs, 2, LANES, f, moved(f->bias, column), addend, c, g->c_row);
}

INLINE void multiply_across(const Gemm *g, int64_t row, int pairs, Prefetcher *prefetcher) {
    for (int64_t column = 0; column < g->n; column += 2 * LANES) multiply(g, row, column, pairs, prefetcher);
}

/* Four pairs go as two and two, since a single one would wait for its own sums. */
void KERNEL(strassen_gemm)(const Gemm *gemm) {
    int64_t left = gemm->m / 2;
    Prefetcher ahead = start_prefetching(gemm, ceil_div(left, MOST_PAIRS) * gemm->depth * gemm->n / (4 * LANES));
#if REGISTERS >= 32
    for (; left >= 3 && left != 4; left -= 3) multiply_across(gemm, gemm->m - 2 * left, 3, &ahead);
    for (; left >= 2; left -= 2) multiply_across(gemm, gemm->m - 2 * left, 2, &ahead);
#endif
    for (; left; left--) multiply_across(gemm, gemm->m - 2 * left, 1, &ahead);
}

/* 0 for a row in which a few terms dwarf the rest: the columns that ignore those would get their rounding errors. That
 * also lets a one-hot row pick its weights exactly. */
INLINE float size_of_row(const float *x, int64_t depth) {
    vf32 squares = splat(0);
    EACH_VECTOR(at, count, depth, squares = multiply_add(load_some(x + at, count), load_some(x + at, count), squares));
    float size = fold_lanes(SNUG_F32, OP_ADD, squares)[0];
    uint32_t sizable = nonzero_lanes((vf32)(squares > splat(size * 0x1p-12f)));
    return 2 * __builtin_popcount(sizable) >= LANES ? size : 0;
}

void KERNEL(match_rows)(const float *x, int64_t stride, int64_t pairs, int64_t depth, bool *alike) {
    for (; pairs > 0; pairs--, x += 2 * stride, alike += 2)
        alike[0] = alike[1] = are_alike(size_of_row(x, depth), size_of_row(x + stride, depth));
}

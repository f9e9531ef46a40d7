/* Folds of a dense row. Long sums of f32 go block by block into a double, so their error does not grow. */
#pragma once

#include "backend/kernels/functions.h"
#include "backend/kernels/typed.h"

enum { BLOCK_VECTORS = 256, CHAINS = 4 };

/* What is folded. Those after PRODUCT are of f32 x - shift. */
typedef enum { PLAIN, PRODUCT, SHIFTED, EXPONENTIATED, EXPONENTIATED_IF_NEGATIVE } Term;

typedef struct {
    Dtype dtype;
    Opcode op;
    Term term;
    const void *x;
    float *y; /* a product's other factor; or NULL, or where an exponentiated term is stored and any other prefetches */
    float shift;
} Series;

INLINE vf32 term_at(Series s, int64_t at, int count) {
    vf32 value = load_typed(s.dtype, s.x, at, count);
    if (s.term == PRODUCT) value *= load_typed(s.dtype, s.y, at, count);
    if (s.term >= SHIFTED) value -= s.shift;
    if (s.term != PRODUCT && s.term < EXPONENTIATED && s.y) __builtin_prefetch(element(s.dtype, s.y, at));
    if (s.term == EXPONENTIATED_IF_NEGATIVE) value = blend(value < 0, value, splat(-INFINITY));
    if (s.term >= EXPONENTIATED) value = vexp2(value * (float)M_LOG2E);
    if (s.term == EXPONENTIATED && s.y) store_some(s.y + at, count, value);
    return value;
}

/* The lanes beyond `count` elements hold the identity. */
INLINE vf32 last_term(Series s, int64_t at, int count) {
    return blend(lane_numbers() < count * lanes_of(s.dtype), term_at(s, at, count), typed_identity(s.dtype, s.op));
}

/* A maximum tests its first operand for NaN, which should not hold up the next term. */
INLINE vf32 join(Series s, vf32 folded, vf32 term) { return combine_typed(s.dtype, s.op, term, folded); }

/* Gives the result in every element. */
INLINE vf32 fold_block(Series s, int64_t at, int64_t end) {
    const int step = per_vector(s.dtype);
    vf32 chains[CHAINS];
    UNROLL for (int j = 0; j < CHAINS; j++) chains[j] = typed_identity(s.dtype, s.op);
    for (; at + CHAINS * step <= end; at += CHAINS * step)
        UNROLL for (int j = 0; j < CHAINS; j++) chains[j] = join(s, chains[j], term_at(s, at + j * step, step));
    for (; at + step <= end; at += step) chains[0] = join(s, chains[0], term_at(s, at, step));
    if (at < end) chains[0] = join(s, chains[0], last_term(s, at, (int)(end - at)));
    return fold_lanes(s.dtype, s.op, join(s, join(s, chains[0], chains[1]), join(s, chains[2], chains[3])));
}

INLINE double sum_blocks(Series s, int64_t length) {
    double total = 0;
    for (int64_t at = 0; at < length; at += BLOCK_VECTORS * LANES)
        total += fold_block(s, at, min64(at + BLOCK_VECTORS * LANES, length))[0];
    return total;
}

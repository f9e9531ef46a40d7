/* The online softmax. Each query has a lane to itself, so nothing is folded across lanes. */
#include "backend/kernels/functions.h"

/* e^x for x <= 0. */
INLINE vf32 decay(vf32 x) { return vexp2(x * (float)M_LOG2E); }

/* A NaN goes into the total but not into the sums, which a guard may still want as zeros. */
INLINE vf32 unless_nan(vf32 weight) { return at_least(splat(0), weight); }

INLINE void scale_rows(float *x, int64_t rows, int vectors, const vf32 *factors) {
    for (; rows > 0; rows--, x += vectors * LANES)
        UNROLL for (int j = 0; j < vectors; j++) store(x + j * LANES, load(x + j * LANES) * factors[j]);
}

INLINE void weigh(const OnlineSoftmax *s, int64_t keys, bool is_first, int vectors) {
    vf32 most[PANEL_VECTORS], total[PANEL_VECTORS], shrink[PANEL_VECTORS];
    float *first = s->scores, *end = first + keys * vectors * LANES;
    /* Starting above -infinity lets a block of hidden keys have weights of 0. */
    UNROLL for (int j = 0; j < vectors; j++) most[j] = is_first ? splat(-__FLT_MAX__) : load(s->most + j * LANES);
    for (const float *x = first; x < end; x += vectors * LANES)
        UNROLL for (int j = 0; j < vectors; j++) most[j] = at_least(most[j], load(x + j * LANES));
    UNROLL for (int j = 0; j < vectors; j++) {
        shrink[j] = is_first ? splat(0) : unless_nan(decay(load(s->most + j * LANES) - most[j]));
        store(s->most + j * LANES, most[j]);
        total[j] = splat(0);
    }
    for (float *x = first; x < end; x += vectors * LANES) {
        UNROLL for (int j = 0; j < vectors; j++) {
            vf32 weight = decay(load(x + j * LANES) - most[j]);
            total[j] += weight;
            store(x + j * LANES, unless_nan(weight));
        }
    }
    UNROLL for (int j = 0; j < vectors; j++) store(
        s->total + j * LANES, is_first ? total[j] : multiply_add(load(s->total + j * LANES), shrink[j], total[j]));
    if (!is_first) scale_rows(s->sums, s->columns, vectors, shrink);
}

void KERNEL(weigh_keys)(const OnlineSoftmax *softmax, int64_t keys, bool is_first) {
    UNROLL for (int vectors = 1; vectors <= PANEL_VECTORS; vectors++) if (softmax->width == vectors * LANES)
        weigh(softmax, keys, is_first, vectors);
}

void KERNEL(scale_columns)(float *x, int64_t rows, int64_t width, const float *factors) {
    for (int64_t j = 0; j < width; j += LANES) {
        vf32 factor = load(factors + j);
        for (int64_t at = j; at < rows * width; at += width) store(x + at, load(x + at) * factor);
    }
}

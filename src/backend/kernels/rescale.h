/* Takes a tile of sums through a Rescaling while it is in registers, one operation at a time. */
#pragma once

#include "backend/kernels/convert.h"

enum { MOST_BYTE_ROWS = 8 };

/* All but `filled` and `last` are known when it is compiled. */
typedef struct {
    vf32 (*sums)[PANEL_VECTORS];
    int rows, vectors;
    int filled, last; /* the rows that exist, and the lanes of the last vector */
} Tile;

#define EACH_SUM(t, i, j) UNROLL for (int j = 0; j < (t).vectors; j++) UNROLL for (int i = 0; i < (t).rows; i++)

/* Adding this leaves a small float rounded, as an integer in the low bits. */
#define ROUNDER 0x1.8p23f

INLINE int lanes_in(Tile t, int vector) { return vector == t.vectors - 1 ? t.last : LANES; }

INLINE vf32 channels_at(Tile t, ChannelValues x, int64_t column, int vector) {
    return x.varies ? load_some(x.at + column + vector * LANES, lanes_in(t, vector)) : splat(*x.at);
}

#ifndef HAS_POSITIVE_CLAMP
INLINE vf32 clamp_positive(vf32 x, vf32 lo, vf32 hi) { return at_most(at_least(x, lo), hi); }
#endif

INLINE void add_rows(Tile t, const char *addend, int64_t stride, int size, uint32_t flip, float weight) {
    UNROLL for (int i = 0; i < t.rows; i++) {
        if (i && i == t.filled) break;
        UNROLL for (int j = 0; j < t.vectors; j++) {
            const char *at = addend + j * LANES * size;
            /* A byte in the low bits of 2^23 is that much more. */
            vf32 x = size == 1
                         ? (vf32)(load_narrow(at, 1, 1, lanes_in(t, j)) ^ (0x4b000000 | flip)) - (0x1p23f + (float)flip)
                         : load_some((const float *)at, lanes_in(t, j));
            t.sums[i][j] = multiply_add(x, splat(weight), t.sums[i][j]);
        }
        ADVANCE(addend, stride * size);
    }
}

INLINE void store_rows(Tile t, float *c, int64_t stride) {
    UNROLL for (int i = 0; i < t.rows; i++) {
        if (i && i == t.filled) break;
        UNROLL for (int j = 0; j < t.vectors; j++) store_some(c + j * LANES, lanes_in(t, j), t.sums[i][j]);
        ADVANCE(c, stride);
    }
}

INLINE void store_levels(Tile t, char *c, int64_t stride, int zero) {
    UNROLL for (int i = 0; i < t.rows; i++) {
        if (i && i == t.filled) break;
        UNROLL for (int j = 0; j < t.vectors; j++)
            store_narrow(c + j * LANES, 1, 1, lanes_in(t, j), (vu32)t.sums[i][j] + zero);
        ADVANCE(c, stride);
    }
}

INLINE void subtract_terms(Tile t, const Terms *terms, int64_t row) {
    const uint32_t *at = terms->at + row * terms->row_stride;
    UNROLL for (int i = 0; i < t.rows; i++) {
        if (i && i == t.filled) break;
        UNROLL for (int j = 0; j < t.vectors; j++) {
            vu32 term =
                terms->varies ? (vu32)load_some((const float *)at + j * LANES, lanes_in(t, j)) : (vu32){0} + *at;
            t.sums[i][j] = (vf32)((vu32)t.sums[i][j] - term);
        }
        ADVANCE(at, terms->row_stride);
    }
}

/* A stage that rounds leaves ROUNDER added. It makes a NaN level 0, as a cast does, but looks for one only if the sums
 * are not known to be finite, or what it does to them is not. */
INLINE void run_stage(Tile t, const ByteGemm *g, int64_t row, const RescaleStage *stage, bool is_finite) {
    vf32 probe = splat(-0.f);
    UNROLL for (int j = 0; j < t.vectors; j++) {
        vf32 scale = channels_at(t, stage->scale, g->column, j), offset = channels_at(t, stage->offset, g->column, j);
        UNROLL for (int i = 0; i < t.rows; i++) t.sums[i][j] = multiply_add(t.sums[i][j], scale, offset);
        probe = multiply_add(scale, offset, probe);
    }
    if (stage->addend == SNUG_F32)
        add_rows(t, (const char *)g->addend + 4 * row * g->addend_row, g->addend_row, 4, 0, stage->weight);
    else if (stage->addend)
        add_rows(t, (const char *)g->addend + row * g->addend_row, g->addend_row, 1,
                 stage->addend == SNUG_S8 ? 0x80 : 0, stage->weight);
    if (stage->rounds) {
        vf32 lo = splat(stage->lo + ROUNDER), hi = splat(stage->hi + ROUNDER);
        if (is_finite && stage->addend != SNUG_F32 && all_finite(probe))
            EACH_SUM (t, i, j) t.sums[i][j] = clamp_positive(t.sums[i][j] + ROUNDER, lo, hi);
        else
            EACH_SUM (t, i, j)
                t.sums[i][j] = blend(is_nan(t.sums[i][j]), splat(ROUNDER - stage->zero),
                                     clamp_positive(t.sums[i][j] + ROUNDER, lo, hi));
    } else if (stage->lo > -INFINITY || stage->hi < INFINITY) {
        EACH_SUM (t, i, j) t.sums[i][j] = vclamp(t.sums[i][j], stage->lo, stage->hi);
    }
}

INLINE void end_stage(Tile t, const RescaleStage *stage) {
    if (stage->rounds)
        EACH_SUM (t, i, j) t.sums[i][j] -= ROUNDER - stage->zero;
}

INLINE void rescale_tile(Tile t, const ByteGemm *g, int64_t row, bool has_integers) {
    const Rescaling *r = g->rescaling;
    const RescaleStage *stage = r->stages;
    for (int i = 0; has_integers && i < r->n_terms; i++) subtract_terms(t, &g->terms[i], row);
    if (r->n_stages) {
        if (has_integers)
            EACH_SUM (t, i, j) t.sums[i][j] = __builtin_convertvector((vi32)t.sums[i][j], vf32);
        run_stage(t, g, row, stage, has_integers);
        while (stage + 1 < r->stages + r->n_stages) {
            end_stage(t, stage);
            bool is_finite = stage->rounds;
            run_stage(t, g, row, ++stage, is_finite);
        }
        if (r->gives_bytes) {
            store_levels(t, (char *)g->c + row * g->c_row, g->c_row, (int)stage->zero);
            return;
        }
        end_stage(t, stage);
    }
    store_rows(t, (float *)g->c + row * g->c_row, g->c_row);
}

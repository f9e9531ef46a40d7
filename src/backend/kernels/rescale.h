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

#ifndef HAS_BYTE_ROWS
INLINE void store_byte_row(char *p, const vf32 *lanes, int vectors, int count, int raise) {
    UNROLL for (int j = 0; j < vectors; j++)
        store_narrow(p + j * LANES, 1, 1, j == vectors - 1 ? count - j * LANES : LANES, (vu32)lanes[j] + raise);
}
#endif

/* A byte in the low bits of 2^23 is that much more. `flip` is 0x80 if they are signed. */
INLINE vf32 load_levels(const char *at, int count, uint32_t flip) {
    return (vf32)(load_narrow(at, 1, 1, count) ^ (0x4b000000 | flip)) - (0x1p23f + (float)flip);
}

INLINE vf32 round_within(vf32 x, const RescaleStage *stage) {
    return clamp_positive(x + ROUNDER, splat(stage->lo + ROUNDER), splat(stage->hi + ROUNDER));
}

INLINE void add_rows(Tile t, const char *addend, int64_t stride, int size, uint32_t flip, float weight) {
    UNROLL for (int i = 0; i < t.rows; i++) {
        if (i && i == t.filled) break;
        UNROLL for (int j = 0; j < t.vectors; j++) {
            const char *at = addend + j * LANES * size;
            vf32 x = size == 1 ? load_levels(at, lanes_in(t, j), flip) : load_some((const float *)at, lanes_in(t, j));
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
        store_byte_row(c, t.sums[i], t.vectors, (t.vectors - 1) * LANES + t.last, zero);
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
        if (is_finite && stage->addend != SNUG_F32 && all_finite(probe))
            EACH_SUM (t, i, j) t.sums[i][j] = round_within(t.sums[i][j], stage);
        else
            EACH_SUM (t, i, j)
                t.sums[i][j] =
                    blend(is_nan(t.sums[i][j]), splat(ROUNDER - stage->zero), round_within(t.sums[i][j], stage));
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

/* ---- The usual rescalings, found out once for all tiles, since shallow sums leave no time for more ---- */

/* A stage that makes levels, and perhaps a second that adds a residual of bytes to them. */
typedef struct {
    vf32 scales[PANEL_VECTORS], offsets[PANEL_VECTORS];
    RescaleStage first, second;
    float scale, offset; /* of the second */
} Requantising;

INLINE bool find_requantising(Tile t, const ByteGemm *g, Requantising *r) {
    const Rescaling *all = g->rescaling;
    const RescaleStage *second = &all->stages[1];
    if (all->n_terms || !all->gives_bytes || all->n_stages > 2 || !all->stages->rounds || all->stages->addend)
        return false;
    if (all->n_stages == 2 && (!is_int8(second->addend) || second->scale.varies || second->offset.varies)) return false;
    r->first = all->stages[0];
    r->second = *second;
    r->scale = all->n_stages == 2 ? *second->scale.at : 0;
    r->offset = all->n_stages == 2 ? *second->offset.at : 0;
    vf32 probe = splat(r->scale * r->offset);
    UNROLL for (int j = 0; j < t.vectors; j++) {
        r->scales[j] = channels_at(t, r->first.scale, g->column, j);
        r->offsets[j] = channels_at(t, r->first.offset, g->column, j);
        probe = multiply_add(r->scales[j], r->offsets[j], probe);
    }
    return all_finite(probe);
}

INLINE vf32 add_residual(const Requantising *r, vf32 rounded, const char *addend, int count) {
    vf32 x = multiply_add(rounded - (ROUNDER - r->first.zero), splat(r->scale), splat(r->offset));
    vf32 levels = load_levels(addend, count, r->second.addend == SNUG_S8 ? 0x80 : 0);
    return round_within(multiply_add(levels, splat(r->second.weight), x), &r->second);
}

INLINE void requantise_tile(Tile t, const Requantising *r, const ByteGemm *g, int64_t row, bool has_residual) {
    int64_t c_row = g->c_row, addend_row = g->addend_row;
    const char *addend = (const char *)g->addend + row * addend_row;
    char *c = (char *)g->c + row * c_row;
    UNROLL for (int i = 0; i < t.rows; i++) {
        UNROLL for (int j = 0; j < t.vectors; j++) {
            vf32 x = __builtin_convertvector((vi32)t.sums[i][j], vf32);
            x = round_within(multiply_add(x, r->scales[j], r->offsets[j]), &r->first);
            t.sums[i][j] = has_residual ? add_residual(r, x, addend + j * LANES, lanes_in(t, j)) : x;
        }
        store_byte_row(c, t.sums[i], t.vectors, (t.vectors - 1) * LANES + t.last,
                       (int)(has_residual ? r->second : r->first).zero);
        ADVANCE(c, c_row);
        if (has_residual) ADVANCE(addend, addend_row);
    }
}

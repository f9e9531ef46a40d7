/* Reductions. */
#include "backend/kernels/folds.h"

typedef vf64 unaligned_vf64 __attribute__((aligned(sizeof(double)), may_alias));

typedef enum { UNCENTRED, BY_ROW, BY_COLUMN } Centring;

typedef struct {
    const Matrix *x, *factors;
    int64_t rows, columns;
    void *out;
    Centring centring;
    const Deviations *deviations; /* unless it is uncentred */
} Folding;

INLINE Dtype result_type(Series s) { return is_half_float(s.dtype) ? SNUG_F32 : s.dtype; }
INLINE bool sums_in_blocks(Series s) { return s.op == OP_ADD && result_type(s) == SNUG_F32; }

INLINE Series moved_by(Series s, int64_t x_step, int64_t y_step) {
    s.x = element(s.dtype, s.x, x_step);
    if (s.term == PRODUCT) s.y += y_step;
    return s;
}

/* Each column is dense. */
INLINE void fold_along(Series s, Folding f) {
    int64_t x_step = f.x->column_stride, y_step = s.term == PRODUCT ? f.factors->column_stride : 0;
    for (int64_t at = 0; at < f.columns; at++, s = moved_by(s, x_step, y_step)) {
        vf32 result = f.rows < per_vector(s.dtype) ? fold_lanes(s.dtype, s.op, last_term(s, 0, (int)f.rows))
                      : sums_in_blocks(s)          ? splat((float)sum_blocks(s, f.rows))
                                                   : fold_block(s, 0, f.rows);
        memcpy(element(result_type(s), f.out, at), &result, sizeof(float) * lanes_of(s.dtype));
    }
}

/* `s` has been moved to the row. */
INLINE vf32 term_in_row(Series s, Folding f, int64_t row, int64_t at, int count) {
    if (f.centring == UNCENTRED) return term_at(s, at, count);
    const Deviations *d = f.deviations;
    const float *centres = (const float *)d->centres.data + row * d->centres.row_stride;
    vf32 x =
        load_typed(s.dtype, s.x, at, count) - (f.centring == BY_ROW ? splat(*centres) : load_some(centres + at, count));
    x = at_most(x, splat(d->ceiling)) * ((const float *)d->row_scales.data)[row * d->row_scales.row_stride];
    return x * (s.term == PRODUCT ? load_some(s.y + at, count) : x);
}

/* Some vectors of columns from `at` on, the last of which has `last` elements. */
INLINE void fold_down(Series s, Folding f, int64_t at, int vectors, int last) {
#define COUNT_IN(j) ((j) == vectors - 1 ? last : step)
    const int step = per_vector(s.dtype);
    int64_t x_step = f.x->row_stride, y_step = s.term == PRODUCT ? f.factors->row_stride : 0;
    vf32 folded[CHAINS + 1];
    /* The thread that last read the results may still hold their lines. */
    UNROLL for (int j = 0; j < vectors; j++) __builtin_prefetch(element(result_type(s), f.out, at + j * step), 1);
    vf64 totals[CHAINS + 1];
    UNROLL for (int j = 0; j < vectors; j++) folded[j] = typed_identity(s.dtype, s.op);
    UNROLL for (int j = 0; j < vectors; j++) totals[j] = (vf64){0};
    for (int64_t row = 0; row < f.rows;) {
        for (int64_t end = min64(row + BLOCK_VECTORS, f.rows); row < end; row++, s = moved_by(s, x_step, y_step))
            UNROLL for (int j = 0; j < vectors; j++) folded[j] =
                join(s, folded[j], term_in_row(s, f, row, at + j * step, COUNT_IN(j)));
        if (!sums_in_blocks(s) || f.rows <= BLOCK_VECTORS) continue;
        UNROLL for (int j = 0; j < vectors; j++) {
            totals[j] += __builtin_convertvector(folded[j], vf64);
            folded[j] = row < f.rows ? splat(0) : __builtin_convertvector(totals[j], vf32);
        }
    }
    UNROLL for (int j = 0; j < vectors; j++) store_typed(result_type(s), f.out, at + j * step, COUNT_IN(j), folded[j]);
#undef COUNT_IN
}

/* Sums, which are by far the commonest, take the odd columns along in their last pass. */
INLINE void fold_columns(Series s, Folding f) {
    const int step = per_vector(s.dtype), most = sums_in_blocks(s) ? CHAINS + 1 : 1;
    for (int64_t at = 0; at < f.columns;) {
        int64_t vectors = ceil_div(f.columns - at, step);
        if (vectors > most && f.columns - at >= CHAINS * step) {
            fold_down(s, f, at, CHAINS, step);
            at += CHAINS * step;
            continue;
        }
        UNROLL for (int i = 1; i <= most; i++) if (i == min64(vectors, most))
            fold_down(s, f, at, i, (int)min64(f.columns - at - (i - 1) * step, step));
        at += most * step;
    }
}

INLINE void fold_matrix(Dtype dtype, Opcode op, Term term, Folding f) {
    Series s = {dtype, op, term, f.x->data, term == PRODUCT ? f.factors->data : NULL};
    f.x->row_stride == 1 && (term != PRODUCT || f.factors->row_stride == 1) ? fold_along(s, f) : fold_columns(s, f);
}

INLINE void fold_typed(Dtype dtype, Opcode op, Folding f) {
    switch (op) {
    case OP_ADD: fold_matrix(dtype, OP_ADD, PLAIN, f); break;
    case OP_MUL: fold_matrix(dtype, OP_MUL, PLAIN, f); break;
    case OP_MAX: fold_matrix(dtype, OP_MAX, PLAIN, f); break;
    default: fold_matrix(dtype, OP_MIN, PLAIN, f);
    }
}

void KERNEL(fold)(Opcode op, const Matrix *x, const Matrix *factors, int64_t rows, int64_t columns, void *out) {
    Folding f = {x, factors, rows, columns, out};
    switch (x->dtype) {
    case SNUG_F16: fold_typed(SNUG_F16, op, f); break;
    case SNUG_BF16: fold_typed(SNUG_BF16, op, f); break;
    case SNUG_F64: fold_typed(SNUG_F64, op, f); break;
    case SNUG_S32: fold_typed(SNUG_S32, op, f); break;
    case SNUG_S64: fold_typed(SNUG_S64, op, f); break;
    default: factors ? fold_matrix(SNUG_F32, OP_ADD, PRODUCT, f) : fold_typed(SNUG_F32, op, f);
    }
}

INLINE void sum_centred(Centring centring, const Deviations *d, int64_t rows, int64_t columns, float *out) {
    Folding f = {&d->x, &d->factors, rows, columns, out, centring, d};
    d->squares ? fold_columns((Series){SNUG_F32, OP_ADD, PLAIN, d->x.data}, f)
               : fold_columns((Series){SNUG_F32, OP_ADD, PRODUCT, d->x.data, d->factors.data}, f);
}

void KERNEL(sum_deviations)(const Deviations *terms, int64_t rows, int64_t columns, float *out) {
    terms->centres.column_stride ? sum_centred(BY_COLUMN, terms, rows, columns, out)
                                 : sum_centred(BY_ROW, terms, rows, columns, out);
}

INLINE void add_to_totals(double *totals, const float *x, float *y, int count) {
    unaligned_vf64 *sums = (unaligned_vf64 *)totals;
    *sums += __builtin_convertvector(load_some(x, count), vf64);
    store_some(y, count, __builtin_convertvector(*sums, vf32));
}

void KERNEL(add_to_totals)(double *totals, const float *x, float *y, int64_t count) {
    EACH_VECTOR(at, some, count, add_to_totals(totals + at, x + at, y + at, some));
}

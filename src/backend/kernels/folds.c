/* Reductions. */
#include "backend/kernels/folds.h"

typedef vf64 unaligned_vf64 __attribute__((aligned(sizeof(double)), may_alias));

typedef struct {
    const Matrix *x, *factors;
    int64_t rows, columns;
    void *out;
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

/* Some vectors of columns from `at` on, with `count` elements in each. */
INLINE void fold_down(Series s, Folding f, int64_t at, int vectors, int count) {
    int64_t x_step = f.x->row_stride, y_step = s.term == PRODUCT ? f.factors->row_stride : 0;
    vf32 folded[CHAINS];
    vf64 totals[CHAINS] = {0};
    UNROLL for (int j = 0; j < vectors; j++) folded[j] = typed_identity(s.dtype, s.op);
    for (int64_t row = 0; row < f.rows;) {
        for (int64_t end = min64(row + BLOCK_VECTORS, f.rows); row < end; row++, s = moved_by(s, x_step, y_step))
            UNROLL for (int j = 0; j < vectors; j++) folded[j] = join(s, folded[j], term_at(s, at + j * count, count));
        if (!sums_in_blocks(s) || f.rows <= BLOCK_VECTORS) continue;
        UNROLL for (int j = 0; j < vectors; j++) {
            totals[j] += __builtin_convertvector(folded[j], vf64);
            folded[j] = row < f.rows ? splat(0) : __builtin_convertvector(totals[j], vf32);
        }
    }
    UNROLL for (int j = 0; j < vectors; j++) store_typed(result_type(s), f.out, at + j * count, count, folded[j]);
}

INLINE void fold_matrix(Dtype dtype, Opcode op, Term term, Folding f) {
    Series s = {dtype, op, term, f.x->data, term == PRODUCT ? f.factors->data : NULL};
    if (f.x->row_stride == 1 && (term != PRODUCT || f.factors->row_stride == 1)) {
        fold_along(s, f);
        return;
    }
    int64_t at = 0, step = per_vector(dtype);
    for (; at + CHAINS * step <= f.columns; at += CHAINS * step) fold_down(s, f, at, CHAINS, (int)step);
    if (sums_in_blocks(s) && at + 2 * step <= f.columns) fold_down(s, f, at, 2, (int)step), at += 2 * step;
    for (; at < f.columns; at += step) fold_down(s, f, at, 1, (int)min64(step, f.columns - at));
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

INLINE void add_to_totals(double *totals, const float *x, float *y, int count) {
    unaligned_vf64 *sums = (unaligned_vf64 *)totals;
    *sums += __builtin_convertvector(load_some(x, count), vf64);
    store_some(y, count, __builtin_convertvector(*sums, vf32));
}

void KERNEL(add_to_totals)(double *totals, const float *x, float *y, int64_t count) {
    EACH_VECTOR(at, some, count, add_to_totals(totals + at, x + at, y + at, some));
}

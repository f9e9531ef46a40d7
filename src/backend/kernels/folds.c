/* Reductions. */
#include "backend/kernels/folds.h"

typedef enum { UNCENTRED, BY_ROW, BY_COLUMN } Centring;

INLINE Dtype result_type(Series s) { return is_half_float(s.dtype) ? SNUG_F32 : s.dtype; }
INLINE bool sums_floats(Dtype dtype, Opcode op) { return op == OP_ADD && (dtype == SNUG_F32 || is_half_float(dtype)); }
INLINE bool lies_along(const Reducing *f) {
    return !f->centres.data && f->x.row_stride == 1 && (!f->factors.data || f->factors.row_stride == 1);
}

INLINE Series moved_by(Series s, int64_t x_step, int64_t y_step) {
    s.x = element(s.dtype, s.x, x_step);
    if (s.term == PRODUCT) s.y = element(s.dtype, s.y, y_step);
    return s;
}

/* Each column is dense. */
INLINE void fold_along(Series s, const Reducing *f) {
    const int64_t x_step = f->x.column_stride, y_step = f->factors.column_stride, rows = f->rows;
    for (int64_t at = 0; at < f->columns; at++, s = moved_by(s, x_step, y_step)) {
        vf32 result = rows < per_vector(s.dtype)   ? fold_lanes(s.dtype, s.op, last_term(s, 0, (int)rows))
                      : sums_floats(s.dtype, s.op) ? splat((float)sum_blocks(s, rows))
                                                   : fold_block(s, 0, rows);
        memcpy(element(result_type(s), f->out, at), &result, sizeof(float) * lanes_of(s.dtype));
    }
}

/* `s` has been moved to the row. */
INLINE vf32 term_in_row(Series s, Centring centring, const Reducing *f, int64_t row, int64_t at, int count) {
    if (centring == UNCENTRED) return term_at(s, at, count);
    const float *centres = row_of(SNUG_F32, &f->centres, row), *scale = row_of(SNUG_F32, &f->row_scales, row);
    vf32 centre = centring == BY_ROW ? splat(*centres) : load_some(centres + at, count);
    vf32 deviation = at_most(load_typed(s.dtype, s.x, at, count) - centre, splat(f->ceiling)) * *scale;
    return deviation * (f->squares ? deviation : load_typed(s.dtype, s.y, at, count));
}

/* Some vectors of columns from `at` on, the last of which has `last` elements. Returns where they end. */
INLINE int64_t fold_down(Series s, Centring centring, const Reducing *f, int64_t at, int vectors, int last) {
#define COUNT_IN(j) ((j) == vectors - 1 ? last : step)
    const int step = per_vector(s.dtype);
    vf32 folded[CHAINS + 1];
    UNROLL for (int j = 0; j < vectors; j++) {
        folded[j] = typed_identity(s.dtype, s.op);
        /* The thread that last read the results may still hold their lines. */
        __builtin_prefetch(element(result_type(s), f->out, at + j * step), 1);
    }
    for (int64_t row = 0; row < f->rows; row++, s = moved_by(s, f->x.row_stride, f->factors.row_stride)) {
        UNROLL for (int j = 0; j < vectors; j++) {
            folded[j] = join(s, folded[j], term_in_row(s, centring, f, row, at + j * step, COUNT_IN(j)));
        }
    }
    UNROLL for (int j = 0; j < vectors; j++) store_typed(result_type(s), f->out, at + j * step, COUNT_IN(j), folded[j]);
    return at + (vectors - 1) * step + last;
#undef COUNT_IN
}

/* Sums, which are by far the commonest, take a few odd columns along in the pass before. */
INLINE void fold_columns(Series s, Centring centring, const Reducing *f) {
    const int step = per_vector(s.dtype);
    const bool is_sum = sums_floats(s.dtype, s.op);
    for (int64_t at = 0, left; (left = f->columns - at) > 0;) {
        if (is_sum && ceil_div(left, step) == CHAINS + 1)
            at = fold_down(s, centring, f, at, CHAINS + 1, (int)left - CHAINS * step);
        else if (left >= CHAINS * step)
            at = fold_down(s, centring, f, at, CHAINS, step);
        else if (is_sum && left > step)
            at = fold_down(s, centring, f, at, 2, (int)min64(left - step, step));
        else
            at = fold_down(s, centring, f, at, 1, (int)min64(left, step));
    }
}

INLINE void fold_matrix(Dtype dtype, Opcode op, Term term, const Reducing *f) {
    Series s = {dtype, op, term, f->x.data, term == PRODUCT ? f->factors.data : NULL};
    lies_along(f) ? fold_along(s, f) : fold_columns(s, UNCENTRED, f);
}

INLINE void fold_typed(Dtype dtype, const Reducing *f) {
    switch (f->op) {
    case OP_ADD: fold_matrix(dtype, OP_ADD, PLAIN, f); break;
    case OP_MUL: fold_matrix(dtype, OP_MUL, PLAIN, f); break;
    case OP_MAX: fold_matrix(dtype, OP_MAX, PLAIN, f); break;
    default: fold_matrix(dtype, OP_MIN, PLAIN, f);
    }
}

INLINE void sum_deviations(Dtype dtype, const Reducing *f) {
    Series s = {dtype, OP_ADD, PRODUCT, f->x.data, f->factors.data};
    f->centres.column_stride ? fold_columns(s, BY_COLUMN, f) : fold_columns(s, BY_ROW, f);
}

static void fold_at_once(const Reducing *f) {
    if (f->centres.data) {
        BY_TYPE(dtype, f->x.dtype, sum_deviations(dtype, f))
        return;
    }
    switch (f->x.dtype) {
    case SNUG_F16: fold_typed(SNUG_F16, f); break;
    case SNUG_BF16: fold_typed(SNUG_BF16, f); break;
    case SNUG_F64: fold_typed(SNUG_F64, f); break;
    case SNUG_S32: fold_typed(SNUG_S32, f); break;
    case SNUG_S64: fold_typed(SNUG_S64, f); break;
    default: f->factors.data ? fold_matrix(SNUG_F32, OP_ADD, PRODUCT, f) : fold_typed(SNUG_F32, f);
    }
}

/* The doubles move a register at a time. GCC would send a pair of them through the stack. */
void KERNEL(add_to_totals)(double *totals, const float *x, float *y, int64_t count) {
    typedef float Floats __attribute__((vector_size(sizeof(Doubles) / 2), aligned(4), may_alias));
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES) {
        union {
            vf64 all;
            Doubles halves[2];
        } terms = {__builtin_convertvector(load(x + at), vf64)};
        UNROLL for (int64_t i = 0; i < 2; i++) {
            int64_t half = at + i * LANES / 2;
            Doubles sums = terms.halves[i] + (Doubles)load((float *)(totals + half));
            store((float *)(totals + half), (vf32)sums);
            *(Floats *)(y + half) = __builtin_convertvector(sums, Floats);
        }
    }
    for (; at < count; at++) y[at] = (float)(totals[at] += x[at]);
}

static Reducing part_from(Reducing f, int64_t row, int64_t column) {
    Matrix *operands[] = {&f.x, &f.factors, &f.centres, &f.row_scales};
    for (int i = 0; i < COUNT(operands); i++) {
        Matrix *m = operands[i];
        if (m->data) m->data = element(m->dtype, m->data, row * m->row_stride + column * m->column_stride);
    }
    f.out = (float *)f.out + column;
    return f;
}

static void sum_down_in_blocks(const Reducing *f) {
    enum { WIDTH = 256 };
    double totals[WIDTH];
    for (int64_t column = 0; column < f->columns; column += WIDTH) {
        memset(totals, 0, sizeof totals);
        for (int64_t row = 0; row < f->rows; row += BLOCK_VECTORS) {
            Reducing block = part_from(*f, row, column);
            block.rows = min64(f->rows - row, BLOCK_VECTORS);
            block.columns = min64(f->columns - column, WIDTH);
            fold_at_once(&block);
            KERNEL(add_to_totals)(totals, block.out, block.out, block.columns);
        }
    }
}

void KERNEL(fold)(const Reducing *reducing) {
    bool is_long_sum = sums_floats(reducing->x.dtype, reducing->op) && reducing->rows > BLOCK_VECTORS;
    is_long_sum && !lies_along(reducing) ? sum_down_in_blocks(reducing) : fold_at_once(reducing);
}

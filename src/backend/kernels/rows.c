/* Reductions and row normalisations. Long sums go block by block into doubles, so their error does not grow. */
#include "backend/kernels/functions.h"

enum { BLOCK_VECTORS = 256, CHAINS = 4 };

typedef enum { PLAIN, SQUARED, EXPONENTIATED, EXPONENTIATED_IF_NEGATIVE } Term;

/* An exponentiated term is also stored in y, if there is one. */
INLINE vf32 term_at(Opcode op, Term term, const float *x, float *y, int64_t at, int count, float shift) {
    vf32 value = load_some(x + at, count) - shift;
    if (term == SQUARED) value *= value;
    if (term == EXPONENTIATED_IF_NEGATIVE) value = blend(value < 0, value, splat(-INFINITY));
    if (term >= EXPONENTIATED) value = vexp2(value * (float)M_LOG2E);
    if (term == EXPONENTIATED && y) store_some(y + at, count, value);
    return count == LANES ? value : blend(lane_numbers() < count, value, splat(identity_of(op)));
}

/* Folds a term of each x[i] - shift. */
INLINE double fold_row(Opcode op, Term term, const float *x, float *y, int64_t length, float shift) {
    double total = identity_of(op);
    for (int64_t at = 0; at < length;) {
        int64_t end = min64(at + BLOCK_VECTORS * LANES, length);
        vf32 chains[CHAINS];
        UNROLL for (int j = 0; j < CHAINS; j++) chains[j] = splat(identity_of(op));
        for (; at + CHAINS * LANES <= end; at += CHAINS * LANES)
            UNROLL for (int j = 0; j < CHAINS; j++) chains[j] =
                combine(op, chains[j], term_at(op, term, x, y, at + j * LANES, LANES, shift));
        EACH_VECTOR(i, count, end - at,
                    chains[0] = combine(op, chains[0], term_at(op, term, x, y, at + i, count, shift)));
        at = end;
        float block =
            combine_lanes(op, combine(op, combine(op, chains[0], chains[1]), combine(op, chains[2], chains[3])));
        total = op == OP_ADD ? total + block : combine(op, splat((float)total), splat(block))[0];
    }
    return total;
}

typedef double vf64 __attribute__((vector_size(2 * sizeof(vf32))));

INLINE void fold_columns(Opcode op, const float *x, int64_t stride, int64_t rows, int vectors, int count, float *out) {
    vf32 folded[CHAINS];
    vf64 totals[CHAINS] = {0};
    UNROLL for (int j = 0; j < vectors; j++) folded[j] = splat(identity_of(op));
    for (int64_t row = 0; row < rows;) {
        for (int64_t end = min64(row + BLOCK_VECTORS, rows); row < end; row++)
            UNROLL for (int j = 0; j < vectors; j++) folded[j] =
                combine(op, folded[j], load_some(x + row * stride + j * LANES, count));
        if (op != OP_ADD || rows <= BLOCK_VECTORS) continue;
        UNROLL for (int j = 0; j < vectors; j++) {
            totals[j] += __builtin_convertvector(folded[j], vf64);
            folded[j] = row < rows ? splat(0) : __builtin_convertvector(totals[j], vf32);
        }
    }
    UNROLL for (int j = 0; j < vectors; j++) store_some(out + j * LANES, count, folded[j]);
}

INLINE void fold_matrix(Opcode op, const Matrix *matrix, int64_t rows, int64_t columns, float *out) {
    const float *x = matrix->data;
    int64_t at = 0, stride = matrix->row_stride;
    if (stride == 1) {
        for (; at < columns; at++) out[at] = (float)fold_row(op, PLAIN, x + at * matrix->column_stride, NULL, rows, 0);
        return;
    }
    for (; at + CHAINS * LANES <= columns; at += CHAINS * LANES)
        fold_columns(op, x + at, stride, rows, CHAINS, LANES, out + at);
    EACH_VECTOR(i, count, columns - at, fold_columns(op, x + at + i, stride, rows, 1, count, out + at + i));
}

void KERNEL(fold)(Opcode op, const Matrix *x, int64_t rows, int64_t columns, float *out) {
    switch (op) {
    case OP_ADD: fold_matrix(OP_ADD, x, rows, columns, out); break;
    case OP_MUL: fold_matrix(OP_MUL, x, rows, columns, out); break;
    case OP_MAX: fold_matrix(OP_MAX, x, rows, columns, out); break;
    default: fold_matrix(OP_MIN, x, rows, columns, out);
    }
}

/* The shift comes in two parts, since one float may hold too few of its digits. */
INLINE void shift_and_scale(const float *x, float *y, int64_t length, float coarse, float fine, float scale) {
    EACH_VECTOR(at, count, length, store_some(y + at, count, (load_some(x + at, count) - coarse - fine) * scale));
}

float KERNEL(softmax)(const float *x, float *y, int64_t count, bool logarithm) {
    float most = (float)fold_row(OP_MAX, PLAIN, x, NULL, count, 0);
    double sum = fold_row(OP_ADD, EXPONENTIATED, x, logarithm ? NULL : y, count, most);
    /* Where the maximum's own 1 swamps the other terms, they are summed again without it. */
    if (logarithm && sum < 1.01)
        shift_and_scale(x, y, count, most,
                        (float)log1p(fold_row(OP_ADD, EXPONENTIATED_IF_NEGATIVE, x, NULL, count, most)), 1);
    else if (logarithm)
        shift_and_scale(x, y, count, most, (float)log(sum), 1);
    else
        shift_and_scale(y, y, count, 0, 0, (float)(1 / sum));
    return most;
}

/* Each pass goes through several rows, so that one row's sum need not wait for another's. */
void KERNEL(standardise)(const Matrix *to, const Matrix *from, int64_t rows, int64_t count, bool centre,
                         float epsilon) {
    enum { ROWS = 8 };
    double per_element = 1 / (double)count;
    for (int64_t first = 0; first < rows; first += ROWS) {
        const float *x = (const float *)from->data + first * from->row_stride;
        float *y = (float *)to->data + first * to->row_stride, means[ROWS] = {0}, fine[ROWS] = {0}, scales[ROWS];
        int64_t n = min64(ROWS, rows - first), stride = from->row_stride;
        for (int i = 0; centre && i < n; i++)
            means[i] = (float)(fold_row(OP_ADD, PLAIN, x + i * stride, NULL, count, 0) * per_element);
        for (int i = 0; i < n; i++) {
            double variance = fold_row(OP_ADD, SQUARED, x + i * stride, NULL, count, means[i]) * per_element;
            /* The mean's rounding error matters only where the mean dwarfs the spread. */
            if (means[i] * means[i] > variance) {
                double rest = fold_row(OP_ADD, PLAIN, x + i * stride, NULL, count, means[i]) * per_element;
                variance = fmax(variance - rest * rest, 0);
                fine[i] = (float)rest;
            }
            scales[i] = (float)variance + epsilon;
        }
        for (int i = 0; i < n; i++) scales[i] = 1 / sqrtf(scales[i]);
        for (int i = 0; i < n; i++)
            shift_and_scale(x + i * stride, y + i * to->row_stride, count, means[i], fine[i], scales[i]);
    }
}

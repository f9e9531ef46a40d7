/* Reductions and row normalisations. Long sums go block by block into doubles, so their error does not grow. */
#include "backend/kernels/functions.h"

enum { BLOCK_VECTORS = 256, CHAINS = 4 };

typedef enum { PLAIN, SQUARED, EXPONENTIATED, EXPONENTIATED_IF_NEGATIVE } Term;

/* If there is a y, an exponentiated term is also stored there. Any other prefetches it. */
INLINE vf32 term_at(Opcode op, Term term, const float *x, float *y, int64_t at, int count, float shift) {
    vf32 value = load_some(x + at, count) - shift;
    if (term < EXPONENTIATED && y) __builtin_prefetch(y + at);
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

/* Lane i is the sum of the lanes of x[i], which are added in the same order for every i. */
INLINE vf32 sum_each(vf32 *x) {
    UNROLL for (int count = LANES / 2; count > 0; count /= 2) {
        UNROLL for (int i = 0; i < count; i++) x[i] = shuffle(x[2 * i], x[2 * i + 1], 2 * lane_numbers()) +
                                                      shuffle(x[2 * i], x[2 * i + 1], 2 * lane_numbers() + 1);
    }
    return x[0];
}

/* A vector of short rows, each of which has a lane for its statistics. */
typedef struct {
    const float *x;
    int64_t stride;
    int rows, vectors, last;
    float coarse[LANES], fine[LANES]; /* the two parts of the mean */
} ShortRows;

INLINE vf32 deviation(const ShortRows *s, int row, int vector, int parts) {
    int count = vector == s->vectors - 1 ? s->last : LANES;
    const float *at = s->x + row * s->stride + vector * LANES;
    vf32 x = vector == s->vectors - 1 ? load_first(at, count) : load(at);
    if (parts > 0) x -= s->coarse[row];
    if (parts > 1) x -= s->fine[row];
    return parts && vector == s->vectors - 1 ? (vf32)((vi32)x & (lane_numbers() < count)) : x;
}

INLINE vf32 mean_deviation(const ShortRows *s, int parts, bool squared) {
    vf32 sums[LANES];
    for (int i = 0; i < LANES; i++) {
        sums[i] = splat(0);
        if (i >= s->rows) continue;
        UNROLL for (int j = 0; j < s->vectors; j++) {
            vf32 x = deviation(s, i, j, parts);
            sums[i] = squared ? multiply_add(x, x, sums[i]) : sums[i] + x;
        }
    }
    return sum_each(sums) * (1 / (float)((s->vectors - 1) * LANES + s->last));
}

/* The second part of the mean takes out the rounding error of the first. */
INLINE void standardise_short(ShortRows s, float *y, int64_t y_stride, int parts, float epsilon) {
    float scales[LANES];
    if (parts) {
        store(s.coarse, mean_deviation(&s, 0, false));
        store(s.fine, mean_deviation(&s, 1, false));
    }
    store(scales, 1 / vsqrt(mean_deviation(&s, parts, true) + epsilon));
    for (int i = 0; i < s.rows; i++, y += y_stride) {
        UNROLL for (int j = 0; j < s.vectors - 1; j++) store(y + j * LANES, deviation(&s, i, j, parts) * scales[i]);
        store_first(y + (s.vectors - 1) * LANES, s.last, deviation(&s, i, s.vectors - 1, parts) * scales[i]);
    }
}

/* Each pass goes through several rows, so that one row's sum need not wait for another's. Meanwhile the results'
 * memory and the next rows are fetched. */
static void standardise_long(const Matrix *to, const Matrix *from, int64_t rows, int64_t count, bool centre,
                             float epsilon) {
    enum { ROWS = 8 };
    double per_element = 1 / (double)count;
    for (int64_t first = 0; first < rows; first += ROWS) {
        float *x = (float *)from->data + first * from->row_stride;
        float *y = (float *)to->data + first * to->row_stride, means[ROWS] = {0}, fine[ROWS] = {0}, scales[ROWS];
        int64_t n = min64(ROWS, rows - first), stride = from->row_stride;
        for (int i = 0; centre && i < n; i++)
            means[i] = (float)(fold_row(OP_ADD, PLAIN, x + i * stride, y + i * to->row_stride, count, 0) * per_element);
        for (int i = 0; i < n; i++) {
            double variance =
                fold_row(OP_ADD, SQUARED, x + i * stride, x + (i + ROWS) * stride, count, means[i]) * per_element;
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

void KERNEL(standardise)(const Matrix *to, const Matrix *from, int64_t rows, int64_t count, bool centre,
                         float epsilon) {
    if (count > CHAINS * LANES) {
        standardise_long(to, from, rows, count, centre, epsilon);
        return;
    }
    float *x = from->data, *y = to->data;
    for (; rows > 0; rows -= LANES, x += LANES * from->row_stride, y += LANES * to->row_stride) {
        for (int64_t at = 0; at < LANES * count; at += CACHE_LINE / sizeof *x) {
            __builtin_prefetch(x + 2 * LANES * from->row_stride + at);
            __builtin_prefetch(y + 2 * LANES * to->row_stride + at, 1);
        }
        UNROLL for (int vectors = 1; vectors <= CHAINS; vectors++) {
            if (ceil_div(count, LANES) != vectors) continue;
            ShortRows s = {x, from->row_stride, (int)min64(rows, LANES), vectors, (int)count - (vectors - 1) * LANES};
            centre ? standardise_short(s, y, to->row_stride, 2, epsilon)
                   : standardise_short(s, y, to->row_stride, 0, epsilon);
        }
    }
}

/* Row normalisations. */
#include "backend/kernels/folds.h"

INLINE double sum_row(Term term, const float *x, float *y, int64_t length, float shift) {
    return sum_blocks((Series){SNUG_F32, OP_ADD, term, x, y, shift}, length);
}

/* The shift comes in two parts, since one float may hold too few of its digits. */
INLINE void shift_and_scale(const float *x, float *y, int64_t length, float coarse, float fine, float scale) {
    EACH_VECTOR(at, count, length, store_some(y + at, count, (load_some(x + at, count) - coarse - fine) * scale));
}

/* A row that fits in a register. For a logarithm, one maximum's 1 is left out of the sum, which it might swamp. */
INLINE float short_softmax(const float *x, float *y, int count, bool logarithm) {
    vf32 row = last_term((Series){SNUG_F32, OP_MAX, PLAIN, x}, 0, count), most = fold_lanes(SNUG_F32, OP_MAX, row);
    vf32 centred = row - most, weights = vexp2(centred * (float)M_LOG2E);
    if (logarithm) {
        vf32 maxima = fold_lanes(SNUG_F32, OP_ADD, blend(centred == 0, splat(1), splat(0)));
        vf32 others = fold_lanes(SNUG_F32, OP_ADD, blend(centred == 0, splat(0), weights));
        store_some(y, count, centred - vlog1p(others + (maxima - 1)));
    } else {
        store_some(y, count, weights / fold_lanes(SNUG_F32, OP_ADD, weights));
    }
    return most[0];
}

float KERNEL(softmax)(const float *x, float *y, int64_t count, bool logarithm) {
    if (count <= LANES) return short_softmax(x, y, (int)count, logarithm);
    float most = fold_block((Series){SNUG_F32, OP_MAX, PLAIN, x}, 0, count)[0];
    double sum = sum_row(EXPONENTIATED, x, logarithm ? NULL : y, count, most);
    /* Where the maximum's own 1 swamps the other terms, they are summed again without it. */
    if (logarithm && sum < 1.01)
        shift_and_scale(x, y, count, most, (float)log1p(sum_row(EXPONENTIATED_IF_NEGATIVE, x, NULL, count, most)), 1);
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
            means[i] = (float)(sum_row(PLAIN, x + i * stride, y + i * to->row_stride, count, 0) * per_element);
        for (int i = 0; i < n; i++) {
            double variance = sum_row(SQUARED, x + i * stride, x + (i + ROWS) * stride, count, means[i]) * per_element;
            /* The mean's rounding error matters only where the mean dwarfs the spread. */
            if (means[i] * means[i] > variance) {
                double rest = sum_row(SHIFTED, x + i * stride, NULL, count, means[i]) * per_element;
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

/* Row normalisations. */
#include "backend/kernels/interleaved.h"

#include "backend/kernels/folds.h"

/* Each pass goes through several rows, so that one row's sum need not wait for another's. */
enum { ROWS = 8 };

/* Some rows, and how each becomes its result. The shift comes in two parts, since one float may hold too few of its
 * digits. */
typedef struct {
    int64_t first, rows;
    float coarse[ROWS], fine[ROWS], scales[ROWS];
} Group;

INLINE void *any_row_of(const Matrix *m, int64_t row) { return row_of(m->dtype, m, row); }

INLINE double sum_row(Dtype dtype, Term term, const Normalising *n, int64_t row, float *y, float shift) {
    return sum_blocks((Series){dtype, OP_ADD, term, row_of(dtype, &n->x, row), y, shift}, n->count);
}

INLINE vf32 with_affine(vf32 x, const float *gamma, const float *beta, int64_t at, int count) {
    if (gamma) x *= load_some(gamma + at, count);
    return beta ? x + load_some(beta + at, count) : x;
}

INLINE void store_result(Dtype dtype, bool rounds_natively, void *y, int64_t at, int count, vf32 x) {
#ifdef HAS_BF16_PRODUCTS
    if (rounds_natively && count == LANES && try_to_store_bf16(element(dtype, y, at), x)) return;
#endif
    (void)rounds_natively;
    store_typed(dtype, y, at, count, x);
}

INLINE void finish_as(Dtype to, Dtype from, const Normalising *n, const Matrix *source, const Group *group) {
    const float *gamma = n->gamma, *beta = n->beta;
    bool rounds_natively = to == SNUG_BF16 && KERNEL(multiplies_bf16)();
    for (int64_t i = 0, length = n->count; i < group->rows; i++) {
        const void *x = row_of(from, source, group->first + i);
        void *y = row_of(to, &n->y, group->first + i);
        float coarse = group->coarse[i], scale = group->scales[i], offset = -group->fine[i] * scale;
        EACH_VECTOR(at, count, length, {
            vf32 scaled = multiply_add(load_typed(from, x, at, count) - coarse, splat(scale), splat(offset));
            store_result(to, rounds_natively, y, at, count, with_affine(scaled, gamma, beta, at, count));
        });
    }
}

INLINE void finish_from(Dtype from, const Normalising *n, const Matrix *source, const Group *group) {
    BY_TYPE(to, n->y.dtype, finish_as(to, from, n, source, group))
}

static void finish(const Normalising *n, const Matrix *source, const Group *group) {
    BY_TYPE(from, source->dtype, finish_from(from, n, source, group));
}

/* ---- Softmax ---- */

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

/* The start is enough to set the processor's own prefetching going. */
INLINE void prefetch_row(Dtype dtype, const Normalising *n, int64_t row) {
    enum { MOST_BYTES = 2048 };
    const char *x = row_of(dtype, &n->x, row);
    for (int64_t at = 0, end = min64(n->count * size_of(dtype), MOST_BYTES); at < end; at += CACHE_LINE)
        __builtin_prefetch(x + at);
}

INLINE void exponentiate(Dtype dtype, const Normalising *n, Group *group) {
    float *most = n->largest + group->first;
    double sums[ROWS];
    for (int64_t i = 0, row = group->first; i < group->rows; i++, row++)
        most[i] = fold_block((Series){dtype, OP_MAX, PLAIN, row_of(dtype, &n->x, row), any_row_of(&n->y, row)}, 0,
                             n->count)[0];
    for (int64_t i = 0, row = group->first; i < group->rows; i++, row++) {
        float *weights = n->is_logarithm ? NULL : row_of(SNUG_F32, &n->room, row);
        prefetch_row(dtype, n, row + group->rows);
        sums[i] = sum_row(dtype, EXPONENTIATED, n, row, weights, most[i]);
    }
    for (int64_t i = 0, row = group->first; i < group->rows; i++, row++) {
        group->scales[i] = n->is_logarithm ? 1 : (float)(1 / sums[i]);
        if (!n->is_logarithm) continue;
        group->coarse[i] = most[i];
        /* Where the maximum's own 1 swamps the other terms, they are summed again without it. */
        group->fine[i] =
            (float)(sums[i] < 1.01 ? log1p(sum_row(dtype, EXPONENTIATED_IF_NEGATIVE, n, row, NULL, most[i]))
                                   : log(sums[i]));
    }
}

void KERNEL(softmax)(const Normalising *n) {
    if (n->count <= LANES && n->x.dtype == SNUG_F32 && n->y.dtype == SNUG_F32) {
        for (int64_t row = 0; row < n->rows; row++)
            n->largest[row] = short_softmax(row_of(SNUG_F32, &n->x, row), row_of(SNUG_F32, &n->y, row), (int)n->count,
                                            n->is_logarithm);
        return;
    }
    for (int64_t first = 0; first < n->rows; first += ROWS) {
        Group group = {first, min64(ROWS, n->rows - first)};
        BY_TYPE(dtype, n->x.dtype, exponentiate(dtype, n, &group))
        finish(n, n->is_logarithm ? &n->x : &n->room, &group);
    }
}

/* ---- Standardising ---- */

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

/* The second part of the mean takes out the rounding error of the first, where the mean dwarfs the spread. */
INLINE vf32 find_variances(ShortRows *s, bool centres) {
    if (!centres) return mean_deviation(s, 0, true);
    vf32 means = mean_deviation(s, 0, false);
    store(s->coarse, means);
    vf32 variances = mean_deviation(s, 1, true);
    vi32 is_dwarfed = (means * means > variances) & (variances > 0);
    if (!nonzero_lanes((vf32)is_dwarfed)) return variances;
    store(s->fine, blend(is_dwarfed, mean_deviation(s, 1, false), splat(0)));
    return mean_deviation(s, 2, true);
}

INLINE void standardise_short(ShortRows s, const Normalising *n, float *y, int parts) {
    const float *gamma = n->gamma, *beta = n->beta;
    float scales[LANES];
    store(scales, 1 / vsqrt(find_variances(&s, parts) + n->epsilon));
    for (int64_t i = 0, stride = n->y.row_stride; i < s.rows; i++, y += stride) {
        UNROLL for (int j = 0; j < s.vectors; j++) {
            int count = j == s.vectors - 1 ? s.last : LANES;
            store_some(y + j * LANES, count,
                       with_affine(deviation(&s, (int)i, j, parts) * scales[i], gamma, beta, j * LANES, count));
        }
    }
}

static void standardise_short_rows(const Normalising *n) {
    for (int64_t row = 0, count = n->count; row < n->rows; row += LANES) {
        float *x = row_of(SNUG_F32, &n->x, row), *y = row_of(SNUG_F32, &n->y, row);
        for (int64_t at = 0; at < LANES * count; at += CACHE_LINE / sizeof *x) {
            __builtin_prefetch(x + 2 * LANES * n->x.row_stride + at);
            __builtin_prefetch(y + 2 * LANES * n->y.row_stride + at, 1);
        }
        UNROLL for (int vectors = 1; vectors <= CHAINS; vectors++) {
            if (ceil_div(count, LANES) != vectors) continue;
            ShortRows s = {x, n->x.row_stride, (int)min64(n->rows - row, LANES), vectors,
                           (int)count - (vectors - 1) * LANES};
            n->centres ? standardise_short(s, n, y, 2) : standardise_short(s, n, y, 0);
        }
    }
}

typedef struct {
    double mean, mean_square;
} Moments;

/* Of a row less `centre`. Meanwhile its result's memory and row `next` are fetched. */
INLINE Moments moments_about(Dtype dtype, const Normalising *n, int64_t row, int64_t next, float centre) {
    enum { BLOCK = BLOCK_VECTORS / CHAINS * 2 * LANES }; /* two chains, no longer than those of any other sum */
    const Series s = {dtype, OP_ADD, SHIFTED, row_of(dtype, &n->x, row), row_of(dtype, &n->x, next), centre};
    const char *y = any_row_of(&n->y, row);
    Moments m = {0};
    for (int64_t at = 0; at < n->count;) {
        const int64_t end = min64(at + BLOCK, n->count);
        vf32 sums[2] = {0}, squares[2] = {0};
        for (; at + 2 * LANES <= end; at += 2 * LANES) {
            UNROLL for (int j = 0; j < 2; j++) {
                vf32 d = term_at(s, at + j * LANES, LANES);
                sums[j] += d;
                squares[j] = multiply_add(d, d, squares[j]);
                __builtin_prefetch(element(dtype, y, at + j * LANES));
            }
        }
        for (; at < end; at += LANES) {
            vf32 d = last_term(s, at, (int)min64(end - at, LANES));
            sums[0] += d;
            squares[0] = multiply_add(d, d, squares[0]);
        }
        m.mean += fold_lanes(SNUG_F32, OP_ADD, sums[0] + sums[1])[0];
        m.mean_square += fold_lanes(SNUG_F32, OP_ADD, squares[0] + squares[1])[0];
    }
    double share = 1 / (double)n->count;
    return (Moments){n->centres ? m.mean * share : 0, m.mean_square * share};
}

/* A row's first element is mostly so near its mean that one pass about it gives the variance, to all but two bits. */
INLINE void find_moments(Dtype dtype, const Normalising *n, Group *group) {
    for (int64_t i = 0, row = group->first; i < group->rows; i++, row++) {
        float centre = n->centres ? load_typed(dtype, row_of(dtype, &n->x, row), 0, 1)[0] : 0;
        Moments m = moments_about(dtype, n, row, row + group->rows, centre);
        if (n->centres && (m.mean * m.mean > 0.8 * m.mean_square || isinf(m.mean_square))) {
            centre += (float)m.mean;
            m = moments_about(dtype, n, row, row + group->rows, centre);
        }
        double variance = m.mean_square - m.mean * m.mean;
        group->coarse[i] = centre;
        group->fine[i] = (float)m.mean;
        group->scales[i] = (float)(variance < 0 ? 0 : variance) + n->epsilon;
    }
    for (int i = 0; i < group->rows; i++) group->scales[i] = 1 / sqrtf(group->scales[i]);
}

void KERNEL(standardise)(const Normalising *n) {
    if (n->count <= CHAINS * LANES && n->x.dtype == SNUG_F32 && n->y.dtype == SNUG_F32) {
        standardise_short_rows(n);
        return;
    }
    for (int64_t first = 0; first < n->rows; first += ROWS) {
        Group group = {first, min64(ROWS, n->rows - first)};
        BY_TYPE(dtype, n->x.dtype, find_moments(dtype, n, &group))
        finish(n, &n->x, &group);
    }
}

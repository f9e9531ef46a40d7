/* The gradients of row normalisations. One loop sums a row and writes an earlier one, which is still in cache, so that
 * memory is read and written at the same time. */
#include "backend/kernels/folds.h"

/* Constants, by which the loops are specialised. */
typedef struct {
    Dtype dtype; /* of dy and x */
    bool is_softmax, has_gamma;
} Form;

typedef struct {
    const void *dy, *x;
    const float *gamma;
    float *dx;
    float centre, scale;
    float offset, slope; /* the result is (g - offset - slope (x - centre)) scale, or x (g - offset) */
} Row;

INLINE float *floats_of(const Matrix *m, int64_t row) { return row_of(SNUG_F32, m, row); }

INLINE Row row_at(Form form, const NormGradient *n, int64_t i) {
    Row row = {row_of(form.dtype, &n->dy, i), row_of(form.dtype, &n->x, i), .dx = floats_of(&n->dx, i)};
    if (form.has_gamma) row.gamma = floats_of(&n->gamma, i);
    if (!form.is_softmax) row.centre = *floats_of(&n->centres, i), row.scale = *floats_of(&n->scales, i);
    return row;
}

INLINE vf32 incoming(Form form, Row row, int64_t at, int count) {
    vf32 dy = load_typed(form.dtype, row.dy, at, count);
    return form.has_gamma ? dy * load_some(row.gamma + at, count) : dy;
}

/* The lanes beyond `count` are 0, even for an infinite centre. */
INLINE vf32 centred(Form form, Row row, int64_t at, int count) {
    vf32 x = load_typed(form.dtype, row.x, at, count);
    return form.is_softmax ? x : count == LANES ? x - row.centre : blend(lane_numbers() < count, x - row.centre, x);
}

INLINE void write_vector(Form form, Row row, int64_t at, int count) {
    vf32 g = incoming(form, row, at, count) - row.offset, x = centred(form, row, at, count);
    store_some(row.dx + at, count, form.is_softmax ? x * g : add_scaled(g, -row.slope, x) * row.scale);
}

/* Returns `next` with its offset and slope. */
INLINE Row sum_and_write(Form form, Row next, bool writes, Row done, int64_t length) {
    double sum = 0, overlap = 0;
    for (int64_t first = 0; first < length; first += BLOCK_VECTORS * LANES) {
        vf32 sums = {0}, overlaps = {0};
        EACH_VECTOR(at, count, min64(length - first, BLOCK_VECTORS * LANES), {
            vf32 g = incoming(form, next, first + at, count);
            sums += g;
            overlaps = multiply_add(g, centred(form, next, first + at, count), overlaps);
            if (writes) write_vector(form, done, first + at, count);
        });
        sum += fold_lanes(SNUG_F32, OP_ADD, sums)[0];
        overlap += fold_lanes(SNUG_F32, OP_ADD, overlaps)[0];
    }
    double share = 1 / (double)length;
    next.offset = (float)(form.is_softmax ? overlap : sum * share);
    next.slope = (float)(overlap * (share * next.scale * next.scale));
    return next;
}

INLINE void fill_rows(Form form, const NormGradient n) {
    Row row = sum_and_write(form, row_at(form, &n, 0), false, (Row){0}, n.count);
    for (int64_t i = 1; i < n.rows; i++) row = sum_and_write(form, row_at(form, &n, i), true, row, n.count);
    EACH_VECTOR(at, count, n.count, write_vector(form, row, at, count));
}

INLINE void fill_typed(Dtype dtype, const NormGradient *n) {
    if (!n->scales.data)
        fill_rows((Form){dtype, .is_softmax = true}, *n);
    else
        n->gamma.data ? fill_rows((Form){dtype, .has_gamma = true}, *n) : fill_rows((Form){dtype}, *n);
}

void KERNEL(norm_gradient)(const NormGradient *gradient) {
    BY_TYPE(dtype, gradient->x.dtype, fill_typed(dtype, gradient));
}

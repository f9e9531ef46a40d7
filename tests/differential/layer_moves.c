/* Moves that sum or compare many elements. */
#include <math.h>

#include "formats/json_text.h"
#include "maker.h"

enum { MAX_PRODUCTS = 4000000 };

static int width(Maker *m) { return one_in(m->dice, 2) ? 8 * roll(m->dice, 1, 5) : roll(m->dice, 1, 70); }

/* ---- Windows and products ---- */

/* Mostly keeps the extents, so that branches can meet again. */
static json_t *window_attrs(Maker *m, const Wire *x, Shape *kernel, bool dilates, bool overpads) {
    int rank = x->shape.rank - 2, size = one_in(m->dice, 3) ? 1 : one_in(m->dice, 6) ? 5 : 3;
    int stride = one_in(m->dice, 5) ? 2 : 1;
    bool odd = one_in(m->dice, 4);
    Shape strides = *kernel = (Shape){rank}, dilations = {rank}, pads = {2 * rank};
    for (int i = 0; i < rank; i++) {
        kernel->dim[i] = odd ? roll(m->dice, 1, min64(x->shape.dim[i + 2], 4)) : size;
        strides.dim[i] = odd ? roll(m->dice, 1, 3) : stride;
        dilations.dim[i] = 1 + (dilates && odd && 2 * kernel->dim[i] <= x->shape.dim[i + 2] && one_in(m->dice, 2));
        pads.dim[i] = odd ? roll(m->dice, 0, kernel->dim[i] - 1) : size / 2;
        pads.dim[rank + i] = odd ? roll(m->dice, 0, kernel->dim[i] - 1 - (dilates ? pads.dim[i] : 0)) : size / 2;
        if (overpads && one_in(m->dice, 60)) pads.dim[one_in(m->dice, 2) ? i : rank + i] += kernel->dim[i] + 1;
    }
    return json_pack("{so so so so*}", "kernel_shape", json_ints(*kernel), "strides", json_ints(strides), "pads",
                     json_ints(pads), "dilations", dilates ? json_ints(dilations) : NULL);
}

/* The same attributes as oneDNN Graph names them. */
static json_t *for_onednn(json_t *onnx, bool has_kernel) {
    const json_t *pads = json_object_get(onnx, "pads");
    Shape ends[2] = {0};
    for (size_t i = 0, rank = json_array_size(pads) / 2; i < 2 * rank; i++)
        ends[i / rank].dim[ends[i / rank].rank++] = json_integer_value(json_array_get(pads, i));
    return json_pack("{sO* sO sO* so so ss}", "kernel", has_kernel ? json_object_get(onnx, "kernel_shape") : NULL,
                     "strides", json_object_get(onnx, "strides"), "dilations", json_object_get(onnx, "dilations"),
                     "pads_begin", json_ints(ends[0]), "pads_end", json_ints(ends[1]), "data_format", "NCX");
}

/* Weights for x, within ±scale. Some are stored in fewer bits, with a scale for each index of `axis` or for all. */
static Wire *weights_for(Maker *m, const Wire *x, Shape shape, double scale, int axis, bool as_bytes) {
    if (x->dtype != SNUG_F32 || (!as_bytes && !one_in(m->dice, 8))) return fresh(m, x->dtype, shape, scale);
    Dtype dtype = as_bytes ? SNUG_S8 : PICK_OF(Dtype, m, SNUG_F16, SNUG_BF16, SNUG_S8, SNUG_S4);
    if (is_float(dtype)) return OP_WITH(m->s, "Cast", INT_ATTR("to", FLOAT), fresh(m, dtype, shape, scale));
    double highest = (double)dtypes[dtype].highest;
    Shape each = one_in(m->dice, 3) ? (Shape){0} : SHAPE(shape.dim[axis]);
    Wire *levels = fresh(m, dtype, shape, highest), *scales = fresh(m, SNUG_F32, each, scale / highest);
    Wire *zeros = one_in(m->dice, 3) ? fresh(m, dtype, each, 3) : NULL;
    return OP_WITH(m->s, "DequantizeLinear", INT_ATTR("axis", axis), levels, scales, zeros);
}

/* Now and then takes the left operand of a product through bytes, and says so. */
static bool goes_through_bytes(Maker *m, Wire **x) {
    if ((*x)->dtype != SNUG_F32 || !one_in(m->dice, (*x)->tolerance ? 30 : 5)) return false;
    *x = requantized(m, *x);
    return true;
}

static int64_t random_groups(Maker *m, int64_t channels) {
    int64_t groups = one_in(m->dice, 4) ? roll(m->dice, 1, channels) : 1;
    while (channels % groups) groups++;
    return groups;
}

Wire *convolved(Maker *m, Wire *x) {
    if (!is_image(x)) return NULL;
    bool up = one_in(m->dice, 10);
    int64_t channels = x->shape.dim[1], groups = random_groups(m, channels);
    int64_t filters = one_in(m->dice, 2) ? channels : round_up(width(m), groups);
    Shape kernel, w = up ? SHAPE(channels, filters / groups) : SHAPE(filters, channels / groups);
    json_t *attrs = window_attrs(m, x, &kernel, true, !up);
    if (volume(&x->shape) * volume(&kernel) * filters / groups > MAX_PRODUCTS) return json_decref(attrs), NULL;
    for (int i = 0; i < kernel.rank; i++) w.dim[w.rank++] = kernel.dim[i];
    json_object_set_new(attrs, "group", json_integer(groups));
    bool as_bytes = goes_through_bytes(m, &x);
    Wire *weights = weights_for(m, x, w, sqrt(3.0 * filters / volume(&w)), up, as_bytes);
    Wire *bias = one_in(m->dice, 2) ? fresh(m, x->dtype, SHAPE(filters), 1) : NULL;
    return OP_WITH(m->s, up ? "ConvTranspose" : "Conv", attrs, x, weights, bias);
}

Wire *pooled(Maker *m, Wire *x) {
    if (!is_image(x)) return NULL;
    if (one_in(m->dice, 4)) return OP(m->s, "Mul", x, OP(m->s, "Sigmoid", OP(m->s, "GlobalAveragePool", x)));
    json_t *attrs = window_attrs(m, x, &(Shape){0}, false, false);
    json_object_set_new(attrs, "ceil_mode", json_integer(one_in(m->dice, 5)));
    if (one_in(m->dice, 2)) return OP_WITH(m->s, "MaxPool", attrs, x);
    json_object_set_new(attrs, "count_include_pad", json_integer(one_in(m->dice, 2)));
    return OP_WITH(m->s, "AveragePool", attrs, x);
}

Wire *resized(Maker *m, Wire *x) {
    if (!is_image(x)) return NULL;
    Shape sizes = x->shape;
    for (int axis = 2; axis < sizes.rank; axis++)
        sizes.dim[axis] = one_in(m->dice, 2) ? 2 * sizes.dim[axis] : roll(m->dice, 1, 2 * sizes.dim[axis]);
    json_t *attrs = json_pack("{ss ss so}", "mode", PICK(m, "nearest", "linear"), "data_format", "NCX", "sizes",
                              json_ints(shape_from(sizes.rank - 2, sizes.dim + 2)));
    return ONEDNN_OP(m->s, "Interpolate", attrs, x);
}

/* The gradient of a pool. A maximum needs exact data, for which a new input may stand in. */
Wire *unpooled(Maker *m, Wire *x) {
    if (!is_image(x)) return NULL;
    json_t *onnx = own_json(m->s->pool, window_attrs(m, x, &(Shape){0}, false, false)), *attrs = for_onednn(onnx, true);
    Wire *dy = OP_WITH(m->s, "AveragePool", json_incref(onnx), x);
    if (!one_in(m->dice, 3))
        return ONEDNN_OP(m->s, "MaxPoolBackward", attrs, x->tolerance ? sketch_input(m->s, x->dtype, x->shape) : x, dy);
    json_object_set_new(attrs, "exclude_pad", json_integer(one_in(m->dice, 2)));
    json_object_set_new(attrs, "src_shape", json_ints(x->shape));
    return ONEDNN_OP(m->s, "AvgPoolBackward", attrs, dy);
}

/* The gradient of a convolution's weights. */
Wire *differentiated(Maker *m, Wire *x) {
    if (!is_image(x)) return NULL;
    int64_t groups = random_groups(m, x->shape.dim[1]);
    Shape kernel, w = SHAPE(round_up(width(m), groups), x->shape.dim[1] / groups);
    json_t *onnx = own_json(m->s->pool, window_attrs(m, x, &kernel, true, true));
    if (volume(&x->shape) * volume(&kernel) * w.dim[0] / groups > MAX_PRODUCTS) return NULL;
    for (int i = 0; i < kernel.rank; i++) w.dim[w.rank++] = kernel.dim[i];
    Sketch aside = new_sketch(m->s->pool);
    Shape y = OP_WITH(&aside, "MaxPool", json_incref(onnx), sketch_input(&aside, SNUG_F32, x->shape))->shape;
    Wire *dy = fresh(m, x->dtype, (y.dim[1] = w.dim[0], y), sqrt(3.0 * w.dim[0] / volume(&y)));
    if (!one_in(m->dice, 8)) json_object_del(dy->json, "property_type");
    json_t *attrs = for_onednn(onnx, false);
    json_object_update_new(
        attrs, json_pack("{si ss so}", "groups", (int)groups, "weights_format", "OIX", "weights_shape", json_ints(w)));
    return ONEDNN_OP(m->s, "ConvolutionBackwardWeights", attrs, x, dy);
}

Wire *multiplied(Maker *m, Wire *x) {
    if (!is_real(x, 1) || volume(&x->shape) * 200 > MAX_PRODUCTS) return NULL;
    Shape shape = SHAPE(last(x), last(x) <= 70 && one_in(m->dice, 2) ? last(x) : width(m));
    bool as_bytes = goes_through_bytes(m, &x), is_transposed = x->shape.rank == 2 && one_in(m->dice, 2);
    if (is_transposed) SWAP(shape.dim[0], shape.dim[1]);
    Wire *weights = weights_for(m, x, shape, sqrt(3.0 / last(x)), !is_transposed, as_bytes);
    return is_transposed ? OP_WITH(m->s, "Gemm", INT_ATTR("transB", 1), x, weights) : OP(m->s, "MatMul", x, weights);
}

Wire *attended(Maker *m, Wire *x) {
    int rank = x->shape.rank;
    if (!is_real(x, 2) || x->shape.dim[rank - 2] > 100 || volume(&x->shape) * 200 > MAX_PRODUCTS) return NULL;
    Shape swap = identity_order(rank);
    swap.dim[rank - 2]++, swap.dim[rank - 1]--;
    Wire *keys = OP(m->s, "Softmax", sibling(m, x, -1)), *values = sibling(m, x, -1);
    if (rank == 4 && one_in(m->dice, 2))
        return OP_WITH(m->s, "Attention", INT_ATTR("is_causal", one_in(m->dice, 2)), x, keys, values);
    Wire *scores = OP(m->s, "MatMul", x, OP_WITH(m->s, "Transpose", INTS_ATTR("perm", swap), keys));
    while (one_in(m->dice, 3)) scores = combined(m, scores);
    return OP(m->s, "MatMul", OP(m->s, "Softmax", scores), values);
}

static Wire *projected(Maker *m, Wire *x, int64_t columns) {
    return OP(m->s, "MatMul", x, fresh(m, SNUG_F32, SHAPE(last(x), columns), sqrt(3.0 / last(x))));
}

static Wire *attended_by_heads(Maker *m, Wire *x, int64_t head) {
    Wire *split = OP(m->s, "Reshape", x, sketch_ints(m->s, SHAPE(x->shape.dim[0], x->shape.dim[1], -1, head)));
    Wire *heads = OP_WITH(m->s, "Transpose", INTS_ATTR("perm", SHAPE(0, 2, 1, 3)), split);
    json_t *attrs = json_pack("{si sf}", "is_causal", one_in(m->dice, 2), "scale", 1.0 / (double)head);
    heads = OP_WITH(m->s, "Attention", attrs, heads, one_in(m->dice, 2) ? heads : activated(m, heads), heads);
    Wire *joined_heads = OP_WITH(m->s, "Transpose", INTS_ATTR("perm", SHAPE(0, 2, 1, 3)), heads);
    return OP(m->s, "Reshape", joined_heads, sketch_ints(m->s, x->shape));
}

/* Through a hidden layer that is large enough to be taken in pieces. */
Wire *widened(Maker *m, Wire *x) {
    enum { FEWEST_ELEMENTS = 33000 };
    int64_t rows = is_real(x, 2) && x->dtype == SNUG_F32 ? volume(&x->shape) / last(x) : 0;
    if (rows < 24 || rows > 60 || last(x) > 70) return NULL;
    int64_t head = PICK_OF(int, m, 1, 1, 16, 48, 64);
    Wire *hidden = projected(m, x, round_up(FEWEST_ELEMENTS / rows + roll(m->dice, 0, 200), head));
    if (head > 1 && x->shape.rank == 3 && one_in(m->dice, 2)) hidden = attended_by_heads(m, hidden, head);
    if (one_in(m->dice, 3)) hidden = OP(m->s, "Mul", hidden, OP(m->s, "Sigmoid", projected(m, x, last(hidden))));
    for (int moves = roll(m->dice, 0, 3); moves--;) {
        Wire *y = PICK_OF(Move *, m, activated, activated, combined, normalised, sliced, joined)(m, hidden);
        if (y && is_real(y, 2) && y->dtype == SNUG_F32) hidden = y;
    }
    return projected(m, hidden, one_in(m->dice, 2) ? last(x) : width(m));
}

/* ---- Folds ---- */

Wire *normalised(Maker *m, Wire *x) {
    if (!is_real(x, 1)) return NULL;
    int axis = one_in(m->dice, 3) ? any_axis(m, x) : -1, kind = roll(m->dice, 0, x->shape.rank > 1 ? 2 : 1);
    if (!kind) return OP_WITH(m->s, PICK(m, "Softmax", "LogSoftmax"), INT_ATTR("axis", axis), x);
    Wire *terms[4];
    for (int i = 0; i < 4; i++) terms[i] = fresh(m, x->dtype, SHAPE(kind == 1 ? last(x) : x->shape.dim[1]), 1);
    json_t *epsilon = json_pack("{sf}", "epsilon", 0.25);
    if (kind == 1 && one_in(m->dice, 3)) return OP_WITH(m->s, "RMSNormalization", epsilon, x, terms[0]);
    if (kind == 2 && x->shape.rank > 2 && one_in(m->dice, 4))
        return OP_WITH(m->s, "InstanceNormalization", epsilon, x, terms[0], terms[1]);
    if (kind == 1) return OP_WITH(m->s, "LayerNormalization", epsilon, x, terms[0], terms[1]);
    return OP_WITH(m->s, "BatchNormalization", epsilon, x, terms[0], terms[1], terms[2], OP(m->s, "Abs", terms[3]));
}

Wire *reduced(Maker *m, Wire *x) {
    if (!is_real(x, 1)) return NULL;
    int axis = any_axis(m, x), other = any_axis(m, x), keep = !one_in(m->dice, 3);
    if (!x->tolerance && one_in(m->dice, 3)) return OP_WITH(m->s, "ArgMax", INT_ATTR("axis", axis), x);
    if (x->shape.dim[axis] < 8 && one_in(m->dice, 3))
        return OP(m->s, "CumSum", x, OP_WITH(m->s, "Constant", INT_ATTR("value_int", axis), NULL));
    json_t *axes = json_ints(axis == other ? SHAPE(axis) : SHAPE(axis, other));
    return OP_WITH(m->s, PICK(m, "ReduceMean", "ReduceMax"), json_pack("{so si}", "axes", axes, "keepdims", keep), x);
}

/* Back through a softmax or a layer norm. */
Wire *propagated(Maker *m, Wire *dy) {
    if (!is_real(dy, 2)) return NULL;
    Wire *x = sibling(m, dy, -1);
    if (one_in(m->dice, 2)) return ONEDNN_OP(m->s, "SoftMaxBackward", INT_ATTR("axis", -1), dy, OP(m->s, "Softmax", x));
    Shape rows = shape_from(x->shape.rank - 1, x->shape.dim);
    Wire *mean = fresh(m, x->dtype, rows, 1), *variance = OP(m->s, "Exp", fresh(m, x->dtype, rows, 1));
    return ONEDNN_OP(m->s, "LayerNormBackward", INT_ATTR("use_affine", 0), OP(m->s, "Tanh", x), dy, mean, variance);
}

/* A variance, or something like a parameter's gradient. */
Wire *correlated(Maker *m, Wire *x) {
    if (!is_real(x, 2)) return NULL;
    Shape centres = x->shape, scales = x->shape;
    for (int axis = 0; axis < centres.rank; axis++)
        if (one_in(m->dice, 2)) centres.dim[axis] = 1;
    scales.dim[scales.rank - 1] = 1;
    Wire *d = OP(m->s, "Sub", x, fresh(m, x->dtype, centres, 1));
    if (one_in(m->dice, 3)) d = OP(m->s, "Min", d, fresh(m, x->dtype, SHAPE(1), 1));
    if (one_in(m->dice, 3)) d = OP(m->s, "Mul", d, fresh(m, x->dtype, scales, 1));
    Wire *terms = OP(m->s, "Mul", d, one_in(m->dice, 3) ? d : sibling(m, x, -1));
    return OP_WITH(m->s, "ReduceMean", INTS_ATTR("axes", SHAPE(any_axis(m, x))), terms);
}

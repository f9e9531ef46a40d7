/* Pools and their gradients. Inside this file, activations are channels-last. */
#include "graph/ops/geometry.h"

static Geometry pool_geometry(Graph *g, const Call *call, const Node *x) {
    Shape kernel = to_shape(g->pool, attr_ints(call, is_onnx(call) ? "kernel_shape" : "kernel"));
    return slide(g, call, kernel, spatial_shape(g, x));
}

static uint32_t spatial_axes(const Node *x) { return axis_range(1, rank_of(x) - 1); }

static Value pool(Graph *g, Fold fold, Value x, const Geometry *geometry) {
    bool is_global = true;
    for (int i = 0; i < geometry->rank; i++) {
        Taps taps = geometry->taps[i];
        is_global &= geometry->extents[i] == 1 && !taps.pad && taps.dilation == 1 && taps.size == extent_of(x, i + 1);
    }
    return is_global ? reduce(g, fold, x, spatial_axes(x)) : window(g, fold, x, geometry->taps, geometry->extents);
}

/* ---- Maxima ---- */

/* ONNX counts positions through the whole NCX tensor, with the spatial axes in either order. */
static Value onnx_positions(Graph *g, const Call *call, const Node *x, Value spatial) {
    Shape extents = spatial_shape(g, x);
    if (attr_int(call, "storage_order")) {
        Value rest = spatial;
        spatial = scalar_like(g, rest, 0);
        for (int i = extents.rank - 1; i >= 0; i--) {
            Value extent = integer(g, SNUG_S64, extents.dim[i]);
            spatial = add(g, mul(g, spatial, extent), binary(g, OP_REM, rest, extent));
            rest = divide(g, rest, extent);
        }
    }
    Value image = add(g, times(g, coordinates(g, SNUG_S64, x, 0), (double)last_extent(x)),
                      coordinates(g, SNUG_S64, x, rank_of(x) - 1));
    return add(g, spatial, mul(g, image, integer(g, SNUG_S64, volume(&extents))));
}

static Value max_pool(Graph *g, const Call *call) {
    Value x = to_channels_last(g, call, call->in[0]);
    Geometry geometry = pool_geometry(g, call, x);
    if (has_output(call, 1))
        call->out[1] = from_channels_last(g, call, onnx_positions(g, call, x, pool(g, FOLD_ARGMAX, x, &geometry)));
    return from_channels_last(g, call, pool(g, FOLD_MAX, x, &geometry));
}

static bool may_have_empty_window(const Geometry *geometry, const Node *x) {
    for (int i = 0; i < geometry->rank; i++) {
        Taps taps = geometry->taps[i];
        int64_t last_start = (geometry->extents[i] - 1) * taps.stride - taps.pad;
        if (taps.dilation > 1 || taps.pad >= taps.size || last_start >= extent_of(x, i + 1)) return true;
    }
    return false;
}

static Value max_pool_backward(Graph *g, const Call *call) {
    Value x = to_channels_last(g, call, call->in[0]), dy = to_channels_last(g, call, call->in[1]);
    Geometry geometry = pool_geometry(g, call, x);
    check_gradient(g, &geometry, dy);
    int last = rank_of(x) - 1;
    Value winners = merge_axes(g, pool(g, FOLD_ARGMAX, x, &geometry), 1, last);
    Value zeros = merge_axes(g, filled(g, x->dtype, x->shape, 0), 1, last);
    dy = merge_axes(g, dy, 1, last);
    require_shape(g, dy, winners->shape, "the flattened gradient");
    if (may_have_empty_window(&geometry, x)) dy = keep_if(g, above(g, winners, -1), dy, 0);
    return from_channels_last(g, call, reshape(g, scatter(g, FOLD_SUM, zeros, winners, dy, 1), x->shape));
}

static Shape unpooled_shape(Graph *g, const Call *call) {
    Shape shape = call->in[0]->shape;
    if (call->in[2]) return stated_shape(g, call, 2, NULL, shape.rank);
    int rank = shape.rank - 2;
    REQUIRE(g, rank > 0 && 2 * rank <= MAX_RANK, "it takes 1 to %d spatial axes", MAX_RANK / 2);
    Shape kernel = attr_per_axis(g, call, "kernel_shape", rank, 1),
          strides = attr_per_axis(g, call, "strides", rank, 1);
    Shape pads = attr_per_axis(g, call, "pads", 2 * rank, 0);
    for (int i = 0; i < rank; i++) {
        int64_t full = checked_add(g->pool, checked_mul(g->pool, shape.dim[i + 2] - 1, strides.dim[i]), kernel.dim[i]);
        shape.dim[i + 2] =
            checked_add(g->pool, full, checked_mul(g->pool, checked_add(g->pool, pads.dim[i], pads.dim[rank + i]), -1));
    }
    return shape;
}

static Value max_unpool(Graph *g, const Call *call) {
    Value zeros = filled(g, call->in[0]->dtype, unpooled_shape(g, call), 0);
    Value y = scatter(g, FOLD_REPLACE, flatten(g, zeros), flatten(g, call->in[1]), flatten(g, call->in[0]), 0);
    return reshape(g, y, zeros->shape);
}

/* ---- Averages ---- */

/* One over the number of taps that count in each window. Where that varies, pooling ones counts them. */
static Value tap_shares(Graph *g, const Call *call, const Node *x, Geometry geometry) {
    bool counts_padding = is_onnx(call) ? attr_int(call, "count_include_pad") : !attr_int(call, "exclude_pad");
    bool varies = false, is_dilated = false;
    double taps_per_window = 1;
    Shape counted = x->shape;
    counted.dim[0] = counted.dim[counted.rank - 1] = 1;
    for (int i = 0; i < geometry.rank; i++) {
        Taps *taps = &geometry.taps[i];
        if (counts_padding) {
            counted.dim[i + 1] += taps->pad + geometry.pad_end[i];
            taps->pad = 0;
        }
        int64_t last_tap = (geometry.extents[i] - 1) * taps->stride + (taps->size - 1) * taps->dilation;
        varies |= taps->pad || last_tap >= counted.dim[i + 1];
        is_dilated |= taps->dilation > 1;
        taps_per_window *= (double)taps->size;
    }
    /* Taps that rounding up puts beyond the padding do not count in the frameworks that export to ONNX. None of them
     * has a dilated average, which therefore follows the ONNX package. */
    bool counts_all = counts_padding && (!is_onnx(call) || is_dilated);
    if (!varies || counts_all) return scalar(g, x->dtype, 1 / taps_per_window);
    return reciprocal(g, pool(g, FOLD_SUM, filled(g, x->dtype, counted, 1), &geometry));
}

static Value average_pool(Graph *g, const Call *call) {
    Value x = to_channels_last(g, call, call->in[0]);
    Geometry geometry = pool_geometry(g, call, x);
    return from_channels_last(g, call, mul(g, pool(g, FOLD_SUM, x, &geometry), tap_shares(g, call, x, geometry)));
}

/* A sum over windows is a depthwise convolution with ones, and so has its gradient. */
static Value average_pool_backward(Graph *g, const Call *call) {
    Value dy = to_channels_last(g, call, call->in[0]);
    Value x = to_channels_last(g, call, filled(g, dy->dtype, stated_shape(g, call, 1, "src_shape", rank_of(dy)), 0));
    Geometry geometry = pool_geometry(g, call, x);
    check_gradient(g, &geometry, dy);
    Shape weights = to_shape(g->pool, attr_ints(call, "kernel"));
    append_axis(g->pool, &weights, 1);
    append_axis(g->pool, &weights, last_extent(dy));
    Value dx =
        convolve_by(g, CONV_BACKWARD_DATA, &geometry, last_extent(dy), mul(g, dy, tap_shares(g, call, x, geometry)),
                    filled(g, dy->dtype, weights, 1), x->shape.dim + 1);
    require_shape(g, dx, x->shape, "the result, channels last,");
    return from_channels_last(g, call, dx);
}

static Value lp_pool(Graph *g, const Call *call) {
    double p = (double)attr_int(call, "p");
    REQUIRE(g, p > 0, "p must be positive");
    Value x = to_channels_last(g, call, call->in[0]), sums;
    x = raise_to(g, p == 2 ? x : unary(g, OP_ABS, x), p);
    if (find_attr(call, "kernel_shape")) {
        Geometry geometry = pool_geometry(g, call, x);
        sums = pool(g, FOLD_SUM, x, &geometry);
    } else {
        sums = reduce(g, FOLD_SUM, x, spatial_axes(x));
    }
    return from_channels_last(g, call, p == 2 ? unary(g, OP_SQRT, sums) : raise_to(g, sums, 1 / p));
}

static Value global_pool(Graph *g, const Call *call) {
    Value x = to_channels_last(g, call, call->in[0]);
    uint32_t axes = spatial_axes(x);
    return from_channels_last(g, call,
                              call->row->variant == FOLD_MAX ? reduce(g, FOLD_MAX, x, axes) : mean(g, x, axes));
}

#define ONEDNN_POOL ATTR("kernel", INTS, REQUIRED), ONEDNN_WINDOWS
#define ROUNDING ATTR("rounding_type", ONE_OF("floor|ceil"))

const Op pooling_ops[] = {
    {"MaxPool", NULL, max_pool, "x", ATTRS(ONEDNN_POOL, {"dilations", INTS}, ROUNDING), .traits = INTEGERS},
    {NULL, "MaxPool", max_pool, "x", "y indices?", ATTRS(ONNX_POOL, {"storage_order", FLAG}), .traits = INTEGERS},
    {"AvgPool", NULL, average_pool, "x", ATTRS(ONEDNN_POOL, {"exclude_pad", FLAG, REQUIRED}, ROUNDING)},
    {NULL, "AveragePool", average_pool, "x", ATTRS(ONNX_POOL, {"count_include_pad", FLAG})},
    {NULL, "LpPool", lp_pool, "x", ATTRS(ONNX_POOL, {"p", INT, 2})},
    {NULL, "GlobalMaxPool", global_pool, "x", .variant = FOLD_MAX},
    {NULL, "GlobalAveragePool", global_pool, "x", .variant = FOLD_SUM},
    {NULL, "GlobalLpPool", lp_pool, "x", ATTRS({"p", INT, 2})},
    {NULL, "MaxUnpool", max_unpool, "x indices shape!?",
     ATTRS({"kernel_shape", INTS, REQUIRED}, {"strides", INTS}, {"pads", INTS})},
    {"MaxPoolBackward", NULL, max_pool_backward, "x dy", "dx", ATTRS(ONEDNN_POOL, {"dilations", INTS})},
    {"AvgPoolBackward", NULL, average_pool_backward, "dy shape!?", "dx",
     ATTRS(ONEDNN_POOL, {"exclude_pad", FLAG, REQUIRED}, {"src_shape", INTS})},
    {0},
};

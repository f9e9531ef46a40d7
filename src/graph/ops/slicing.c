/* Ops that cut tensors, join them and pad them. */
#include "graph/ops/compose.h"

static Value join(Graph *g, const Call *call) {
    return concat(g, call->in, call->op->n_inputs, attr_axis(call, "axis"));
}

static Value split(Graph *g, const Call *call) {
    Value x = call->in[0];
    int axis = attr_axis(call, "axis"), parts = call->op->n_outputs;
    Ints sizes = static_ints(g, call, 1, "split");
    int64_t extent = extent_of(x, axis), start = 0;
    int64_t stated = sizes.count ? sizes.count : find_attr(call, "num_outputs") ? attr_int(call, "num_outputs") : parts;
    REQUIRE(g, stated == parts, "it is to make %lld parts, but has %d outputs", (long long)stated, parts);
    for (int i = 0; i < parts; i++) {
        int64_t size = sizes.count ? sizes.at[i] : min64(ceil_div(extent, parts), extent - start);
        REQUIRE(g, size >= 0, "a part has a negative size");
        call->out[i] = slice(g, x, axis, start, size, 1);
        start += size;
    }
    REQUIRE(g, start == extent, "the parts cover %lld of %lld elements", (long long)start, (long long)extent);
    return call->out[0];
}

/* ONNX counts negative bounds from the end, and then pulls both into range. */
static Value slice_between(Graph *g, Value x, int axis, int64_t start, int64_t end, int64_t step) {
    REQUIRE(g, step, "a step is 0");
    int64_t extent = extent_of(x, axis), backwards = step < 0;
    step = clamp64(step, -extent - 1, extent + 1);
    start = clamp64(start < 0 ? start + extent : start, 0, extent - backwards);
    end = clamp64(end < 0 ? end + extent : end, -backwards, extent - backwards);
    int64_t count = backwards ? ceil_div(start - end, -step) : ceil_div(end - start, step);
    return slice(g, x, axis, start, max64(count, 0), step);
}

static Value slice_ranges(Graph *g, const Call *call) {
    Value x = call->in[0];
    Ints starts = static_ints(g, call, 1, "starts"), ends = static_ints(g, call, 2, "ends");
    Ints steps = static_ints(g, call, 4, NULL);
    Shape axes = listed_axes(g->pool, static_ints(g, call, 3, "axes"), rank_of(x));
    REQUIRE(g, starts.count == ends.count && starts.count <= axes.rank && (!steps.count || steps.count == starts.count),
            "starts, ends, axes and steps differ in length");
    for (int i = 0; i < starts.count; i++)
        x = slice_between(g, x, (int)axes.dim[i], starts.at[i], ends.at[i], steps.count ? steps.at[i] : 1);
    return x;
}

/* ---- Padding ---- */

typedef enum { PAD_CONSTANT, PAD_REFLECT, PAD_EDGE, PAD_WRAP } PadMode;

/* The `count` elements from `start` on of x, continued beyond its ends. */
static Value border(Graph *g, Value x, int axis, int64_t start, int64_t count, PadMode mode) {
    int64_t extent = extent_of(x, axis), period = mode == PAD_WRAP ? extent : max64(2 * extent - 2, 1);
    REQUIRE(g, extent || !count, "axis %d is empty, so it can be padded only with a constant", axis);
    REQUIRE(g, count <= 1 << 24, "axis %d may be padded from itself by at most 2^24 elements", axis);
    int64_t *sources = NEW(g->pool, int64_t, count);
    for (int64_t i = 0; i < count; i++) {
        int64_t at = start + i, phase = at - round_down(at, period);
        sources[i] = mode == PAD_EDGE ? clamp64(at, 0, extent - 1) : phase < extent ? phase : period - phase;
    }
    return take(g, x, constant(g, SNUG_S64, SHAPE(count), sources), axis);
}

static Value pad_from_itself(Graph *g, Value x, int axis, int64_t before, int64_t after, PadMode mode) {
    x = pad_axis(g, x, axis, min64(before, 0), min64(after, 0), scalar_like(g, x, 0));
    before = max64(before, 0);
    Value head = border(g, x, axis, -before, before, mode);
    return concat(g, (Value[]){head, x, border(g, x, axis, extent_of(x, axis), max64(after, 0), mode)}, 3, axis);
}

static Value pad(Graph *g, const Call *call) {
    Value x = call->in[0], given = call->in[2];
    Ints pads = static_ints(g, call, 1, "pads");
    Shape axes = listed_axes(g->pool, static_ints(g, call, 3, NULL), rank_of(x));
    REQUIRE(g, pads.count == 2L * axes.rank, "there are %lld pads for %d axes", (long long)pads.count, axes.rank);
    Value fill = given && volume(&given->shape) ? to_scalar(g, given) : scalar_like(g, x, attr_float(call, "value"));
    PadMode mode = attr_choice(call, "mode");
    for (int i = 0; i < axes.rank; i++) {
        int axis = (int)axes.dim[i];
        int64_t before = pads.at[i], after = pads.at[axes.rank + i];
        x = mode == PAD_CONSTANT ? pad_axis(g, x, axis, before, after, fill)
                                 : pad_from_itself(g, x, axis, before, after, mode);
    }
    return x;
}

static Value centre_crop_pad(Graph *g, const Call *call) {
    Value x = call->in[0];
    Ints extents = static_ints(g, call, 1, NULL);
    Shape axes = listed_axes(g->pool, attr_ints(call, "axes"), rank_of(x));
    REQUIRE(g, extents.count == axes.rank, "there are %lld extents for %d axes", (long long)extents.count, axes.rank);
    for (int i = 0; i < axes.rank; i++) {
        int64_t growth = checked_add(g->pool, extents.at[i], -extent_of(x, (int)axes.dim[i]));
        x = pad_axis(g, x, (int)axes.dim[i], growth / 2, growth - growth / 2, scalar_like(g, x, 0));
    }
    return x;
}

static Value triangle(Graph *g, const Call *call) {
    Value x = call->in[0], k = call->in[1] ? to_scalar(g, call->in[1]) : integer(g, SNUG_S64, 0);
    check_axis(g, x, rank_of(x) - 2);
    Value diagonal = sub(g, coordinates(g, SNUG_S64, x, rank_of(x) - 1), coordinates(g, SNUG_S64, x, rank_of(x) - 2));
    bool upper = attr_int(call, "upper");
    return keep_if(g, binary(g, OP_LESS_EQUAL, upper ? k : diagonal, upper ? diagonal : k), x, 0);
}

const Op slicing_ops[] = {
    {"Concat", "Concat", join, "parts*", ATTRS({"axis", INT, REQUIRED}), ANY_TYPE},
    {NULL, "Split", split, "x split!?", "parts*",
     ATTRS({"axis", INT, 0}, {"split", INTS}, {"num_outputs", INT, NO_DEFAULT}), ANY_TYPE},
    {NULL, "Slice", slice_ranges, "x starts!? ends!? axes!? steps!?",
     ATTRS({"starts", INTS}, {"ends", INTS}, {"axes", INTS}), ANY_TYPE},
    {NULL, "Pad", pad, "x pads!? value? axes!?",
     ATTRS({"mode", ONE_OF("constant|reflect|edge|wrap")}, {"pads", INTS}, {"value", FLOAT, 0}), ANY_TYPE},
    {NULL, "CenterCropPad", centre_crop_pad, "x shape!", ATTRS({"axes", INTS}), ANY_TYPE},
    {NULL, "Trilu", triangle, "x k?", ATTRS({"upper", FLAG, 1}), ANY_TYPE},
    {0},
};

#include "graph/ops/geometry.h"

typedef enum { PAD_AS_GIVEN, PAD_VALID, PAD_SAME_UPPER, PAD_SAME_LOWER } AutoPad;

Shape spatial_shape(Graph *g, const Node *x) {
    int rank = rank_of(x) - 2;
    if (rank < 1 || rank > MAX_SPATIAL)
        fail(g->pool, rank < 1 ? SNUG_INVALID : SNUG_UNSUPPORTED, "it takes 1 to %d spatial axes, not %d", MAX_SPATIAL,
             rank);
    return shape_from(rank, x->shape.dim + 1);
}

static void read_pads(Graph *g, const Call *call, Geometry *geometry) {
    int rank = geometry->rank;
    bool may_cut_end = find_spec(call->row, "kernel"); /* as in oneDNN's pools */
    Shape begin = attr_per_axis(g, call, is_onnx(call) ? "pads" : "pads_begin", is_onnx(call) ? 2 * rank : rank, 0);
    Shape end = is_onnx(call) ? shape_from(rank, begin.dim + rank) : attr_per_axis(g, call, "pads_end", rank, 0);
    for (int i = 0; i < rank; i++) {
        REQUIRE(g, begin.dim[i] >= 0 && (end.dim[i] >= 0 || may_cut_end), "the padding is negative");
        geometry->taps[i].pad = begin.dim[i];
        geometry->pad_end[i] = end.dim[i];
    }
}

static Geometry read_geometry(Graph *g, const Call *call, const Shape *kernel, int rank) {
    REQUIRE(g, kernel->rank == rank, "the kernel has %d axes, but the input has %d spatial ones", kernel->rank, rank);
    Shape strides = attr_per_axis(g, call, "strides", rank, 1),
          dilations = attr_per_axis(g, call, "dilations", rank, 1);
    Geometry geometry = {rank};
    if (attr_choice(call, "auto_pad") == PAD_AS_GIVEN) read_pads(g, call, &geometry);
    for (int i = 0; i < rank; i++) {
        geometry.taps[i] = (Taps){kernel->dim[i], strides.dim[i], dilations.dim[i], geometry.taps[i].pad};
        output_extent(g, geometry.taps[i], 0, geometry.pad_end[i]); /* checks that they are positive and bounded */
    }
    return geometry;
}

static int64_t reach(Taps taps) { return (taps.size - 1) * taps.dilation + 1; }

static void share_padding(Geometry *geometry, int axis, int64_t total, bool odd_at_end) {
    geometry->taps[axis].pad = odd_at_end ? floor_div(total, 2) : total - floor_div(total, 2);
    geometry->pad_end[axis] = total - geometry->taps[axis].pad;
}

/* When ONNX rounds up, it drops a last window that would start in the padding. oneDNN keeps it. */
static int64_t count_windows(Graph *g, const Call *call, Taps taps, int64_t extent, int64_t pad_end) {
    bool rounds_up = attr_int(call, "ceil_mode") || attr_is(call, "rounding_type", "ceil");
    int64_t count = output_extent(g, taps, extent, checked_add(g->pool, pad_end, rounds_up ? taps.stride - 1 : 0));
    REQUIRE(g, count || !extent, "a window of %lld does not fit an extent of %lld with its padding",
            (long long)reach(taps), (long long)extent);
    return count - (rounds_up && is_onnx(call) && count && (count - 1) * taps.stride >= extent + taps.pad);
}

Geometry slide(Graph *g, const Call *call, Shape kernel, Shape input) {
    Geometry geometry = read_geometry(g, call, &kernel, input.rank);
    AutoPad mode = attr_choice(call, "auto_pad");
    for (int i = 0; i < input.rank; i++) {
        Taps *taps = &geometry.taps[i];
        int64_t last_step = input.dim[i] - round_down(input.dim[i] - 1, max64(taps->stride, 1));
        if (mode >= PAD_SAME_UPPER)
            share_padding(&geometry, i, max64(reach(*taps) - last_step, 0), mode == PAD_SAME_UPPER);
        geometry.extents[i] = count_windows(g, call, *taps, input.dim[i], geometry.pad_end[i]);
    }
    return geometry;
}

Geometry spread(Graph *g, const Call *call, Shape kernel, Shape input) {
    Geometry geometry = read_geometry(g, call, &kernel, input.rank);
    AutoPad mode = attr_choice(call, "auto_pad");
    Shape extra = attr_per_axis(g, call, "output_padding", input.rank, 0);
    Ints wanted = attr_ints(call, "output_shape"); /* some exporters include the batch and the channels */
    REQUIRE(g, !wanted.count || wanted.count == input.rank || wanted.count == input.rank + 2,
            "attribute 'output_shape' has %lld entries, but needs %d", (long long)wanted.count, input.rank);
    for (int i = 0; i < input.rank; i++) {
        Taps *taps = &geometry.taps[i];
        int64_t steps = checked_mul(g->pool, input.dim[i], taps->stride);
        int64_t extent = wanted.count ? wanted.at[wanted.count - input.rank + i] : steps;
        REQUIRE(g, extra.dim[i] >= 0 && extent >= 0, "the output's padding or shape is negative");
        int64_t full = checked_add(g->pool, checked_add(g->pool, steps, reach(*taps) - taps->stride), extra.dim[i]);
        int64_t total = is_onnx(call) ? checked_add(g->pool, full, -extent) : max64(reach(*taps) - taps->stride, 0);
        if (wanted.count || mode >= PAD_SAME_UPPER) share_padding(&geometry, i, total, mode == PAD_SAME_UPPER);
        geometry.extents[i] = checked_add(g->pool, full - taps->pad, -geometry.pad_end[i]);
    }
    return geometry;
}

void check_gradient(Graph *g, const Geometry *geometry, const Node *dy) {
    Shape given = spatial_shape(g, dy), expected = shape_from(geometry->rank, geometry->extents);
    REQUIRE(g, same_shape(&given, &expected), "the gradient has the spatial extents %s, but the forward op gives %s",
            shape_text(g->pool, &given), shape_text(g->pool, &expected));
}

Value convolve_by(Graph *g, Direction direction, const Geometry *geometry, int64_t groups, Value a, Value b,
                  const int64_t *extents) {
    Conv conv = {direction, groups};
    memcpy(conv.taps, geometry->taps, sizeof conv.taps);
    return convolve(g, &conv, a, b, extents);
}

/* Convolutions in all directions. A transposed convolution is the data gradient of an ordinary one with the same
 * weights, so its own gradients are that convolution's other two directions. */
#include "graph/ops/geometry.h"

static int64_t groups_of(const Call *call) { return attr_int(call, is_onnx(call) ? "group" : "groups"); }

/* The order that turns the op's weights into [taps...][C / groups][K]. */
static Shape weight_order(Graph *g, const Call *call, int rank) {
    REQUIRE(g, rank > 2, "the weights have rank %d, which leaves no axis for the kernel", rank);
    Shape order = identity_order(rank);
    if (!is_onnx(call) && attr_choice(call, "weights_format") == 0) return order;
    for (int axis = 0; axis < rank; axis++) order.dim[axis] = axis < rank - 2 ? axis + 2 : rank - 1 - axis;
    return order;
}

static Value taps_first(Graph *g, const Call *call, Value w) {
    return transpose(g, w, weight_order(g, call, rank_of(w)));
}

static Shape kernel_of(Graph *g, const Call *call, const Shape *weights) {
    Shape kernel = shape_from(weights->rank - 2, weights->dim),
          stated = to_shape(g->pool, attr_ints(call, "kernel_shape"));
    REQUIRE(g, !stated.rank || same_shape(&stated, &kernel), "kernel_shape is %s, but the weights have %s",
            shape_text(g->pool, &stated), shape_text(g->pool, &kernel));
    return kernel;
}

Value convolve_forward(Graph *g, const Call *call, Value x, Value w) {
    x = to_channels_last(g, call, x);
    w = taps_first(g, call, w);
    Geometry geometry = slide(g, call, kernel_of(g, call, &w->shape), spatial_shape(g, x));
    return from_channels_last(g, call,
                              convolve_by(g, CONV_FORWARD, &geometry, groups_of(call), x, w, geometry.extents));
}

static Value add_bias(Graph *g, const Call *call, Value y) {
    return call->in[2] ? add(g, y, per_channel(g, call, call->in[2], y)) : y;
}

static Value convolution(Graph *g, const Call *call) {
    return add_bias(g, call, convolve_forward(g, call, call->in[0], call->in[1]));
}

static Value transposed(Graph *g, const Call *call) {
    Value x = to_channels_last(g, call, call->in[0]), w = taps_first(g, call, call->in[1]);
    Geometry geometry = spread(g, call, kernel_of(g, call, &w->shape), spatial_shape(g, x));
    Value y = convolve_by(g, CONV_BACKWARD_DATA, &geometry, groups_of(call), x, w, geometry.extents);
    return add_bias(g, call, from_channels_last(g, call, y));
}

static Value transposed_backward_data(Graph *g, const Call *call) {
    return convolve_forward(g, call, call->in[0], call->in[1]);
}

static Value backward_data(Graph *g, const Call *call) {
    Value dy = to_channels_last(g, call, call->in[0]), w = taps_first(g, call, call->in[1]);
    Shape shape = stated_shape(g, call, 2, "dst_shape", rank_of(dy));
    Shape input = spatial_shape(g, to_channels_last(g, call, filled(g, SNUG_F32, shape, 0))), covered = input;
    Shape extra = attr_per_axis(g, call, "output_padding", input.rank, 0);
    for (int i = 0; i < input.rank; i++) covered.dim[i] -= clamp64(extra.dim[i], 0, input.dim[i]);
    Geometry geometry = slide(g, call, kernel_of(g, call, &w->shape), covered);
    check_gradient(g, &geometry, dy);
    Value dx =
        from_channels_last(g, call, convolve_by(g, CONV_BACKWARD_DATA, &geometry, groups_of(call), dy, w, input.dim));
    require_shape(g, dx, shape, "the result");
    return dx;
}

/* The variant says which input the windows slide over. */
static Value backward_weights(Graph *g, const Call *call) {
    int wide = call->row->variant;
    Value x = to_channels_last(g, call, call->in[wide]), dy = to_channels_last(g, call, call->in[!wide]);
    Shape shape = stated_shape(g, call, 2, "weights_shape", rank_of(x)), order = weight_order(g, call, shape.rank);
    Shape weights = permuted(&shape, &order);
    Geometry geometry = slide(g, call, kernel_of(g, call, &weights), spatial_shape(g, x));
    check_gradient(g, &geometry, dy);
    Value dw = convolve_by(g, CONV_BACKWARD_WEIGHTS, &geometry, groups_of(call), x, dy, NULL);
    dw = transpose(g, dw, inverse_order(&order));
    require_shape(g, dw, shape, "the result");
    return dw;
}

/* A depthwise convolution in time, whose padding is the end of the previous call's input. */
static Value causal_convolution(Graph *g, const Call *call) {
    require_rank(g, call->in[0], 3, "x");
    Value x = to_channels_last(g, call, call->in[0]), w = taps_first(g, call, call->in[1]);
    Conv conv = {CONV_FORWARD, last_extent(x), {{extent_of(w, 0), 1, attr_int(call, "dilation"), 0}}};
    int64_t steps = extent_of(x, 1), history = checked_mul(g->pool, conv.taps[0].size - 1, conv.taps[0].dilation);
    Shape state = SHAPE(extent_of(x, 0), last_extent(x), history);
    Value past = call->in[3] ? call->in[3] : filled(g, x->dtype, state, 0);
    require_shape(g, past, state, "the past state");
    x = concat(g, (Value[]){to_channels_last(g, call, past), x}, 2, 1);
    call->out[1] = from_channels_last(g, call, slice(g, x, 1, steps, history, 1));
    Value y = add_bias(g, call, from_channels_last(g, call, convolve(g, &conv, x, w, &steps)));
    return attr_is(call, "activation", "none") ? y : unary(g, OP_SILU, y);
}

#define ONEDNN_CONVOLUTION(formats) \
    ONEDNN_WINDOWS, ATTR("dilations", INTS, REQUIRED), ATTR("groups", INT, 1), ATTR("weights_format", ONE_OF(formats))
#define ORDINARY ONEDNN_CONVOLUTION("XIO|OIX")
#define TRANSPOSED ONEDNN_CONVOLUTION("XOI|IOX")

const Op convolution_ops[] = {
    {"Convolution", NULL, convolution, "x w bias?", ATTRS(ORDINARY)},
    {NULL, "Conv", convolution, "x w bias?", ATTRS(ONNX_CONVOLUTION)},
    {"ConvTranspose", NULL, transposed, "x w bias?", ATTRS(TRANSPOSED, {"output_padding", INTS})},
    {NULL, "ConvTranspose", transposed, "x w bias?",
     ATTRS(ONNX_CONVOLUTION, {"output_padding", INTS}, {"output_shape", INTS})},
    {NULL, "CausalConvWithState", causal_convolution, "x w bias? past_state?", "y present_state",
     ATTRS({"dilation", INT, 1}, {"activation", ONE_OF("none|silu|swish")})},
    {"ConvolutionBackwardData", NULL, backward_data, "dy w shape!?", "dx",
     ATTRS(ORDINARY, {"output_padding", INTS}, {"dst_shape", INTS})},
    {"ConvolutionBackwardWeights", NULL, backward_weights, "x dy shape!?", "dw",
     ATTRS(ORDINARY, {"weights_shape", INTS})},
    {"ConvTransposeBackwardData", NULL, transposed_backward_data, "dy w", "dx", ATTRS(TRANSPOSED)},
    {"ConvTransposeBackwardWeights", NULL, backward_weights, "x dy shape!?", "dw",
     ATTRS(TRANSPOSED, {"weights_shape", INTS}), .variant = 1},
    {0},
};

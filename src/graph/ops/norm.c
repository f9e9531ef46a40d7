/* Softmax and the normalisations, forward and backward. */
#include "graph/ops/compose.h"

/* ---- Softmax ---- */

/* Before opset 13, ONNX works on all the axes from `axis` on as one, and its default is 1. */
static Value rows_of(Graph *g, const Call *call, int *axis) {
    Value x = call->in[0];
    bool merges = is_onnx(call) && call->op->opset < 13;
    *axis = merges && !find_attr(call, "axis") ? wrap_axis(g->pool, 1, rank_of(x)) : attr_axis(call, "axis");
    if (merges) x = merge_axes(g, x, *axis, rank_of(x));
    return move_axis(g, x, *axis, rank_of(x) - 1);
}

static Value from_rows(Graph *g, const Call *call, Value rows, int axis) {
    return reshape(g, move_axis(g, rows, rank_of(rows) - 1, axis), call->in[0]->shape);
}

static Value softmax(Graph *g, const Call *call) {
    int axis;
    Value rows = rows_of(g, call, &axis);
    bool inf_as_zero = attr_is(call, "mode", "inf_as_zero");
    Value y = inf_as_zero ? guarded_softmax(g, rows, ZEROS_IF_HIDDEN) : norm(g, call->row->variant, rows, 0);
    if (has_output(call, 1)) {
        /* The largest weight is one over the sum, so nothing is exponentiated twice. */
        int last = rank_of(rows) - 1;
        Value most = reduce(g, FOLD_MAX, rows, 1U << last);
        Value stats = sub(g, most, unary(g, OP_LOG, reduce(g, FOLD_MAX, y, 1U << last)));
        if (inf_as_zero) stats = where(g, equals(g, most, -INFINITY), scalar_like(g, stats, 0), stats);
        call->out[1] = move_axis(g, stats, last, axis);
    }
    return from_rows(g, call, y, axis);
}

static Value hardmax(Graph *g, const Call *call) {
    int axis;
    Value rows = rows_of(g, call, &axis);
    int last = rank_of(rows) - 1;
    Dtype index = extent_of(rows, last) > INT32_MAX ? SNUG_S64 : SNUG_S32;
    Value first_maximum = cast(g, reduce(g, FOLD_ARGMAX, rows, 1U << rank_of(rows) >> 1), index);
    Value is_first_maximum = binary(g, OP_EQUAL, coordinates(g, index, rows, last), first_maximum);
    return from_rows(g, call, cast(g, is_first_maximum, rows->dtype), axis);
}

static Value softmax_backward(Graph *g, const Call *call) {
    Value dy = call->in[0], y = call->in[1];
    require_shape(g, dy, y->shape, "the gradient");
    uint32_t axis = 1U << attr_axis(call, "axis");
    if (call->row->variant == NORM_SOFTMAX) return mul(g, y, sub(g, dy, reduce(g, FOLD_SUM, mul(g, dy, y), axis)));
    return sub(g, dy, mul(g, unary(g, OP_EXP, y), reduce(g, FOLD_SUM, dy, axis)));
}

/* ---- What the normalisations share ---- */

typedef struct {
    Value mean, variance;
} Moments;

static Moments moments(Graph *g, Value x, uint32_t axes) {
    Value centre = mean(g, x, axes);
    return (Moments){centre, mean(g, square(g, sub(g, x, centre)), axes)};
}

/* The variance within each line of pixels plus that between the lines, which takes one pass over x instead of two. */
static Moments image_moments(Graph *g, Value x, uint32_t axes) {
    uint32_t line = axes ? 1U << (31 - __builtin_clz(axes)) : 0;
    if (line == axes) return moments(g, x, axes);
    Moments within = moments(g, x, line), between = moments(g, within.mean, axes ^ line);
    return (Moments){between.mean, add(g, mean(g, within.variance, axes ^ line), between.variance)};
}

static float epsilon_of(const Call *call) { return (float)attr_float(call, "epsilon"); }

static Value deviation(Graph *g, const Call *call, Value variance) {
    return unary(g, OP_SQRT, plus(g, variance, epsilon_of(call)));
}

/* oneDNN says by two flags which optional operands there are. */
static void check_flags(Graph *g, const Call *call) {
    if (!find_spec(call->row, "keep_stats")) return;
    REQUIRE(g, !attr_int(call, "use_affine") || (call->in[1] && call->in[2]), "use_affine needs gamma and beta");
    REQUIRE(g, !attr_int(call, "keep_stats") || (has_output(call, 1) && has_output(call, 2)),
            "keep_stats, which is the default, needs outputs for the mean and the variance");
}

static Value affine_input(const Call *call, int index) {
    return !find_spec(call->row, "use_affine") || attr_int(call, "use_affine") ? call->in[index] : NULL;
}

static Value parameter_gradient(Graph *g, const Call *call, Value sum, uint32_t summed) {
    return call->in[4] ? reshape(g, sum, call->in[4]->shape) : drop_axes(g, sum, summed);
}

/* ---- Over the trailing axes ---- */

static int first_norm_axis(const Call *call) { return attr_axis(call, is_onnx(call) ? "axis" : "begin_norm_axis"); }

/* In oneDNN, gamma and beta may be flat. */
static Value trailing(Graph *g, const Call *call, int index) {
    Value x = call->in[0], parameter = affine_input(call, index);
    int first = first_norm_axis(call);
    if (parameter && !is_onnx(call) && rank_of(parameter) == 1)
        parameter = reshape(g, parameter, shape_from(rank_of(x) - first, x->shape.dim + first));
    if (parameter) check_broadcasts_to(g, parameter, x);
    return parameter;
}

static Value layer_norm(Graph *g, const Call *call) {
    check_flags(g, call);
    Value x = call->in[0];
    int first = first_norm_axis(call);
    uint32_t axes = axis_range(first, rank_of(x));
    if (call->op->n_outputs > 1) {
        Moments m = moments(g, x, axes);
        call->out[1] = is_onnx(call) ? m.mean : drop_axes(g, m.mean, axes);
        call->out[2] = is_onnx(call) ? reciprocal(g, deviation(g, call, m.variance)) : drop_axes(g, m.variance, axes);
    }
    Value y = reshape(g, norm(g, call->row->variant, merge_axes(g, x, first, rank_of(x)), epsilon_of(call)), x->shape);
    y = mul_optional(g, y, trailing(g, call, 1));
    return add_optional(g, y, trailing(g, call, 2));
}

/* The rows are taken in blocks, whose sums for gamma and beta a chain can make while they are in cache. */
static Value layer_norm_backward(Graph *g, const Call *call) {
    enum { MOST_ROWS = 32 };
    Value x = call->in[0];
    int first = first_norm_axis(call);
    REQUIRE(g, !attr_int(call, "use_affine") || (call->in[4] && has_output(call, 1) && has_output(call, 2)),
            "use_affine, which is the default, needs gamma and outputs for dgamma and dbeta");
    require_shape(g, call->in[1], x->shape, "the gradient");
    int64_t rows = extent_product(x, 0, first), block = MOST_ROWS;
    while (rows % block) block--;
    Shape kept = SHAPE(rows / block, block, 1),
          blocks = SHAPE(rows / block, block, extent_product(x, first, rank_of(x)));
    Shape trailing_shape = shape_from(rank_of(x) - first, x->shape.dim + first);
    Value dy = reshape(g, call->in[1], blocks),
          scale = reciprocal(g, deviation(g, call, reshape(g, call->in[3], kept)));
    x = reshape(g, x, blocks);
    Value normalised = mul(g, sub(g, x, reshape(g, call->in[2], kept)), scale), gamma = trailing(g, call, 4);
    Value scaled = gamma ? mul(g, dy, reshape(g, broadcast(g, gamma, call->in[0]->shape), blocks)) : dy;
    uint32_t row = 1U << 2, others = axis_range(0, 2);
    Value centred = sub(g, scaled, mean(g, scaled, row));
    Value dx = mul(g, sub(g, centred, mul(g, normalised, mean(g, mul(g, scaled, normalised), row))), scale);
    Shape parameters = call->in[4] ? call->in[4]->shape : trailing_shape;
    call->out[1] = reshape(g, reduce(g, FOLD_SUM, mul(g, dy, normalised), others), parameters);
    call->out[2] = reshape(g, reduce(g, FOLD_SUM, dy, others), parameters);
    return reshape(g, dx, call->in[0]->shape);
}

/* ---- By channel ---- */

static Value channel_input(Graph *g, const Call *call, int index) {
    Value x = call->in[0], parameter = call->in[index];
    if (!find_attr(call, "spatial") || attr_int(call, "spatial")) return per_channel(g, call, parameter, x);
    require_shape(g, parameter, shape_from(rank_of(x) - 1, x->shape.dim + 1), "a parameter that is not spatial");
    return parameter;
}

static Value channel_affine(Graph *g, const Call *call, int index) {
    return affine_input(call, index) ? channel_input(g, call, index) : NULL;
}

static uint32_t all_but_channels(Graph *g, const Call *call) {
    return axis_range(0, rank_of(call->in[0])) & ~(1U << channel_axis(g, call, call->in[0]));
}

/* Of channels-last x, as [N][groups][1]. */
static Value group_means(Graph *g, Value x, int64_t groups) {
    Value by_channel = mean(g, x, axis_range(1, rank_of(x) - 1));
    return mean(g, reshape(g, by_channel, SHAPE(extent_of(x, 0), groups, last_extent(x) / groups)), 1U << 2);
}

static Value for_each_channel(Graph *g, Value by_group, const Node *x) {
    Shape shape = x->shape;
    for (int axis = 1; axis < shape.rank - 1; axis++) shape.dim[axis] = 1;
    return reshape(g, repeat(g, by_group, &SHAPE(1, 1, last_extent(x) / extent_of(by_group, 1)), REPEAT_EACH), shape);
}

/* Sums down each channel, where a norm would need the groups transposed into rows and back. The fine part of the mean
 * takes out the rounding error of the coarse one. */
static Value channels_last_group_norm(Graph *g, const Call *call, int64_t groups) {
    Value x = to_channels_last(g, call, call->in[0]), coarse = group_means(g, x, groups),
          centre = for_each_channel(g, coarse, x);
    Value centred = sub(g, x, centre), fine = group_means(g, centred, groups);
    Value variance = clamp(g, sub(g, group_means(g, square(g, centred), groups), square(g, fine)), 0, INFINITY);
    call->out[1] = drop_axes(g, add(g, coarse, fine), 1U << 2);
    call->out[2] = drop_axes(g, variance, 1U << 2);
    Value scale = for_each_channel(g, reciprocal(g, deviation(g, call, variance)), x);
    Value gamma = channel_affine(g, call, 1), beta = channel_affine(g, call, 2);
    if (gamma) scale = mul(g, scale, flatten(g, gamma));
    Value offset = negate(g, mul(g, for_each_channel(g, fine, x), scale));
    if (beta) offset = add(g, offset, flatten(g, beta));
    return from_channels_last(g, call, add(g, mul(g, sub(g, x, centre), scale), offset));
}

/* As oneDNN's strides may say, whatever the order of the axes. */
static bool lies_channels_last(const Call *call, int channels) {
    const snug_tensor *x = &call->op->inputs[0]->tensor;
    return channels > 1 || (!is_onnx(call) && x->strided && x->rank > 2 && x->shape[1] > 1 && x->strides[1] == 1);
}

static Value group_norm(Graph *g, const Call *call) {
    check_flags(g, call);
    int channels = channel_axis(g, call, call->in[0]);
    Value x = move_axis(g, call->in[0], channels, 1);
    const char *name = is_onnx(call) ? "num_groups" : "groups";
    int64_t groups = find_attr(call, name) ? attr_int(call, name) : max64(extent_of(x, 1), 1);
    REQUIRE(g, groups > 0 && extent_of(x, 1) % groups == 0, "%lld channels cannot form %lld groups",
            (long long)extent_of(x, 1), (long long)groups);
    if (lies_channels_last(call, channels) && volume(&x->shape)) return channels_last_group_norm(g, call, groups);
    Value rows = regroup(g, x, 1, rank_of(x), SHAPE(groups, extent_product(x, 1, rank_of(x)) / groups));
    if (call->op->n_outputs > 1) {
        Moments m = moments(g, rows, 1U << 2);
        call->out[1] = drop_axes(g, m.mean, 1U << 2);
        call->out[2] = drop_axes(g, m.variance, 1U << 2);
    }
    Value y = norm(g, NORM_LAYER, rows, epsilon_of(call));
    /* Opset 18 has a gamma and a beta per group, which opset 21 corrected. So has an instance norm. */
    if (is_onnx(call) &&
        (volume(&call->in[1]->shape) == extent_of(x, 1) ? groups == extent_of(x, 1) : call->op->opset < 21))
        return reshape(g, add(g, mul(g, y, along(g, call->in[1], y, 1)), along(g, call->in[2], y, 1)), x->shape);
    y = mul_optional(g, move_axis(g, reshape(g, y, x->shape), 1, channels), channel_affine(g, call, 1));
    return add_optional(g, y, channel_affine(g, call, 2));
}

/* The variant is where gamma and beta are among the inputs; the given moments take the other two places. */
static Value batch_norm(Graph *g, const Call *call) {
    int affine = call->row->variant, stored = 4 - affine;
    Value x = call->in[0], gamma = channel_affine(g, call, affine), beta = channel_affine(g, call, affine + 1);
    Moments m = {channel_input(g, call, stored), channel_input(g, call, stored + 1)};
    bool is_training = attr_int(call, "training_mode") || has_output(call, 1);
    if (is_training) {
        Moments old = m;
        double momentum = attr_float(call, "momentum");
        m = image_moments(g, x, all_but_channels(g, call));
        call->out[1] = flatten(g, add(g, times(g, old.mean, momentum), times(g, m.mean, 1 - momentum)));
        call->out[2] = flatten(g, add(g, times(g, old.variance, momentum), times(g, m.variance, 1 - momentum)));
        call->out[3] = flatten(g, m.mean);
        call->out[4] = flatten(g, m.variance);
    }
    Value scale = divide(g, gamma ? gamma : scalar_like(g, x, 1), deviation(g, call, m.variance));
    if (is_training) return add_optional(g, mul(g, sub(g, x, m.mean), scale), beta);
    return add(g, mul(g, x, scale), add_optional(g, negate(g, mul(g, m.mean, scale)), beta));
}

/* Gamma is the same for all that the moments span, so two sums serve all three gradients. No tensor of x's size is read
 * twice but x and dy, so none has to be stored between the sums and the result. */
static Value batch_norm_backward(Graph *g, const Call *call) {
    Value x = call->in[0], dy = call->in[1], centre = channel_input(g, call, 2);
    require_shape(g, dy, x->shape, "the gradient");
    uint32_t axes = all_but_channels(g, call);
    Value scale = reciprocal(g, deviation(g, call, channel_input(g, call, 3)));
    Value dbeta = reduce(g, FOLD_SUM, dy, axes),
          dgamma = mul(g, reduce(g, FOLD_SUM, mul(g, dy, sub(g, x, centre)), axes), scale);
    call->out[1] = parameter_gradient(g, call, dgamma, axes);
    call->out[2] = parameter_gradient(g, call, dbeta, axes);
    double share = (double)volume(&dbeta->shape) / (double)volume(&x->shape);
    Value slope = times(g, mul(g, dgamma, scale), -share), offset = times(g, dbeta, -share);
    Value through_moments = add(g, mul(g, sub(g, x, centre), slope), offset);
    return mul(g, add(g, dy, through_moments), mul_optional(g, scale, channel_affine(g, call, 4)));
}

/* As [N][C][rest], the channels are the one spatial axis of a pool. */
static Value local_response_norm(Graph *g, const Call *call) {
    Value x = call->in[0], rows = as_matrices(g, x, channel_axis(g, call, x), 2);
    int64_t size = attr_int(call, "size");
    Value sums = window(g, FOLD_SUM, square(g, rows), &(Taps){size, 1, 1, (max64(size, 1) - 1) / 2}, &x->shape.dim[1]);
    Value base = plus(g, times(g, reshape(g, sums, x->shape), attr_float(call, "alpha") / (double)size),
                      attr_float(call, "bias"));
    double beta = attr_float(call, "beta");
    if (beta != 0.75) return mul(g, x, raise_to(g, base, -beta));
    Value root = unary(g, OP_SQRT, base); /* two roots cost far less than the power that nearly all models use */
    return divide(g, x, mul(g, root, unary(g, OP_SQRT, root)));
}

static Value lp_norm(Graph *g, const Call *call) {
    int64_t p = attr_int(call, "p");
    REQUIRE(g, p == 1 || p == 2, "p must be 1 or 2");
    Value x = call->in[0],
          sums = reduce(g, FOLD_SUM, p == 1 ? unary(g, OP_ABS, x) : square(g, x), 1U << attr_axis(call, "axis"));
    return where(g, equals(g, sums, 0), sums, divide(g, x, p == 1 ? sums : unary(g, OP_SQRT, sums)));
}

static Value mean_variance_norm(Graph *g, const Call *call) {
    Value x = call->in[0];
    Ints axes = find_attr(call, "axes") ? attr_ints(call, "axes") : (Ints){3, (const int64_t[]){0, 2, 3}};
    Moments m = moments(g, x, axes.count ? axis_mask(g->pool, axes, rank_of(x)) : axis_range(0, rank_of(x)));
    return divide(g, sub(g, x, m.mean), plus(g, unary(g, OP_SQRT, m.variance), epsilon_of(call)));
}

#define EPSILON ATTR("epsilon", FLOAT, 1e-5)
#define GIVEN_EPSILON ATTR("epsilon", FLOAT, REQUIRED)
#define LAST_AXIS ATTR("axis", INT, -1)
#define BEGIN_AXIS ATTR("begin_norm_axis", INT, -1)
#define AFFINE ATTR("use_affine", FLAG, 1)
#define STATS ATTR("keep_stats", FLAG, 1)
#define STASH ATTR("stash_type", INT, 1)

const Op norm_ops[] = {
    {"SoftMax", NULL, softmax, "x", "y stats?", ATTRS({"axis", INT, 1}, {"mode", ONE_OF("none|inf_as_zero")}), MIXED,
     NORM_SOFTMAX},
    {NULL, "Softmax", softmax, "x", ATTRS(LAST_AXIS), .variant = NORM_SOFTMAX},
    {"LogSoftmax", "LogSoftmax", softmax, "x", ATTRS(LAST_AXIS), .variant = NORM_LOG_SOFTMAX},
    {NULL, "Hardmax", hardmax, "x", ATTRS(LAST_AXIS)},
    {"LayerNorm", NULL, layer_norm, "x gamma? beta?", "y mean? variance?", ATTRS(BEGIN_AXIS, AFFINE, STATS, EPSILON),
     MIXED, NORM_LAYER},
    {NULL, "LayerNormalization", layer_norm, "x gamma beta?", "y mean? inverse_deviation?",
     ATTRS(LAST_AXIS, EPSILON, STASH), MIXED, NORM_LAYER},
    {"RMSNorm", NULL, layer_norm, "x gamma?", ATTRS(BEGIN_AXIS, EPSILON), MIXED, NORM_RMS},
    {NULL, "RMSNormalization", layer_norm, "x gamma", ATTRS(LAST_AXIS, EPSILON, STASH), MIXED, NORM_RMS},
    {"GroupNorm", NULL, group_norm, "x gamma? beta?", "y mean? variance?",
     ATTRS({"groups", INT, REQUIRED}, AFFINE, STATS, EPSILON, DATA_FORMAT), MIXED},
    {NULL, "GroupNormalization", group_norm, "x gamma beta", ATTRS({"num_groups", INT, REQUIRED}, EPSILON, STASH)},
    {NULL, "InstanceNormalization", group_norm, "x gamma beta", ATTRS(EPSILON)},
    {"BatchNormInference", NULL, batch_norm, "x gamma beta mean variance", ATTRS(GIVEN_EPSILON, DATA_FORMAT), MIXED, 1},
    {"BatchNormForwardTraining", NULL, batch_norm, "x mean variance gamma? beta?",
     "y running_mean running_variance batch_mean batch_variance",
     ATTRS(GIVEN_EPSILON, {"momentum", FLOAT, 0.5}, DATA_FORMAT), MIXED, 3},
    {NULL, "BatchNormalization", batch_norm, "x gamma beta mean variance",
     "y running_mean? running_variance? batch_mean? batch_variance?",
     ATTRS(EPSILON, {"momentum", FLOAT, 0.9}, {"training_mode", FLAG}, {"spatial", FLAG, 1}), MIXED, 1},
    {NULL, "LRN", local_response_norm, "x",
     ATTRS({"size", INT, REQUIRED}, {"alpha", FLOAT, 1e-4}, {"beta", FLOAT, 0.75}, {"bias", FLOAT, 1})},
    {NULL, "LpNormalization", lp_norm, "x", ATTRS(LAST_AXIS, {"p", INT, 2})},
    {NULL, "MeanVarianceNormalization", mean_variance_norm, "x", ATTRS({"axes", INTS}, {"epsilon", FLOAT, 1e-9})},
    {"SoftMaxBackward", NULL, softmax_backward, "dy y", "dx", ATTRS({"axis", INT, 1}), MIXED, NORM_SOFTMAX},
    {"LogSoftmaxBackward", NULL, softmax_backward, "dy y", "dx", ATTRS(LAST_AXIS), .variant = NORM_LOG_SOFTMAX},
    {"LayerNormBackward", NULL, layer_norm_backward, "x dy mean variance gamma? beta?", "dx dgamma? dbeta?",
     ATTRS(BEGIN_AXIS, AFFINE, EPSILON), MIXED},
    {"BatchNormTrainingBackward", NULL, batch_norm_backward, "x dy mean variance gamma?", "dx dgamma? dbeta?",
     ATTRS(GIVEN_EPSILON, DATA_FORMAT), MIXED},
    {0},
};

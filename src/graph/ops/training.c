/* Dropout and losses. */
#include "graph/ops/compose.h"

/* ---- The random generator Philox4x32-10, on s32 values that stand for unsigned words ---- */

static Value word(Graph *g, uint32_t bits) { return integer(g, SNUG_S32, bits); }
static Value low_half(Graph *g, Value x) { return both(g, x, word(g, UINT16_MAX)); }
static Value high_half(Graph *g, Value x) { return low_half(g, with_scalar(g, OP_SHIFT, x, -16)); }
static Value mix(Graph *g, Value a, Value b, Value c) { return binary(g, OP_XOR, binary(g, OP_XOR, a, b), c); }

/* The upper word of a 64-bit product, from halves, so that it stays in vector lanes. */
static Value upper_product(Graph *g, Value x, uint32_t factor) {
    Value low = low_half(g, x), high = high_half(g, x), by_low = word(g, factor & UINT16_MAX),
          by_high = word(g, factor >> 16);
    Value first = add(g, mul(g, high, by_low), high_half(g, mul(g, low, by_low)));
    Value second = add(g, mul(g, low, by_high), low_half(g, first));
    return add(g, mul(g, high, by_high), add(g, high_half(g, first), high_half(g, second)));
}

static void philox(Graph *g, Value counter[4], Value key[2]) {
    static const uint32_t factors[] = {0xD2511F53, 0xCD9E8D57}, increments[] = {0x9E3779B9, 0xBB67AE85};
    for (int round = 0; round < 10; round++) {
        Value next[] = {mix(g, upper_product(g, counter[2], factors[1]), counter[1], key[0]),
                        mul(g, counter[2], word(g, factors[1])),
                        mix(g, upper_product(g, counter[0], factors[0]), counter[3], key[1]),
                        mul(g, counter[0], word(g, factors[0]))};
        memcpy(counter, next, sizeof next);
        for (int i = 0; i < 2; i++) key[i] = add(g, key[i], word(g, increments[i]));
    }
}

static Value word_of(Graph *g, Value x, int index) {
    return cast(g, with_scalar(g, OP_SHIFT, x, -32.0 * index), SNUG_S32);
}

/* A word for each of `count` positions, as oneDNN's CPU reference draws them. Offset 0 selects its older scheme. */
static Value draw_words(Graph *g, Value seed, Value offset, int64_t count) {
    if (count > INT32_MAX) fail(g->pool, SNUG_UNSUPPORTED, "it takes fewer than 2^31 elements");
    Value is_old = equals(g, offset, 0), block = times(g, iota(g, SNUG_S32, SHAPE(ceil_div(count, 4), 1), 0), 4);
    Value key[] = {word_of(g, seed, 0), where(g, is_old, word_of(g, seed, 0), word_of(g, seed, 1))};
    Value words[] = {where(g, is_old, block, word_of(g, offset, 0)),
                     where(g, is_old, plus(g, block, 1), word_of(g, offset, 1)), block,
                     keep_if(g, is_old, plus(g, block, 3), 0)};
    philox(g, words, key);
    for (int i = 0; i < 4; i++) words[i] = i == 2 ? words[i] : where(g, is_old, words[2], words[i]);
    return slice(g, flatten(g, concat(g, words, 4, 1)), 0, 0, count, 1);
}

/* ---- Dropout ---- */

/* An element's draw follows from where it lies in the result's memory. */
static Value draws_for(Graph *g, const Call *call, const Node *x) {
    const snug_tensor *declared = &call->op->outputs[0]->tensor;
    Shape strides = declared->strided && declared->rank == rank_of(x) ? shape_from(declared->rank, declared->strides)
                                                                      : dense_strides(&x->shape);
    Value position = integer(g, SNUG_S32, 0);
    for (int axis = 0; axis < rank_of(x); axis++) {
        REQUIRE(g, strides.dim[axis] >= 0 && checked_mul(g->pool, strides.dim[axis], extent_of(x, axis)) <= INT32_MAX,
                "its result spans more than 2^31 elements");
        position = add(g, position, times(g, coordinates(g, SNUG_S32, x, axis), (double)strides.dim[axis]));
    }
    Value seed = to_scalar(g, cast(g, call->in[1], SNUG_S64)), offset = to_scalar(g, cast(g, call->in[2], SNUG_S64));
    Value words = draw_words(g, seed, offset, span_of(&x->shape, &strides));
    return reshape(g, is_dense(&x->shape, &strides) ? words : take(g, words, position, 0), x->shape);
}

static Value dropout(Graph *g, const Call *call) {
    Value x = call->in[0], rate = clamp(g, to_scalar(g, call->in[3]), 0, 1), top_bit = word(g, 1U << 31);
    Value threshold = word_of(g, cast(g, times(g, cast(g, rate, SNUG_F64), UINT32_MAX), SNUG_S64), 0);
    Value is_kept = less(g, binary(g, OP_XOR, threshold, top_bit), binary(g, OP_XOR, draws_for(g, call, x), top_bit));
    call->out[1] = cast(g, is_kept, SNUG_U8);
    return keep_if(g, is_kept, mul(g, x, reciprocal(g, one_minus(g, rate))), 0);
}

/* ONNX does not say which numbers to draw, so only a dropout that drops nothing has a result to match. */
static Value idle_dropout(Graph *g, const Call *call) {
    Value x = call->in[0];
    if (call->in[2] && static_int(g, call, 2, NULL) && (!call->in[1] || static_float(g, call, 1) != 0))
        fail(g->pool, SNUG_UNSUPPORTED, "training mode is not supported");
    call->out[1] = filled(g, call->op->opset < 10 ? x->dtype : SNUG_BOOLEAN, x->shape, 1);
    return x;
}

/* ---- Losses ---- */

static Value likelihood_loss(Graph *g, const Call *call, Value log_probabilities) {
    check_axis(g, log_probabilities, 1);
    Shape samples = log_probabilities->shape;
    samples.dim[1] = 1;
    Value labels = cast(g, call->in[1], SNUG_S64), is_ignored = filled(g, SNUG_BOOLEAN, labels->shape, 0);
    if (find_attr(call, "ignore_index")) {
        is_ignored = binary(g, OP_EQUAL, labels, integer(g, SNUG_S64, attr_int(call, "ignore_index")));
        labels = where(g, is_ignored, scalar_like(g, labels, 0), labels);
    }
    labels = reshape(g, labels, samples);
    is_ignored = reshape(g, is_ignored, samples);
    Value zero = scalar_like(g, log_probabilities, 0);
    Value weights = call->in[2] ? gather(g, per_channel(g, call, call->in[2], log_probabilities), labels, 1)
                                : scalar_like(g, zero, 1);
    Value losses = where(g, is_ignored, zero, negate(g, mul(g, gather(g, log_probabilities, labels, 1), weights)));
    if (attr_is(call, "reduction", "none")) return drop_axes(g, losses, 1U << 1);
    Value total = to_scalar(g, reduce(g, FOLD_SUM, flatten(g, losses), 1));
    if (attr_is(call, "reduction", "sum")) return total;
    return divide(g, total, to_scalar(g, reduce(g, FOLD_SUM, flatten(g, where(g, is_ignored, zero, weights)), 1)));
}

static Value negative_log_likelihood(Graph *g, const Call *call) { return likelihood_loss(g, call, call->in[0]); }

static Value cross_entropy(Graph *g, const Call *call) {
    call->out[1] = from_channels_last(g, call, norm(g, NORM_LOG_SOFTMAX, to_channels_last(g, call, call->in[0]), 0));
    return likelihood_loss(g, call, call->out[1]);
}

#define LOSS ATTRS({"reduction", ONE_OF("mean|sum|none")}, {"ignore_index", INT, NO_DEFAULT})

const Op training_ops[] = {
    {"Dropout", NULL, dropout, "x seed offset rate", "y mask?", .traits = MIXED},
    {NULL, "Dropout", idle_dropout, "x ratio!? training_mode!?", "y mask?",
     ATTRS({"ratio", FLOAT, 0.5}, {"seed", INT, NO_DEFAULT}), MIXED},
    {NULL, "NegativeLogLikelihoodLoss", negative_log_likelihood, "log_probabilities labels weights?", "loss", LOSS},
    {NULL, "SoftmaxCrossEntropyLoss", cross_entropy, "scores labels weights?", "loss log_probabilities?", LOSS},
    {0},
};

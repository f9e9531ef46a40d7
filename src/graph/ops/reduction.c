/* Reductions, running totals and rankings. */
#include "graph/ops/compose.h"

typedef enum { SUM, MEAN, MAXIMUM, MINIMUM, PRODUCT, L1, L2, SUM_SQUARE, LOG_SUM, LOG_SUM_EXP } Reduction;

/* What can be taken off before exponentials are summed. An infinity cannot. */
static Value finite_or_zero(Graph *g, Value x) { return keep_if(g, below(g, unary(g, OP_ABS, x), INFINITY), x, 0); }

static Value log_sum_exp(Graph *g, Value x, uint32_t axes) {
    Value shift = finite_or_zero(g, reduce(g, FOLD_MAX, x, axes));
    return add(g, unary(g, OP_LOG, reduce(g, FOLD_SUM, unary(g, OP_EXP, sub(g, x, shift)), axes)), shift);
}

static Value as_float(Graph *g, Value x) { return cast(g, x, is_float(x->dtype) ? x->dtype : SNUG_F64); }

static Value reduce_by(Graph *g, Reduction kind, Value x, uint32_t axes) {
    switch (kind) {
    case SUM: return reduce(g, FOLD_SUM, x, axes);
    case MEAN: return mean(g, x, axes);
    case MAXIMUM: return reduce(g, FOLD_MAX, x, axes);
    case MINIMUM: return reduce(g, FOLD_MIN, x, axes);
    case PRODUCT: return reduce(g, FOLD_PRODUCT, x, axes);
    case L1: return reduce(g, FOLD_SUM, unary(g, OP_ABS, x), axes);
    case SUM_SQUARE: return reduce(g, FOLD_SUM, square(g, x), axes);
    case L2: return unary(g, OP_SQRT, reduce(g, FOLD_SUM, square(g, as_float(g, x)), axes));
    case LOG_SUM: return unary(g, OP_LOG, reduce(g, FOLD_SUM, as_float(g, x), axes));
    default: return log_sum_exp(g, as_float(g, x), axes);
    }
}

static Value keep_axes_if_asked(Graph *g, const Call *call, Value y, uint32_t axes) {
    return attr_int(call, is_onnx(call) ? "keepdims" : "keep_dims") ? y : drop_axes(g, y, axes);
}

/* No axes means all of them in ONNX, and none in oneDNN. */
static Value reduction(Graph *g, const Call *call) {
    Value x = call->in[0];
    uint32_t axes = axis_mask(g->pool, static_ints(g, call, 1, "axes"), rank_of(x));
    if (!axes && is_onnx(call) && !attr_int(call, "noop_with_empty_axes")) axes = axis_range(0, rank_of(x));
    return keep_axes_if_asked(g, call, cast(g, reduce_by(g, call->row->variant, x, axes), x->dtype), axes);
}

/* Values in the opposite order. Negating the lowest integer would overflow. */
static Value opposite(Graph *g, Value x) {
    return is_float(x->dtype) ? negate(g, x) : binary(g, OP_XOR, x, integer(g, x->dtype, -1));
}

static Value extreme_position(Graph *g, const Call *call) {
    int axis = attr_axis(call, "axis");
    Value x = call->row->variant == MAXIMUM ? call->in[0] : opposite(g, call->in[0]);
    REQUIRE(g, extent_of(x, axis), "axis %d is empty", axis);
    bool from_end = attr_int(call, "select_last_index");
    Value position = reduce(g, FOLD_ARGMAX, from_end ? reverse(g, x, axis) : x, 1U << axis);
    if (from_end) position = sub(g, integer(g, SNUG_S64, extent_of(x, axis) - 1), position);
    return keep_axes_if_asked(g, call, position, 1U << axis);
}

static Value top_k(Graph *g, const Call *call) {
    Value x = call->in[0];
    int axis = attr_axis(call, "axis");
    int64_t k = static_int(g, call, 1, "k");
    REQUIRE(g, k >= 0 && k <= extent_of(x, axis), "k is %lld, but axis %d has %lld elements", (long long)k, axis,
            (long long)extent_of(x, axis));
    call->out[1] = argsort(g, attr_int(call, "largest") ? FOLD_MAX : FOLD_MIN, x, axis, k);
    return gather(g, x, call->out[1], axis);
}

/* ---- Running totals ---- */

static Value delayed(Graph *g, Value x, int axis, int64_t by, double identity) {
    by = min64(by, extent_of(x, axis));
    return pad_axis(g, x, axis, by, -by, scalar_like(g, x, identity));
}

static Value log_add_exp(Graph *g, Value a, Value b) {
    Value shift = finite_or_zero(g, binary(g, OP_MAX, a, b));
    Value sum = add(g, unary(g, OP_EXP, sub(g, a, shift)), unary(g, OP_EXP, sub(g, b, shift)));
    return add(g, unary(g, OP_LOG, sum), shift);
}

/* Each round doubles the number of elements that a total covers. */
static Value scan(Graph *g, Value x, int axis, Value (*join)(Graph *, Value, Value), double identity) {
    for (int64_t covered = 1; covered < extent_of(x, axis); covered *= 2)
        x = join(g, x, delayed(g, x, axis, covered, identity));
    return x;
}

static Value running_total(Graph *g, const Call *call) {
    Value x = call->in[0];
    int axis = wrap_axis(g->pool, static_int(g, call, 1, NULL), rank_of(x));
    bool is_product = call->row->variant == PRODUCT, backwards = attr_int(call, "reverse");
    if (backwards) x = reverse(g, x, axis);
    if (attr_int(call, "exclusive")) x = delayed(g, x, axis, 1, is_product);
    x = is_product ? scan(g, x, axis, mul, 1) : cumsum(g, x, axis);
    return backwards ? reverse(g, x, axis) : x;
}

static Value running_log_sum_exp(Graph *g, const Call *call) {
    return scan(g, call->in[0], attr_axis(call, "axis"), log_add_exp, -INFINITY);
}

#define IN_ONEDNN(name, kind) \
    { name, NULL, reduction, "x axes!?", ATTRS({"axes", INTS}, {"keep_dims", FLAG}), .variant = (kind) }
#define IN_ONNX(name, kind)                                                                              \
    {                                                                                                    \
        NULL, name, reduction, "x axes!?",                                                               \
            ATTRS({"axes", INTS}, {"keepdims", FLAG, 1}, {"noop_with_empty_axes", FLAG}), INTEGERS, kind \
    }
#define POSITION ATTRS({"axis", INT, 0}, {"keepdims", FLAG, 1}, {"select_last_index", FLAG}), INTEGERS
#define RUNNING ATTRS({"exclusive", FLAG}, {"reverse", FLAG}), INTEGERS

const Op reduction_ops[] = {
    IN_ONEDNN("ReduceSum", SUM),
    IN_ONEDNN("ReduceMean", MEAN),
    IN_ONEDNN("ReduceMax", MAXIMUM),
    IN_ONEDNN("ReduceMin", MINIMUM),
    IN_ONEDNN("ReduceProd", PRODUCT),
    IN_ONEDNN("ReduceL1", L1),
    IN_ONEDNN("ReduceL2", L2),
    IN_ONNX("ReduceSum", SUM),
    IN_ONNX("ReduceMean", MEAN),
    IN_ONNX("ReduceMax", MAXIMUM),
    IN_ONNX("ReduceMin", MINIMUM),
    IN_ONNX("ReduceProd", PRODUCT),
    IN_ONNX("ReduceL1", L1),
    IN_ONNX("ReduceL2", L2),
    IN_ONNX("ReduceSumSquare", SUM_SQUARE),
    IN_ONNX("ReduceLogSum", LOG_SUM),
    IN_ONNX("ReduceLogSumExp", LOG_SUM_EXP),
    {NULL, "ArgMax", extreme_position, "x", POSITION, MAXIMUM},
    {NULL, "ArgMin", extreme_position, "x", POSITION, MINIMUM},
    {NULL, "TopK", top_k, "x k!?", "values indices",
     ATTRS({"k", INT, NO_DEFAULT}, {"axis", INT, -1}, {"largest", FLAG, 1}, {"sorted", FLAG, 1}), INTEGERS},
    {NULL, "CumSum", running_total, "x axis!", RUNNING, SUM},
    {NULL, "CumProd", running_total, "x axis!", RUNNING, PRODUCT},
    {NULL, "LogCumSumExp", running_log_sum_exp, "x", ATTRS({"axis", INT, 0})},
    {0},
};

/* Activation functions, and the gradients that oneDNN defines for them. */
#include "graph/ops/compose.h"

/* 1/2 (1 + tanh u) is sigmoid 2u, and 2u is x (GELU_LINEAR + GELU_CUBIC x^2). */
#define GELU_LINEAR (2 * M_2_SQRTPI * M_SQRT1_2)
#define GELU_CUBIC (0.044715 * GELU_LINEAR)

static Value sigmoid(Graph *g, Value x) { return unary(g, OP_SIGMOID, x); }

static Value tanh_gate(Graph *g, Value x) {
    return sigmoid(g, mul(g, x, plus(g, times(g, square(g, x), GELU_CUBIC), GELU_LINEAR)));
}

static bool is_by_tanh(const Call *call) {
    return attr_is(call, "mode", "gelu_tanh") || attr_is(call, "approximate", "tanh");
}

static Value softplus(Graph *g, Value x) {
    return add(g, clamp(g, x, 0, INFINITY), unary(g, OP_LOG1P, unary(g, OP_EXP, negate(g, unary(g, OP_ABS, x)))));
}

static Value leak(Graph *g, Value x, Value slope) { return where(g, below(g, x, 0), mul(g, x, slope), x); }

static Value exponential_unit(Graph *g, Value x, Value exponent, double alpha) {
    return where(g, above(g, x, 0), x, times(g, unary(g, OP_EXPM1, exponent), alpha));
}

static Value hard_line(Graph *g, const Call *call) {
    return plus(g, times(g, call->in[0], attr_float(call, "alpha")), attr_float(call, "beta"));
}

static Value relu(Graph *g, const Call *call) { return clamp(g, call->in[0], 0, INFINITY); }
static Value hard_sigmoid(Graph *g, const Call *call) { return clamp(g, hard_line(g, call), 0, 1); }
static Value hard_swish(Graph *g, const Call *call) { return unary(g, OP_HARDSWISH, call->in[0]); }
static Value elu(Graph *g, const Call *call) {
    return exponential_unit(g, call->in[0], call->in[0], attr_float(call, "alpha"));
}
static Value selu(Graph *g, const Call *call) { return times(g, elu(g, call), attr_float(call, "gamma")); }

static Value celu(Graph *g, const Call *call) {
    double alpha = attr_float(call, "alpha");
    return exponential_unit(g, call->in[0], times(g, call->in[0], 1 / alpha), alpha);
}

static Value leaky_relu(Graph *g, const Call *call) {
    return leak(g, call->in[0], scalar_like(g, call->in[0], attr_float(call, "alpha")));
}

static Value slope_of(Graph *g, const Call *call) {
    Value x = call->in[0], slope = call->in[1];
    bool by_channel = is_onnx(call)
                          ? call->op->opset < 7
                          : !find_attr(call, "per_channel_broadcast") || attr_int(call, "per_channel_broadcast");
    if (by_channel && rank_of(slope) == 1 && rank_of(x) > 1) return along(g, slope, x, channel_axis(g, call, x));
    check_broadcasts_to(g, slope, x);
    return slope;
}

static Value prelu(Graph *g, const Call *call) { return leak(g, call->in[0], slope_of(g, call)); }

static Value thresholded_relu(Graph *g, const Call *call) {
    return keep_if(g, above(g, call->in[0], attr_float(call, "alpha")), call->in[0], 0);
}

static Value clip(Graph *g, const Call *call) {
    Value x = clamp(g, call->in[0], attr_float(call, "min"), attr_float(call, "max"));
    if (call->in[1]) x = binary(g, OP_MAX, x, to_scalar(g, call->in[1]));
    return call->in[2] ? binary(g, OP_MIN, x, to_scalar(g, call->in[2])) : x;
}

static Value gelu(Graph *g, const Call *call) {
    Value x = call->in[0];
    return is_by_tanh(call) ? mul(g, x, tanh_gate(g, x)) : unary(g, OP_GELU, x);
}

static Value swish(Graph *g, const Call *call) {
    Value x = call->in[0];
    double alpha = attr_float(call, "alpha");
    return alpha == 1 ? unary(g, OP_SILU, x) : mul(g, x, sigmoid(g, times(g, x, alpha)));
}

static Value gated_gelu(Graph *g, const Call *call) { return mul(g, gelu(g, call), call->in[1]); }
static Value gated_swish(Graph *g, const Call *call) { return mul(g, swish(g, call), call->in[1]); }

/* tanh(softplus x) is n / (n + 2) for n = (1 + e^x)^2 - 1, and rounds to 1 long before that overflows. */
typedef struct {
    Value x, power, n;
} Mish;

static Mish mish_terms(Graph *g, Value x) {
    x = clamp(g, x, -INFINITY, 20);
    Value power = unary(g, OP_EXP, x);
    return (Mish){x, power, mul(g, power, plus(g, power, 2))};
}

static Value mish(Graph *g, const Call *call) {
    Value n = mish_terms(g, call->in[0]).n;
    return mul(g, call->in[0], divide(g, n, plus(g, n, 2)));
}

static Value softsign(Graph *g, const Call *call) {
    return divide(g, call->in[0], plus(g, unary(g, OP_ABS, call->in[0]), 1));
}

static Value scaled_softplus(Graph *g, const Call *call) {
    double beta = attr_float(call, "beta");
    return times(g, softplus(g, times(g, call->in[0], beta)), 1 / beta);
}

static Value shrink(Graph *g, const Call *call) {
    Dtype dtype = call->in[0]->dtype;
    Value x = cast(g, call->in[0], is_float(dtype) ? dtype : SNUG_F64);
    double bias = attr_float(call, "bias"), limit = attr_float(call, "lambd");
    Value upper = keep_if(g, above(g, x, limit), plus(g, x, -bias), 0);
    return cast(g, where(g, below(g, x, -limit), plus(g, x, bias), upper), dtype);
}

/* ---- Gradients. With use_dst, the first input is the forward op's result. ---- */

static Value incoming(Graph *g, const Call *call) {
    Value dy = call->in[call->op->n_inputs - 1];
    require_shape(g, dy, call->in[0]->shape, "the gradient");
    return dy;
}

static Value forward_result(Graph *g, const Call *call, Opcode op) {
    return attr_int(call, "use_dst") ? call->in[0] : unary(g, op, call->in[0]);
}

static Value passed_between(Graph *g, const Call *call, Value x, double lo, double hi) {
    return keep_if(g, above(g, x, lo), keep_if(g, below(g, x, hi), incoming(g, call), 0), 0);
}

static Value abs_backward(Graph *g, const Call *call) { return mul(g, incoming(g, call), sign(g, call->in[0])); }
static Value relu_backward(Graph *g, const Call *call) {
    return keep_if(g, above(g, call->in[0], 0), incoming(g, call), 0);
}

static Value clamp_backward(Graph *g, const Call *call) {
    return passed_between(g, call, call->in[0], attr_float(call, "min"), attr_float(call, "max"));
}

static Value hard_sigmoid_backward(Graph *g, const Call *call) {
    return times(g, passed_between(g, call, hard_line(g, call), 0, 1), attr_float(call, "alpha"));
}

static Value hard_swish_backward(Graph *g, const Call *call) {
    Value x = call->in[0], slope = keep_if(g, below(g, x, 3), plus(g, times(g, x, 1.0 / 3), 0.5), 1);
    return keep_if(g, above(g, x, -3), mul(g, incoming(g, call), slope), 0);
}

static Value sigmoid_backward(Graph *g, const Call *call) {
    Value y = forward_result(g, call, OP_SIGMOID);
    return mul(g, incoming(g, call), mul(g, y, one_minus(g, y)));
}

static Value tanh_backward(Graph *g, const Call *call) {
    return mul(g, incoming(g, call), one_minus(g, square(g, forward_result(g, call, OP_TANH))));
}

static Value sqrt_backward(Graph *g, const Call *call) {
    return divide(g, incoming(g, call), times(g, forward_result(g, call, OP_SQRT), 2));
}

static Value elu_backward(Graph *g, const Call *call) {
    Value x = call->in[0], dy = incoming(g, call);
    double alpha = attr_float(call, "alpha");
    Value slope = attr_int(call, "use_dst") ? plus(g, x, alpha) : times(g, unary(g, OP_EXP, x), alpha);
    return mul(g, dy, where(g, above(g, x, 0), scalar_like(g, x, 1), slope));
}

static Value softplus_backward(Graph *g, const Call *call) {
    return mul(g, incoming(g, call), sigmoid(g, times(g, call->in[0], attr_float(call, "beta"))));
}

/* The gate's slope is 4 e^x (1 + e^x) / (n + 2)^2. */
static Value mish_backward(Graph *g, const Call *call) {
    Mish m = mish_terms(g, call->in[0]);
    Value share = reciprocal(g, plus(g, m.n, 2));
    Value rise = mul(g, mul(g, times(g, mul(g, plus(g, m.power, 1), m.power), 4), share), m.x);
    return mul(g, mul(g, add(g, rise, m.n), share), incoming(g, call));
}

static Value gelu_backward(Graph *g, const Call *call) {
    Value x = call->in[0];
    if (!is_by_tanh(call)) return mul(g, unary(g, OP_GELU_SLOPE, x), incoming(g, call));
    Value gate = tanh_gate(g, x), inner_slope = plus(g, times(g, square(g, x), 3 * GELU_CUBIC), GELU_LINEAR);
    Value gate_slope = mul(g, mul(g, gate, one_minus(g, gate)), inner_slope);
    return mul(g, incoming(g, call), add(g, gate, mul(g, x, gate_slope)));
}

static Value prelu_backward(Graph *g, const Call *call) {
    Value x = call->in[0], slope = slope_of(g, call), dy = incoming(g, call);
    /* This comes first, so that memory is read and written at once, and the sum finds x and dy in cache. */
    Value dx = where(g, above(g, x, 0), dy, mul(g, dy, slope));
    Value dslope = sum_to_shape(g, mul(g, dy, clamp(g, x, -INFINITY, 0)), &slope->shape);
    call->out[1] = reshape(g, dslope, call->in[1]->shape);
    return dx;
}

#define ALPHA ATTR("alpha", FLOAT, REQUIRED)
#define ALPHA_BETA ALPHA, ATTR("beta", FLOAT, REQUIRED)
#define BOUNDS ATTR("min", FLOAT, REQUIRED), ATTR("max", FLOAT, REQUIRED)
#define GELU_MODE ATTRS({"mode", ONE_OF("gelu_erf|gelu_tanh")})
#define APPROXIMATE ATTRS({"approximate", ONE_OF("none|tanh")})
#define USE_DST ATTR("use_dst", FLAG, 1)

const Op activation_ops[] = {
    {"ReLU", "Relu", relu, "x", .traits = INTEGERS},
    {"LeakyReLU", NULL, leaky_relu, "x", ATTRS(ALPHA)},
    {NULL, "LeakyRelu", leaky_relu, "x", ATTRS({"alpha", FLOAT, 0.01})},
    {"PReLU", NULL, prelu, "x slope", ATTRS(DATA_FORMAT, {"per_channel_broadcast", FLAG, 1})},
    {NULL, "PRelu", prelu, "x slope", .traits = INTEGERS},
    {NULL, "ThresholdedRelu", thresholded_relu, "x", ATTRS({"alpha", FLOAT, 1})},
    {"Clamp", NULL, clip, "x", ATTRS(BOUNDS)},
    {NULL, "Clip", clip, "x min? max?", ATTRS({"min", FLOAT, -INFINITY}, {"max", FLOAT, INFINITY}), .traits = INTEGERS},
    {"Elu", NULL, elu, "x", ATTRS(ALPHA)},
    {NULL, "Elu", elu, "x", ATTRS({"alpha", FLOAT, 1})},
    {NULL, "Celu", celu, "x", ATTRS({"alpha", FLOAT, 1})},
    {NULL, "Selu", selu, "x", ATTRS({"alpha", FLOAT, 1.67326324}, {"gamma", FLOAT, 1.05070099})},
    {"GELU", NULL, gelu, "x", GELU_MODE},
    {NULL, "Gelu", gelu, "x", APPROXIMATE},
    {NULL, "GeGLU", gated_gelu, "gate x", APPROXIMATE},
    {NULL, "Swish", swish, "x", ATTRS({"alpha", FLOAT, 1})},
    {NULL, "SwiGLU", gated_swish, "gate x", ATTRS({"alpha", FLOAT, 1})},
    {"HardSigmoid", NULL, hard_sigmoid, "x", ATTRS(ALPHA_BETA)},
    {NULL, "HardSigmoid", hard_sigmoid, "x", ATTRS({"alpha", FLOAT, 0.2}, {"beta", FLOAT, 0.5})},
    {"HardSwish", "HardSwish", hard_swish, "x"},
    {"Mish", "Mish", mish, "x"},
    {"SoftPlus", "Softplus", scaled_softplus, "x", ATTRS({"beta", FLOAT, 1})},
    {NULL, "Softsign", softsign, "x"},
    {NULL, "Shrink", shrink, "x", ATTRS({"bias", FLOAT, 0}, {"lambd", FLOAT, 0.5}), .traits = INTEGERS},
    {"AbsBackward", NULL, abs_backward, "x dy", "dx"},
    {"ClampBackward", NULL, clamp_backward, "x dy", "dx", ATTRS(BOUNDS, USE_DST)},
    {"EluBackward", NULL, elu_backward, "x dy", "dx", ATTRS(ALPHA, USE_DST)},
    {"GELUBackward", NULL, gelu_backward, "x dy", "dx", GELU_MODE},
    {"HardSigmoidBackward", NULL, hard_sigmoid_backward, "x dy", "dx", ATTRS(ALPHA_BETA)},
    {"HardSwishBackward", NULL, hard_swish_backward, "x dy", "dx"},
    {"MishBackward", NULL, mish_backward, "x dy", "dx"},
    {"PReLUBackward", NULL, prelu_backward, "x slope dy", "dx dslope", ATTRS(DATA_FORMAT)},
    {"ReLUBackward", NULL, relu_backward, "x dy", "dx", ATTRS(USE_DST)},
    {"SigmoidBackward", NULL, sigmoid_backward, "x dy", "dx", ATTRS(USE_DST)},
    {"SoftPlusBackward", NULL, softplus_backward, "x dy", "dx", ATTRS({"beta", FLOAT, 1})},
    {"SqrtBackward", NULL, sqrt_backward, "x dy", "dx", ATTRS(USE_DST)},
    {"TanhBackward", NULL, tanh_backward, "x dy", "dx", ATTRS(USE_DST)},
    {0},
};

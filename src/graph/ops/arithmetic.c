/* Elementwise arithmetic, comparisons and logic. A row's variant is an opcode. */
#include "graph/ops/compose.h"

static Value one_operand(Graph *g, const Call *call) { return unary(g, call->row->variant, call->in[0]); }
static Value squared(Graph *g, const Call *call) { return square(g, call->in[0]); }
static Value inverse(Graph *g, const Call *call) { return reciprocal(g, call->in[0]); }
static Value signum(Graph *g, const Call *call) { return sign(g, call->in[0]); }
static Value ceiling(Graph *g, const Call *call) { return negate(g, unary(g, OP_FLOOR, negate(g, call->in[0]))); }
static Value complement(Graph *g, const Call *call) { return with_scalar(g, OP_XOR, call->in[0], 1); }

static Value bitwise_not(Graph *g, const Call *call) {
    return binary(g, OP_XOR, call->in[0], integer(g, call->in[0]->dtype, -1));
}

static Value is_nan(Graph *g, const Call *call) {
    return with_scalar(g, OP_XOR, binary(g, OP_EQUAL, call->in[0], call->in[0]), 1);
}

static Value is_infinite(Graph *g, const Call *call) {
    Value x = call->in[0];
    return binary(g, OP_OR, equals(g, x, attr_int(call, "detect_positive") ? INFINITY : NAN),
                  equals(g, x, attr_int(call, "detect_negative") ? -INFINITY : NAN));
}

/* ---- Circular and hyperbolic functions ---- */

static Value with_sign_of(Graph *g, Value magnitude, Value x) {
    return where(g, below(g, x, 0), negate(g, magnitude), magnitude);
}

static Value tangent(Graph *g, const Call *call) {
    return divide(g, unary(g, OP_SIN, call->in[0]), unary(g, OP_COS, call->in[0]));
}

/* Halving the angle twice brings t below 0.2, where the series converges fast. */
static Value arctangent(Graph *g, const Call *call) {
    Value x = call->in[0], size = unary(g, OP_ABS, x), t = binary(g, OP_MIN, size, reciprocal(g, size));
    for (int i = 0; i < 2; i++) t = divide(g, t, plus(g, unary(g, OP_SQRT, plus(g, square(g, t), 1)), 1));
    int degree = x->dtype == SNUG_F64 ? 21 : 9;
    Value step = negate(g, square(g, t)), series = scalar_like(g, x, 4.0 / degree);
    for (int power = degree - 2; power > 0; power -= 2) series = plus(g, mul(g, series, step), 4.0 / power);
    Value angle = mul(g, t, series);
    return with_sign_of(g, where(g, above(g, size, 1), plus(g, negate(g, angle), M_PI_2), angle), x);
}

/* The arcsine of a size up to 0.5, and beyond that half its arccosine. Either way the series converges fast. */
static Value small_angle(Graph *g, Value size) {
    Value t = binary(g, OP_MIN, size, unary(g, OP_SQRT, times(g, one_minus(g, size), 0.5)));
    double coefficients[24] = {1};
    int last = size->dtype == SNUG_F64 ? COUNT(coefficients) - 1 : 8;
    for (int n = 1; n <= last; n++)
        coefficients[n] = coefficients[n - 1] * (2 * n - 1) * (2 * n - 1) / (2 * n * (2 * n + 1));
    Value step = square(g, t), series = scalar_like(g, size, coefficients[last]);
    while (last--) series = plus(g, mul(g, series, step), coefficients[last]);
    return mul(g, t, series);
}

static Value arcsine(Graph *g, const Call *call) {
    Value x = call->in[0], size = unary(g, OP_ABS, x), angle = small_angle(g, size);
    return with_sign_of(g, where(g, above(g, size, 0.5), plus(g, times(g, angle, -2), M_PI_2), angle), x);
}

static Value arccosine(Graph *g, const Call *call) {
    Value x = call->in[0], size = unary(g, OP_ABS, x), angle = small_angle(g, size);
    Value acute = where(g, above(g, size, 0.5), times(g, angle, 2), plus(g, negate(g, angle), M_PI_2));
    return where(g, below(g, x, 0), plus(g, negate(g, acute), M_PI), acute);
}

static Value hyperbolic_cosine(Graph *g, const Call *call) {
    Value root = unary(g, OP_EXP, times(g, unary(g, OP_ABS, call->in[0]), 0.5)); /* e^|x| itself overflows too early */
    return add(g, mul(g, times(g, root, 0.5), root), divide(g, scalar_like(g, root, 0.5), square(g, root)));
}

static Value hyperbolic_sine(Graph *g, const Call *call) {
    return mul(g, hyperbolic_cosine(g, call), unary(g, OP_TANH, call->in[0]));
}

/* Both inverses tend to ln 2x, which takes over before x * x overflows. */
static Value log1p_or_limit(Graph *g, Value excess, Value x) {
    return where(g, above(g, x, 1e9), plus(g, unary(g, OP_LOG, x), M_LN2), unary(g, OP_LOG1P, excess));
}

static Value area_sine(Graph *g, const Call *call) {
    Value size = unary(g, OP_ABS, call->in[0]), area = square(g, size);
    Value excess = add(g, size, divide(g, area, plus(g, unary(g, OP_SQRT, plus(g, area, 1)), 1)));
    return with_sign_of(g, log1p_or_limit(g, excess, size), call->in[0]);
}

static Value area_cosine(Graph *g, const Call *call) {
    Value x = call->in[0], t = plus(g, x, -1);
    return log1p_or_limit(g, add(g, t, mul(g, unary(g, OP_SQRT, t), unary(g, OP_SQRT, plus(g, x, 1)))), x);
}

static Value area_tangent(Graph *g, const Call *call) {
    Value x = call->in[0];
    return times(g, sub(g, unary(g, OP_LOG1P, x), unary(g, OP_LOG1P, negate(g, x))), 0.5);
}

/* ---- Several operands ---- */

static void check_broadcast(Graph *g, const Call *call) {
    for (int i = 1; attr_is(call, "auto_broadcast", "none") && i < call->op->n_inputs; i++)
        REQUIRE(g, same_shape(&call->in[0]->shape, &call->in[i]->shape),
                "shapes %s and %s differ, and auto_broadcast is none", shape_of(g, call->in[0]),
                shape_of(g, call->in[i]));
}

/* In oneDNN, an s32 operand takes part in float arithmetic as a float. */
static Value operand(Graph *g, const Call *call, int index) {
    bool in_floats = !is_onnx(call) && (is_float(call->in[0]->dtype) || is_float(call->in[1]->dtype) ||
                                        is_float(call->op->outputs[0]->tensor.dtype));
    return in_floats && call->in[index]->dtype == SNUG_S32 ? cast(g, call->in[index], SNUG_F32) : call->in[index];
}

static Value fold_operands(Graph *g, const Call *call) {
    check_broadcast(g, call);
    Value y = operand(g, call, 0);
    for (int i = 1; i < call->op->n_inputs; i++) y = binary(g, call->row->variant, y, operand(g, call, i));
    return y;
}

static Value swapped_operands(Graph *g, const Call *call) {
    check_broadcast(g, call);
    return binary(g, call->row->variant, operand(g, call, 1), operand(g, call, 0));
}

static Value average(Graph *g, const Call *call) { return times(g, fold_operands(g, call), 1.0 / call->op->n_inputs); }
static Value squared_difference(Graph *g, const Call *call) { return square(g, fold_operands(g, call)); }

static Value choose(Graph *g, const Call *call) {
    Value condition = call->in[0], a = call->in[1], b = call->in[2];
    check_broadcast(g, call);
    Value y = where(g, condition, a, b);
    if (!is_onnx(call)) require_shape(g, y, broadcast_shapes(g, &a->shape, &b->shape), "the broadcast condition");
    return y;
}

static Value power_by_attribute(Graph *g, const Call *call) {
    return raise_to(g, call->in[0], attr_float(call, "beta"));
}

static Value power(Graph *g, const Call *call) {
    Value x = call->in[0], y = call->in[1];
    Number exponent;
    if (is_float(x->dtype) && is_scalar(y, &exponent))
        return broadcast(g, raise_to(g, x, as_double(y->dtype, exponent)), broadcast_shapes(g, &x->shape, &y->shape));
    Dtype common = is_float(x->dtype) ? x->dtype : is_float(y->dtype) ? SNUG_F64 : SNUG_S64;
    return cast(g, binary(g, OP_POW, cast(g, x, common), cast(g, y, common)), x->dtype);
}

static Value modulo(Graph *g, const Call *call) {
    Value x = call->in[0], divisor = call->in[1];
    if (attr_int(call, "fmod")) return binary(g, OP_REM, x, divisor);
    if (!is_float(x->dtype)) return binary(g, OP_MOD, x, divisor);
    Value rest = binary(g, OP_REM, x, divisor);
    Value opposed = binary(g, OP_XOR, below(g, rest, 0), below(g, divisor, 0));
    return where(g, equals(g, rest, 0), times(g, sign(g, divisor), 0), where(g, opposed, add(g, rest, divisor), rest));
}

/* A count that is negative or too large shifts every bit out. */
static Value shift_bits(Graph *g, const Call *call) {
    check_same_type(g, call->in[0], call->in[1]);
    Value count = cast(g, call->in[1], SNUG_S64);
    count = where(g, below(g, count, 0), scalar_like(g, count, 64), count);
    if (attr_is(call, "direction", "RIGHT")) count = negate(g, count);
    return cast(g, binary(g, OP_SHIFT, cast(g, call->in[0], SNUG_S64), count), call->in[0]->dtype);
}

static Value bias_add(Graph *g, const Call *call) {
    Value x = call->in[0];
    return add(g, x, per_channel(g, call, call->in[1], x));
}

static Value bias_add_backward(Graph *g, const Call *call) {
    Value dy = call->in[0];
    uint32_t others = ~(1U << channel_axis(g, call, dy)) & axis_range(0, rank_of(dy));
    return drop_axes(g, reduce(g, FOLD_SUM, dy, others), others);
}

#define BROADCAST ATTRS({"auto_broadcast", ONE_OF("numpy|none")})
#define NUMBERS .traits = (INTEGERS | MIXED_IN_ONEDNN)

const Op arithmetic_ops[] = {
    {"Abs", "Abs", one_operand, "x", .traits = INTEGERS, .variant = OP_ABS},
    {NULL, "Neg", one_operand, "x", .traits = INTEGERS, .variant = OP_NEG},
    {NULL, "Sign", signum, "x", .traits = INTEGERS},
    {"Round", "Round", one_operand, "x", .variant = OP_ROUND},
    {NULL, "Floor", one_operand, "x", .variant = OP_FLOOR},
    {NULL, "Ceil", ceiling, "x"},
    {"Square", NULL, squared, "x"},
    {"Sqrt", "Sqrt", one_operand, "x", .variant = OP_SQRT},
    {"Reciprocal", "Reciprocal", inverse, "x"},
    {"Exp", "Exp", one_operand, "x", .variant = OP_EXP},
    {NULL, "Expm1", one_operand, "x", .variant = OP_EXPM1},
    {"Log", "Log", one_operand, "x", .variant = OP_LOG},
    {NULL, "Log1p", one_operand, "x", .variant = OP_LOG1P},
    {NULL, "Erf", one_operand, "x", .variant = OP_ERF},
    {"Sigmoid", "Sigmoid", one_operand, "x", .variant = OP_SIGMOID},
    {"Tanh", "Tanh", one_operand, "x", .variant = OP_TANH},
    {NULL, "Sin", one_operand, "x", .variant = OP_SIN},
    {NULL, "Cos", one_operand, "x", .variant = OP_COS},
    {NULL, "Tan", tangent, "x"},
    {NULL, "Asin", arcsine, "x"},
    {NULL, "Acos", arccosine, "x"},
    {NULL, "Atan", arctangent, "x"},
    {NULL, "Sinh", hyperbolic_sine, "x"},
    {NULL, "Cosh", hyperbolic_cosine, "x"},
    {NULL, "Asinh", area_sine, "x"},
    {NULL, "Acosh", area_cosine, "x"},
    {NULL, "Atanh", area_tangent, "x"},
    {NULL, "IsNaN", is_nan, "x"},
    {NULL, "IsInf", is_infinite, "x", ATTRS({"detect_negative", FLAG, 1}, {"detect_positive", FLAG, 1})},
    {"Add", "Add", fold_operands, "a b", BROADCAST, NUMBERS, .variant = OP_ADD},
    {"Subtract", "Sub", fold_operands, "a b", BROADCAST, NUMBERS, .variant = OP_SUB},
    {"Multiply", "Mul", fold_operands, "a b", BROADCAST, NUMBERS, .variant = OP_MUL},
    {"Divide", "Div", fold_operands, "a b", BROADCAST, NUMBERS, .variant = OP_DIV},
    {"Maximum", NULL, fold_operands, "a b", BROADCAST, NUMBERS, .variant = OP_MAX},
    {"Minimum", NULL, fold_operands, "a b", BROADCAST, NUMBERS, .variant = OP_MIN},
    {"SquaredDifference", NULL, squared_difference, "a b", BROADCAST, NUMBERS, .variant = OP_SUB},
    {NULL, "Max", fold_operands, "x*", NUMBERS, .variant = OP_MAX},
    {NULL, "Min", fold_operands, "x*", NUMBERS, .variant = OP_MIN},
    {NULL, "Sum", fold_operands, "x*", NUMBERS, .variant = OP_ADD},
    {NULL, "Mean", average, "x*", .variant = OP_ADD},
    {"Pow", NULL, power_by_attribute, "x", ATTRS({"beta", FLOAT, REQUIRED})},
    {NULL, "Pow", power, "x exponent", .traits = INTEGERS | MIXED},
    {NULL, "Mod", modulo, "a b", ATTRS({"fmod", FLAG}), NUMBERS},
    {"BiasAdd", NULL, bias_add, "x bias", ATTRS(DATA_FORMAT)},
    {"BiasAddBackward", NULL, bias_add_backward, "dy", "dbias", ATTRS(DATA_FORMAT)},
    {NULL, "Equal", fold_operands, "a b", NUMBERS, .variant = OP_EQUAL},
    {NULL, "Less", fold_operands, "a b", NUMBERS, .variant = OP_LESS},
    {NULL, "LessOrEqual", fold_operands, "a b", NUMBERS, .variant = OP_LESS_EQUAL},
    {NULL, "Greater", swapped_operands, "a b", NUMBERS, .variant = OP_LESS},
    {"GreaterEqual", "GreaterOrEqual", swapped_operands, "a b", BROADCAST, NUMBERS, .variant = OP_LESS_EQUAL},
    {"Select", "Where", choose, "condition a b", BROADCAST, .traits = ANY_TYPE},
    {NULL, "Not", complement, "x", NUMBERS},
    {NULL, "And", fold_operands, "a b", NUMBERS, .variant = OP_AND},
    {NULL, "Or", fold_operands, "a b", NUMBERS, .variant = OP_OR},
    {NULL, "Xor", fold_operands, "a b", NUMBERS, .variant = OP_XOR},
    {NULL, "BitwiseNot", bitwise_not, "x", NUMBERS},
    {NULL, "BitwiseAnd", fold_operands, "a b", NUMBERS, .variant = OP_AND},
    {NULL, "BitwiseOr", fold_operands, "a b", NUMBERS, .variant = OP_OR},
    {NULL, "BitwiseXor", fold_operands, "a b", NUMBERS, .variant = OP_XOR},
    {NULL, "BitShift", shift_bits, "x count", ATTRS({"direction", ONE_OF("LEFT|RIGHT"), REQUIRED}), NUMBERS},
    {0},
};

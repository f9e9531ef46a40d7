/* ONNX's ops on quantised operands, with those that ONNX Runtime's quantiser adds. Products are exact in integers. */
#include "graph/ops/geometry.h"

typedef enum { MATMUL, CONVOLUTION } Product;
enum { ROWS = -2, COLUMNS = -1 };

/* One value, a list that runs along `axis` of `like`, or a tensor that already broadcasts. */
static Value parameter(Graph *g, Value p, const Node *like, int axis) {
    if (volume(&p->shape) == 1) return to_scalar(g, p);
    return rank_of(p) == 1 ? along(g, p, like, wrap_axis(g->pool, axis, rank_of(like))) : p;
}

static Value scale_of(Graph *g, Value scale, const Node *like, int axis) {
    return parameter(g, cast(g, scale, SNUG_F32), like, axis);
}

/* Without a zero point, the result has the type of the first input. */
static Value to_result(Graph *g, const Call *call, Value steps, Value zero) {
    if (!zero) return to_levels(g, call, steps, NULL, call->in[0]->dtype);
    return to_levels(g, call, steps, scale_of(g, zero, steps, ROWS), zero->dtype);
}

/* ---- Products ---- */

enum { A, A_SCALE, A_ZERO, B, B_SCALE, B_ZERO };

static int column_axis(const Call *call) { return call->row->variant == CONVOLUTION ? 1 : COLUMNS; }

/* multiply_integers() takes the zero points out of the product again. */
static Value centred(Graph *g, Value x, Value zero, int axis) {
    zero = unless_zeros(g, zero, SNUG_S32);
    return zero ? sub(g, cast(g, x, SNUG_S32), parameter(g, zero, x, axis)) : x;
}

static Value centred_product(Graph *g, const Call *call, Value a, Value a_zero, Value b, Value b_zero) {
    if (attr_int(call, "transA")) a = swap_last_axes(g, a);
    if (attr_int(call, "transB")) b = swap_last_axes(g, b);
    a = centred(g, a, a_zero, ROWS);
    if (call->row->variant == CONVOLUTION) return convolve_forward(g, call, a, centred(g, b, b_zero, 0));
    return numpy_matmul(g, a, centred(g, b, b_zero, COLUMNS));
}

static Value integer_product(Graph *g, const Call *call) {
    return centred_product(g, call, call->in[0], call->in[2], call->in[1], call->in[3]);
}

/* The product in units of `y_scale`, if there is one. `bias` is in the units of the integer sums. */
static Value scaled_product(Graph *g, const Call *call, Value bias, Value y_scale, double alpha) {
    const Value *in = call->in;
    bool is_convolution = call->row->variant == CONVOLUTION;
    Value sums = centred_product(g, call, in[A], in[A_ZERO], in[B], in[B_ZERO]);
    sums = add_optional(g, sums, bias && is_convolution ? per_channel(g, call, bias, sums) : bias);
    Value scale = mul(g, scale_of(g, in[A_SCALE], sums, ROWS), scale_of(g, in[B_SCALE], sums, column_axis(call)));
    scale = times(g, scale, alpha);
    return mul(g, cast(g, sums, SNUG_F32), y_scale ? divide(g, scale, scale_of(g, y_scale, sums, ROWS)) : scale);
}

static Value requantized_product(Graph *g, const Call *call) {
    enum { Y_SCALE = B_ZERO + 1, Y_ZERO, BIAS };
    return to_result(g, call, scaled_product(g, call, call->in[BIAS], call->in[Y_SCALE], 1), call->in[Y_ZERO]);
}

static Value quantized_gemm(Graph *g, const Call *call) {
    enum { BIAS = B_ZERO + 1, Y_SCALE, Y_ZERO };
    Value y = scaled_product(g, call, call->in[BIAS], call->in[Y_SCALE], attr_float(call, "alpha"));
    return call->in[Y_SCALE] ? to_result(g, call, y, call->in[Y_ZERO]) : y;
}

/* ---- QLinearX is X between dequantising its operands and quantising its result ---- */

#define PREFIX "com.microsoft.QLinear"

/* Each operand is followed by its scale and zero point. The result's two come last or, in the variant, first. */
static Value in_floats(Graph *g, const Call *call) {
    if (attr_int(call, "channels_last")) fail(g->pool, SNUG_UNSUPPORTED, "channels_last is not supported");
    ModelOp op = *call->op;
    op.kind += strlen(PREFIX);
    op.n_inputs = (call->op->n_inputs - 1) / 3;
    if (attr_int(call, "opset")) op.opset = (int)clamp64(attr_int(call, "opset"), 1, NEWEST_OPSET);
    const Value *operand = call->in + (call->row->variant ? 2 : 0),
                *result = call->in + (call->row->variant ? 0 : 3 * op.n_inputs);

    Value *floats = NEW(g->pool, Value, op.n_inputs + MAX_NAMED_OPERANDS);
    for (int i = 0; i < op.n_inputs; i++, operand += 3) {
        REQUIRE(g, operand[1], "an operand has no scale");
        Value x = cast(g, operand[0], SNUG_F32), zero = unless_zeros(g, operand[2], SNUG_F32);
        floats[i] = mul(g, zero ? sub(g, x, to_scalar(g, zero)) : x, to_scalar(g, operand[1]));
    }
    REQUIRE(g, op.n_inputs, "it has no operands");
    Call plain = {g->pool, find_row(&op), &op, floats, call->out};
    return to_result(g, call, divide(g, plain.row->expand(g, &plain), to_scalar(g, result[0])), result[1]);
}

#define FACTORS "a a_scale a_zero b b_scale b_zero "
#define ONE_OPERAND in_floats, "x x_scale x_zero? y_scale y_zero?"
#define TWO_OPERANDS in_floats, "a a_scale a_zero? b b_scale b_zero? y_scale y_zero?"

const Op quantized_ops[] = {
    {NULL, "MatMulInteger", integer_product, "a b a_zero? b_zero?", .traits = ANY_TYPE},
    {NULL, "ConvInteger", integer_product, "x w x_zero? w_zero?", ATTRS(ONNX_CONVOLUTION), ANY_TYPE, CONVOLUTION},
    {NULL, "QLinearMatMul", requantized_product, FACTORS "y_scale y_zero", .traits = ANY_TYPE},
    {NULL, "QLinearConv", requantized_product, "x x_scale x_zero w w_scale w_zero y_scale y_zero bias?",
     ATTRS(ONNX_CONVOLUTION), ANY_TYPE, CONVOLUTION},
    {NULL, "com.microsoft.QGemm", quantized_gemm, FACTORS "bias? y_scale? y_zero?",
     ATTRS({"alpha", FLOAT, 1}, {"transA", FLAG}, {"transB", FLAG}), ANY_TYPE},
    {NULL, PREFIX "Add", TWO_OPERANDS, .traits = ANY_TYPE},
    {NULL, PREFIX "Mul", TWO_OPERANDS, .traits = ANY_TYPE},
    {NULL, PREFIX "Sigmoid", ONE_OPERAND, .traits = ANY_TYPE},
    {NULL, PREFIX "LeakyRelu", ONE_OPERAND, ATTRS({"alpha", FLOAT, 0.01}), ANY_TYPE},
    {NULL, PREFIX "Softmax", ONE_OPERAND, ATTRS({"axis", INT, -1}, {"opset", INT, REQUIRED}), ANY_TYPE},
    {NULL, PREFIX "GlobalAveragePool", ONE_OPERAND, ATTRS({"channels_last", FLAG}), ANY_TYPE},
    {NULL, PREFIX "AveragePool", ONE_OPERAND, ATTRS(ONNX_POOL, {"count_include_pad", FLAG}, {"channels_last", FLAG}),
     ANY_TYPE},
    {NULL, PREFIX "Concat", in_floats, "y_scale y_zero triples*", ATTRS({"axis", INT, REQUIRED}), ANY_TYPE, 1},
    {0},
};

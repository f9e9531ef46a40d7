/* Casts and quantisation. */
#include "graph/ops/compose.h"

static bool is_f8(Dtype dtype) { return dtype == SNUG_F8_E4M3 || dtype == SNUG_F8_E5M2; }

/* ONNX clamps to the largest finite f8 unless told not to. */
static Value convert(Graph *g, const Call *call, Value x, Dtype dtype) {
    double largest = dtype == SNUG_F8_E4M3 ? 448 : 57344;
    if (is_f8(dtype) && attr_int(call, "saturate")) x = clamp(g, cast(g, x, SNUG_F32), -largest, largest);
    return cast(g, x, dtype);
}

static Value type_cast(Graph *g, const Call *call) {
    Dtype from = call->in[0]->dtype, to = declared_dtype(call);
    REQUIRE(g, is_float(from) && is_float(to), "it converts between floats, not from %s to %s", dtypes[from].name,
            dtypes[to].name);
    return cast(g, call->in[0], to);
}

static Value onnx_cast(Graph *g, const Call *call) {
    Value x = call->in[0];
    Dtype to = call->in[1] ? call->in[1]->dtype : onnx_dtype(g->pool, attr_int(call, "to"));
    /* ONNX leaves a float beyond an integer type undefined. For the 4-bit types, its tests want 0. */
    if (is_float(x->dtype) && dtypes[to].bits == 4)
        x = keep_if(g, both(g, above(g, x, (double)dtypes[to].lowest - 1), below(g, x, (double)dtypes[to].highest + 1)),
                    x, 0);
    return convert(g, call, x, to);
}

/* ---- Scales and zero points ---- */

/* A tensor and its parameters in f32, shaped to broadcast against each other. `zero` is NULL if it is all zeros. */
typedef struct {
    Value x, scale, zero;
} Scaled;

Value unless_zeros(Graph *g, Value zero, Dtype dtype) {
    if (!zero) return NULL;
    bool is_zeros = zero->prim == PRIM_CONSTANT;
    for (int64_t i = 0; is_zeros && i < volume(&zero->shape); i++)
        is_zeros = as_double(zero->dtype, load_number(zero->dtype, zero->data, i)) == 0;
    return is_zeros ? NULL : cast(g, zero, dtype);
}

static Scaled scaled(Graph *g, Value x, Value scale, Value zero) {
    REQUIRE(g, is_float(scale->dtype), "the scales are %s, not floats", type_of(scale));
    REQUIRE(g, !zero || volume(&zero->shape) == 1 || volume(&zero->shape) == volume(&scale->shape),
            "there are %lld zero points for %lld scales", (long long)volume(&zero->shape),
            (long long)volume(&scale->shape));
    zero = unless_zeros(g, zero, SNUG_F32);
    if (zero)
        zero =
            volume(&zero->shape) == 1 ? broadcast(g, to_scalar(g, zero), scale->shape) : reshape(g, zero, scale->shape);
    return (Scaled){cast(g, x, SNUG_F32), cast(g, scale, SNUG_F32), zero};
}

static Scaled with_parameters_as(Graph *g, Scaled s, Value scale) {
    return (Scaled){s.x, scale, s.zero ? reshape(g, s.zero, scale->shape) : NULL};
}

/* An axis of x is split into blocks, so that the parameters broadcast. A ragged last block needs them repeated. */
static Scaled per_block(Graph *g, Scaled s, int axis, int64_t block) {
    int64_t extent = extent_of(s.x, axis), count = extent_of(s.scale, axis);
    REQUIRE(g, block > 0 && count == ceil_div(extent, block),
            "%lld scales do not suit blocks of %lld on an extent of %lld", (long long)count, (long long)block,
            (long long)extent);
    if (block == 1 || count == 1) return s;
    if (extent % block) {
        Value blocks = divide(g, iota(g, SNUG_S64, SHAPE(extent), 0), integer(g, SNUG_S64, block));
        return (Scaled){s.x, take(g, s.scale, blocks, axis), s.zero ? take(g, s.zero, blocks, axis) : NULL};
    }
    s.x = regroup(g, s.x, axis, axis + 1, SHAPE(count, block));
    return with_parameters_as(g, s, regroup(g, s.scale, axis, axis + 1, SHAPE(count, 1)));
}

static Scaled per_group(Graph *g, const Call *call, Scaled s) {
    int rank = rank_of(s.x);
    require_rank(g, s.scale, rank, "the tensor of scales");
    REQUIRE(g, is_onnx(call) || find_attr(call, "group_shape"), "per_group needs the attribute 'group_shape'");
    Shape blocks = attr_per_axis(g, call, "group_shape", rank, 1);
    if (is_onnx(call)) blocks.dim[attr_axis(call, "axis")] = attr_int(call, "block_size");
    for (int axis = rank - 1; axis >= 0; axis--) s = per_block(g, s, axis, blocks.dim[axis]);
    return s;
}

/* From inputs or, in oneDNN's static ops, from attributes. */
static Scaled read_scaling(Graph *g, const Call *call) {
    Value scale = call->in[1] ? call->in[1] : float_list(g, attr_floats(call, "scales"));
    Value zero = attr_ints(call, "zps").count ? int_list(g, attr_ints(call, "zps")) : call->in[2];
    Scaled s = scaled(g, call->in[0], scale, zero);
    int64_t count = volume(&scale->shape);
    if (attr_int(call, "block_size") || attr_is(call, "qtype", "per_group")) return per_group(g, call, s);
    if (is_onnx(call) ? count == 1 : attr_is(call, "qtype", "per_tensor")) {
        REQUIRE(g, count == 1, "per_tensor takes one scale, not %lld", (long long)count);
        return with_parameters_as(g, s, to_scalar(g, s.scale));
    }
    int axis = attr_axis(call, "axis");
    REQUIRE(g, count == extent_of(s.x, axis),
            "there are %lld per-channel scales, but axis %d of shape %s has extent %lld", (long long)count, axis,
            shape_of(g, s.x), (long long)extent_of(s.x, axis));
    return with_parameters_as(g, s, along(g, s.scale, s.x, axis));
}

static Dtype stated_dtype(const Call *call, const char *name, Dtype otherwise) {
    return attr_int(call, name) ? onnx_dtype(call->pool, attr_int(call, name)) : otherwise;
}

/* oneDNN adds the zero point before it rounds, and ONNX afterwards. The cast saturates. */
Value to_levels(Graph *g, const Call *call, Value steps, Value zero, Dtype dtype) {
    if (is_float(dtype)) return convert(g, call, add_optional(g, steps, zero), dtype);
    if (is_onnx(call)) return cast(g, add_optional(g, unary(g, OP_ROUND, steps), zero), dtype);
    return cast(g, unary(g, OP_ROUND, add_optional(g, steps, zero)), dtype);
}

static Value quantize(Graph *g, const Call *call) {
    Value x = call->in[0], zero = call->in[2];
    Dtype dtype =
        is_onnx(call) ? stated_dtype(call, "output_dtype", zero ? zero->dtype : SNUG_U8) : declared_dtype(call);
    REQUIRE(g, is_onnx(call) || is_float(x->dtype), "the input is %s, not a float type", type_of(x));
    REQUIRE(g, dtypes[dtype].bits <= (is_float(dtype) ? 8 : 16) && dtype != SNUG_BOOLEAN, "%s is not a quantised type",
            dtypes[dtype].name);
    Scaled s = read_scaling(g, call);
    Dtype precision = is_onnx(call) ? stated_dtype(call, "precision", call->in[1]->dtype) : SNUG_F32;
    Value steps = cast(g, cast(g, divide(g, s.x, s.scale), precision), SNUG_F32);
    return reshape(g, to_levels(g, call, steps, s.zero, dtype), x->shape);
}

static Value dequantize(Graph *g, const Call *call) {
    Value x = call->in[0];
    REQUIRE(g, !is_float(x->dtype) || is_f8(x->dtype), "the input is %s, which is not a quantised type", type_of(x));
    Scaled s = read_scaling(g, call);
    Value y = mul(g, s.zero ? sub(g, s.x, s.zero) : s.x, s.scale);
    return reshape(g, cast(g, y, stated_dtype(call, "output_dtype", call->in[1] ? call->in[1]->dtype : SNUG_F32)),
                   x->shape);
}

/* The range always includes 0. If it is nothing else, the scale is 1. */
static Value quantize_by_range(Graph *g, const Call *call) {
    Value x = call->in[0];
    uint32_t all = axis_range(0, rank_of(x));
    Value lo = clamp(g, reduce(g, FOLD_MIN, x, all), -INFINITY, 0),
          hi = clamp(g, reduce(g, FOLD_MAX, x, all), 0, INFINITY);
    Value width = to_scalar(g, sub(g, hi, lo));
    Value scale = call->out[1] = with_scalar(g, OP_DIV, keep_if(g, above(g, width, 0), width, UINT8_MAX), UINT8_MAX);
    call->out[2] = to_levels(g, call, divide(g, negate(g, to_scalar(g, lo)), scale), NULL, SNUG_U8);
    return to_levels(g, call, divide(g, x, scale), cast(g, call->out[2], SNUG_F32), SNUG_U8);
}

#define SATURATE ATTR("saturate", FLAG, 1)
#define ROUND_MODE ATTR("round_mode", ONE_OF("up|down|nearest"))
#define QTYPE(choices) ATTR("qtype", ONE_OF(choices)), ATTR("axis", INT, 1)
#define STATIC_SCALES ATTRS({"scales", FLOATS, REQUIRED}, {"zps", INTS}, QTYPE("per_tensor|per_channel")), ANY_TYPE
#define LINEAR_SCALES ATTR("axis", INT, 1), ATTR("block_size", INT, 0), ATTR("output_dtype", INT, NO_DEFAULT)

const Op conversion_ops[] = {
    {"TypeCast", NULL, type_cast, "x", .traits = ANY_TYPE},
    {NULL, "Cast", onnx_cast, "x", ATTRS({"to", INT, REQUIRED}, SATURATE, ROUND_MODE), ANY_TYPE},
    {NULL, "CastLike", onnx_cast, "x like", ATTRS(SATURATE, ROUND_MODE), ANY_TYPE},
    {"Quantize", NULL, quantize, "x", STATIC_SCALES},
    {"Dequantize", NULL, dequantize, "x", STATIC_SCALES},
    {"DynamicQuantize", NULL, quantize, "x scales zps?", ATTRS(QTYPE("per_tensor|per_channel")), ANY_TYPE},
    {"DynamicDequantize", NULL, dequantize, "x scales zps?",
     ATTRS(QTYPE("per_tensor|per_channel|per_group"), {"group_shape", INTS}), ANY_TYPE},
    {NULL, "QuantizeLinear", quantize, "x scale zero?", ATTRS(LINEAR_SCALES, SATURATE, {"precision", INT, NO_DEFAULT}),
     ANY_TYPE},
    {NULL, "DequantizeLinear", dequantize, "x scale zero?", ATTRS(LINEAR_SCALES), ANY_TYPE},
    {NULL, "DynamicQuantizeLinear", quantize_by_range, "x", "y scale zero"},
    {0},
};

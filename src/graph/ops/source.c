/* Ops whose result follows from attributes and shapes alone, and the choice between two branches. */
#include "graph/ops/compose.h"

static Value given_constant(Graph *g, const Call *call) {
    REQUIRE(g, call->op->n_attrs == 1, "it needs exactly one attribute");
    const ModelAttr *value = call->op->attrs;
    if (value->tensor) return literal(g, value->tensor);
    const char *name = value->attr.name;
    Value list = value->attr.type == SNUG_ATTR_INTS ? int_list(g, attr_ints(call, name))
                                                    : float_list(g, attr_floats(call, name));
    AttrKind kind = find_spec(call->row, name)->kind;
    return kind == INT || kind == FLOAT ? to_scalar(g, list) : list;
}

static Value constant_of_shape(Graph *g, const Call *call) {
    const ModelAttr *value = find_attr(call, "value");
    Value element = value ? to_scalar(g, literal(g, value->tensor)) : scalar(g, SNUG_F32, 0);
    return broadcast(g, element, to_shape(g->pool, static_ints(g, call, 0, NULL)));
}

static Value extents(Graph *g, const Call *call) {
    const Shape *shape = &call->in[0]->shape;
    int64_t start = attr_int(call, "start"), end = find_attr(call, "end") ? attr_int(call, "end") : shape->rank;
    start = clamp64(start < 0 ? start + shape->rank : start, 0, shape->rank);
    end = clamp64(end < 0 ? end + shape->rank : end, start, shape->rank);
    return int_list(g, (Ints){end - start, shape->dim + start});
}

static Value element_count(Graph *g, const Call *call) { return integer(g, SNUG_S64, volume(&call->in[0]->shape)); }

static int64_t range_length(Graph *g, const Call *call) {
    if (!is_float(call->in[0]->dtype)) {
        int64_t start = static_int(g, call, 0, NULL), step = static_int(g, call, 2, NULL),
                direction = step < 0 ? -1 : 1;
        int64_t distance = checked_add(g->pool, static_int(g, call, 1, NULL), checked_mul(g->pool, start, -1));
        REQUIRE(g, step, "the step is 0");
        return ceil_div(checked_mul(g->pool, distance, direction), checked_mul(g->pool, step, direction));
    }
    /* Rounding in the operands' own precision keeps 0.3 / 0.1 from exceeding 3. */
    Dtype dtype = call->in[0]->dtype;
    Number distance = convert_number(dtype, dtype, (Number){.f = static_float(g, call, 1) - static_float(g, call, 0)});
    double count = ceil(convert_number(dtype, dtype, (Number){.f = distance.f / static_float(g, call, 2)}).f);
    REQUIRE(g, fabs(count) < 0x1p62, "the range has no end");
    return (int64_t)count;
}

static Value range(Graph *g, const Call *call) {
    for (int i = 0; i < 3; i++) call->in[i] = to_scalar(g, call->in[i]);
    Value steps = iota(g, call->in[0]->dtype, SHAPE(max64(range_length(g, call), 0)), 0);
    return add(g, mul(g, steps, call->in[2]), call->in[0]);
}

static Value eye(Graph *g, const Call *call) {
    Value x = call->in[0];
    require_rank(g, x, 2, "x");
    Value diagonal = sub(g, coordinates(g, SNUG_S64, x, 1), coordinates(g, SNUG_S64, x, 0));
    Dtype dtype = find_attr(call, "dtype") ? onnx_dtype(g->pool, attr_int(call, "dtype")) : x->dtype;
    return cast(g, binary(g, OP_EQUAL, diagonal, integer(g, SNUG_S64, attr_int(call, "k"))), dtype);
}

static Value own_index(Graph *g, const Call *call) {
    return iota(g, SNUG_S32, call->in[0]->shape, attr_axis(call, "axis"));
}

int taken_branch(Graph *g, const Call *call) {
    REQUIRE(g, call->op->n_inputs == 1 + 2 * call->op->n_outputs, "each branch must have a result per output");
    return static_int(g, call, 0, NULL) ? 1 : 1 + call->op->n_outputs;
}

static Value branch(Graph *g, const Call *call) {
    memcpy(call->out, call->in + taken_branch(g, call), call->op->n_outputs * sizeof(Value));
    return call->out[0];
}

const Op source_ops[] = {
    {NULL, "Constant", given_constant, "",
     ATTRS({"value", TENSOR}, {"value_float", FLOAT, NO_DEFAULT}, {"value_floats", FLOATS},
           {"value_int", INT, NO_DEFAULT}, {"value_ints", INTS}),
     ANY_TYPE},
    {NULL, "ConstantOfShape", constant_of_shape, "shape!", ATTRS({"value", TENSOR}), ANY_TYPE},
    {NULL, "Shape", extents, "x", ATTRS({"start", INT, 0}, {"end", INT, NO_DEFAULT}), ANY_TYPE | SHAPE_ONLY},
    {NULL, "Size", element_count, "x", .traits = ANY_TYPE | SHAPE_ONLY},
    {NULL, "Range", range, "start! limit! step!", ATTRS({"stash_type", INT, 1}), INTEGERS},
    {NULL, "EyeLike", eye, "x", ATTRS({"dtype", INT, NO_DEFAULT}, {"k", INT, 0}), ANY_TYPE | SHAPE_ONLY},
    {"GenIndex", NULL, own_index, "x", ATTRS({"axis", INT, REQUIRED}), ANY_TYPE | SHAPE_ONLY},
    {NULL, "If", branch, "condition! branch_results*", "results*", .traits = ANY_TYPE},
    {0},
};

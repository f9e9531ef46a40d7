/* Reads the attributes and the compile-time operands of an op that check_op() has accepted. */
#include "graph/ops/compose.h"
#include "graph/reference.h"

bool has_output(const Call *call, int index) { return index < call->op->n_outputs && call->op->outputs[index]; }

const ModelAttr *find_attr(const Call *call, const char *name) {
    for (int i = 0; name && i < call->op->n_attrs; i++)
        if (!strcmp(call->op->attrs[i].attr.name, name)) return &call->op->attrs[i];
    return NULL;
}

/* A function that serves several rows reads 0 for an attribute that one of them lacks. */
static double fallback(const Call *call, const char *name) {
    const AttrSpec *spec = find_spec(call->row, name);
    return spec && !isnan(spec->fallback) ? spec->fallback : 0;
}

int64_t attr_int(const Call *call, const char *name) {
    const ModelAttr *given = find_attr(call, name);
    if (!given) return (int64_t)fallback(call, name);
    return find_spec(call->row, name)->kind == FLAG ? given->attr.ints[0] != 0 : given->attr.ints[0];
}

double attr_float(const Call *call, const char *name) {
    const ModelAttr *given = find_attr(call, name);
    return given ? given->attr.floats[0] : fallback(call, name);
}

Ints attr_ints(const Call *call, const char *name) {
    const ModelAttr *given = find_attr(call, name);
    return given ? (Ints){(int64_t)given->attr.count, given->attr.ints} : (Ints){0};
}

Floats attr_floats(const Call *call, const char *name) {
    const ModelAttr *given = find_attr(call, name);
    return given ? (Floats){(int64_t)given->attr.count, given->attr.floats} : (Floats){0};
}

int attr_axis(const Call *call, const char *name) {
    return wrap_axis(call->pool, attr_int(call, name), rank_of(call->in[0]));
}

/* oneDNN writes a list that it filled in by default with an entry for each axis that a tensor could have. */
Shape attr_per_axis(Graph *g, const Call *call, const char *name, int rank, int64_t fallback) {
    Ints given = attr_ints(call, name);
    REQUIRE(g, !given.count || given.count == rank || (given.count == MAX_RANK && !is_onnx(call)),
            "attribute '%s' has %lld entries, but needs %d", name, (long long)given.count, rank);
    Shape list = {.rank = rank};
    for (int i = 0; i < rank; i++) list.dim[i] = given.count ? given.at[i] : fallback;
    return list;
}

static const void *static_data(Graph *g, const Call *call, int input, const char *name, Dtype dtype) {
    enum { MAX_STATIC_ELEMENTS = 1 << 24 };
    Value x = call->in[input];
    const char *tensor = call->op->inputs[input]->tensor.name;
    REQUIRE(g, !attr_ints(call, name).count, "it has both attribute '%s' and input '%s'", name, tensor);
    REQUIRE(g, is_float(dtype) || !is_float(x->dtype), "input '%s' is %s, not an integer", tensor, type_of(x));
    REQUIRE(g, volume(&x->shape) <= MAX_STATIC_ELEMENTS, "input '%s' is too large: %s", tensor, shape_of(g, x));
    const void *data = evaluate(g, cast(g, x, dtype));
    if (!data)
        fail(g->pool, SNUG_UNSUPPORTED, "the value of '%s' is needed at compile time, but depends on an input", tensor);
    return data;
}

Ints static_ints(Graph *g, const Call *call, int input, const char *name) {
    if (!call->in[input]) return attr_ints(call, name);
    return (Ints){volume(&call->in[input]->shape), static_data(g, call, input, name, SNUG_S64)};
}

Floats static_floats(Graph *g, const Call *call, int input, const char *name) {
    if (!call->in[input]) return attr_floats(call, name);
    return (Floats){volume(&call->in[input]->shape), static_data(g, call, input, name, SNUG_F32)};
}

static void require_single(Graph *g, const Call *call, int input, int64_t count) {
    Operand operand = nth_operand(call->row->inputs, input);
    REQUIRE(g, count == 1, "%.*s has %lld values, not one", operand.length, operand.name, (long long)count);
}

int64_t static_int(Graph *g, const Call *call, int input, const char *name) {
    Ints ints = static_ints(g, call, input, name);
    require_single(g, call, input, ints.count);
    return ints.at[0];
}

double static_float(Graph *g, const Call *call, int input) {
    require_single(g, call, input, volume(&call->in[input]->shape));
    return *(const double *)static_data(g, call, input, NULL, SNUG_F64);
}

bool is_run_time(Graph *g, const Call *call, int input) { return call->in[input] && !evaluate(g, call->in[input]); }

Shape stated_shape(Graph *g, const Call *call, int input, const char *name, int rank) {
    const snug_tensor *declared = &call->op->outputs[0]->tensor;
    bool is_declared = declared->rank == rank;
    for (int axis = 0; axis < declared->rank; axis++) is_declared &= declared->shape[axis] >= 0;
    /* oneDNN writes an attribute that was left out as a zero for each axis that a tensor could have. */
    Ints extents = attr_ints(call, name);
    if (!extents.count || extents.count == MAX_RANK) {
        if (is_declared && (!call->in[input] || is_run_time(g, call, input))) return shape_from(rank, declared->shape);
        extents = static_ints(g, call, input, NULL);
    }
    REQUIRE(g, extents.count == rank, "the shape of its result must be given, with %d extents", rank);
    return to_shape(g->pool, extents);
}

Dtype declared_dtype(const Call *call) {
    const snug_tensor *result = &call->op->outputs[0]->tensor;
    if (!result->dtype) fail(call->pool, SNUG_INVALID, "the type of its result '%s' must be declared", result->name);
    return result->dtype;
}

/* Reads a JSON graph into a model. Ops are checked against the table only when the model is expanded. */
#include <math.h>
#include <stdlib.h>

#include "formats/json.h"
#include "formats/json_text.h"

enum { MAX_JSON_BYTES = 1 << 30 };

typedef struct {
    Model *model;
    Pool *scratch;
    json_t *op_ids; /* those seen so far, as keys */
} Reader;

/* ---- Scalars ---- */

static json_t *member(Pool *pool, const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    if (!value) fail(pool, SNUG_INVALID, "\"%s\" is missing", key);
    return value;
}

static const char *to_text(Pool *pool, const json_t *json, const char *what) {
    if (!json_is_string(json)) fail(pool, SNUG_INVALID, "\"%s\" must be a string", what);
    return json_string_value(json);
}

static const char *optional_text(Pool *pool, const json_t *object, const char *key) {
    const json_t *json = json_object_get(object, key);
    return json && !json_is_null(json) ? to_text(pool, json, key) : "";
}

/* NULL, which jansson takes for an empty list, if it is left out. */
static const json_t *optional_list(Pool *pool, const json_t *object, const char *key) {
    const json_t *json = json_object_get(object, key);
    if (json && !json_is_null(json) && !json_is_array(json)) fail(pool, SNUG_INVALID, "\"%s\" must be a list", key);
    return json_is_array(json) ? json : NULL;
}

/* A tool that holds all numbers as doubles may have saved 1 as 1.0, and a flag as true. */
static int64_t to_integer(Pool *pool, const json_t *json, const char *what) {
    if (json_is_integer(json)) return json_integer_value(json);
    if (json_is_boolean(json)) return json_is_true(json);
    double x = json_real_value(json);
    if (json_is_real(json) && x == floor(x) && fabs(x) <= 0x1p53) return (int64_t)x;
    /* The mark for an unknown extent, as such a tool rounds it. */
    if (x == -0x1p63 || (json_is_string(json) && !strcmp(json_string_value(json), "-9223372036854776000")))
        return INT64_MIN;
    fail(pool, SNUG_INVALID, "\"%s\" must hold 64-bit integers", what);
}

static float to_float(Pool *pool, const json_t *json, const char *what) {
    if (json_is_number(json)) return (float)json_number_value(json);
    /* Without a decimal separator, strtof does not depend on the locale. */
    const char *text = json_string_value(json);
    char *rest = NULL;
    float x = text && *text && !strpbrk(text, ".,") ? strtof(text, &rest) : 0;
    if (!rest || *rest) fail(pool, SNUG_INVALID, "\"%s\" must hold numbers", what);
    return x;
}

/* Ids are unsigned and may exceed int64, so they are kept in decimal. */
static const char *to_id(Pool *pool, const json_t *json) {
    const char *text = json_string_value(json);
    if (text && *text && !text[strspn(text, "0123456789")]) return pool_text(pool, text);
    return pool_printf(pool, "%llu", (unsigned long long)to_integer(pool, json, "id"));
}

/* ---- Logical tensors ---- */

static Dtype to_dtype(Pool *pool, const char *name) {
    for (Dtype dtype = 0; dtype < (Dtype)DTYPE_COUNT; dtype++)
        if (!*name || !strcasecmp(name, dtypes[dtype].name)) return dtype;
    fail(pool, SNUG_UNSUPPORTED, "type '%s' is not supported", name);
}

/* Negative entries become SNUG_UNKNOWN. A list of just INT64_MIN says nothing, not even the rank. */
static int read_axes(Pool *pool, const json_t *tensor, const char *key, int64_t *axes) {
    const json_t *list = optional_list(pool, tensor, key);
    size_t rank = json_array_size(list);
    if (rank > MAX_RANK) fail(pool, SNUG_INVALID, "\"%s\" has %zu axes, but the limit is %d", key, rank, MAX_RANK);
    for (size_t axis = 0; axis < rank; axis++) {
        int64_t entry = to_integer(pool, json_array_get(list, axis), key);
        if (rank == 1 && entry == INT64_MIN) return SNUG_UNKNOWN;
        axes[axis] = max64(entry, SNUG_UNKNOWN);
    }
    return list ? (int)rank : SNUG_UNKNOWN;
}

static bool read_strides(Pool *pool, const json_t *json, snug_tensor *t) {
    const char *layout = optional_text(pool, json, "layout_type");
    if (!strcasecmp(layout, "any") || !strcasecmp(layout, "undef")) return false;
    if (*layout && strcasecmp(layout, "strided") != 0)
        fail(pool, SNUG_UNSUPPORTED, "tensor %s has layout '%s', which the file does not describe", t->name, layout);
    int rank = read_axes(pool, json, "stride", t->strides);
    if (rank == SNUG_UNKNOWN || t->rank == SNUG_UNKNOWN) return false;
    if (rank != t->rank) fail(pool, SNUG_INVALID, "tensor %s has %d axes, but %d strides", t->name, t->rank, rank);
    int unknown = 0;
    for (int axis = 0; axis < rank; axis++) unknown += t->strides[axis] < 0 || t->shape[axis] < 0;
    return !unknown;
}

/* Each use of a tensor repeats its description. One may know more than another, but they may not disagree. */
static void merge_mention(Pool *pool, snug_tensor *known, const snug_tensor *t) {
    if (known->dtype && t->dtype && known->dtype != t->dtype)
        fail(pool, SNUG_INVALID, "tensor %s is %s here, but %s elsewhere", t->name, dtypes[t->dtype].name,
             dtypes[known->dtype].name);
    Shape shape = shape_from((int)max64(t->rank, 0), t->shape);
    for (int axis = 0; axis < min64(t->rank, known->rank); axis++)
        if (shape.dim[axis] < 0) shape.dim[axis] = known->shape[axis];
    if (t->rank >= 0 && !fits_declaration(&shape, known))
        fail(pool, SNUG_INVALID, "tensor %s has shape %s here, but %s elsewhere", t->name, declared_shape_text(pool, t),
             declared_shape_text(pool, known));
    for (int axis = 0; t->strided && known->strided && axis < t->rank; axis++)
        if (shape.dim[axis] > 1 && t->strides[axis] != known->strides[axis])
            fail(pool, SNUG_INVALID, "tensor %s has other strides here than elsewhere", t->name);

    if (t->dtype) known->dtype = t->dtype;
    if (t->rank >= 0) known->rank = t->rank, memcpy(known->shape, shape.dim, sizeof shape.dim);
    if (t->strided) known->strided = true, memcpy(known->strides, t->strides, sizeof t->strides);
    known->constant |= t->constant;
}

static ModelTensor *read_tensor(const Reader *r, const json_t *json) {
    Pool *pool = r->scratch;
    snug_tensor t = {.name = to_id(pool, member(pool, json, "id"))};
    t.dtype = to_dtype(pool, optional_text(pool, json, "dtype"));
    t.rank = read_axes(pool, json, "shape", t.shape);
    t.strided = read_strides(pool, json, &t);
    t.constant = !strcasecmp(optional_text(pool, json, "property_type"), "constant");
    ModelTensor *known = model_tensor(r->model, t.name);
    merge_mention(pool, &known->tensor, &t);
    return known;
}

static ModelTensor **read_operands(const Reader *r, const json_t *op, const char *key, int *count) {
    const json_t *list = optional_list(r->scratch, op, key);
    *count = (int)json_array_size(list);
    ModelTensor **operands = NEW(r->model->pool, ModelTensor *, *count);
    for (int i = 0; i < *count; i++) operands[i] = read_tensor(r, json_array_get(list, i));
    return operands;
}

/* ---- Ops ---- */

static snug_attr read_attr(Pool *pool, const char *name, const json_t *json) {
    const char *type = json_string_value(json_object_get(json, "type"));
    const json_t *value = json_object_get(json, "value");
    if (!type || !value) fail(pool, SNUG_INVALID, "attribute '%s' must have a \"type\" and a \"value\"", name);
    snug_attr attr = {pool_text(pool, name), .count = json_is_array(value) ? json_array_size(value) : 1};
    if (!strcasecmp(type, "string")) {
        attr.type = SNUG_ATTR_STRING;
        attr.string = pool_text(pool, to_text(pool, value, name));
    } else if (!strcasecmp(type, "f32") || !strcasecmp(type, "f32[]")) {
        float *floats = NEW(pool, float, attr.count);
        for (size_t i = 0; i < attr.count; i++)
            floats[i] = to_float(pool, json_is_array(value) ? json_array_get(value, i) : value, name);
        attr.type = SNUG_ATTR_FLOATS;
        attr.floats = floats;
    } else if (!strcasecmp(type, "s64") || !strcasecmp(type, "s64[]") || !strcasecmp(type, "bool")) {
        int64_t *ints = NEW(pool, int64_t, attr.count);
        for (size_t i = 0; i < attr.count; i++)
            ints[i] = to_integer(pool, json_is_array(value) ? json_array_get(value, i) : value, name);
        attr.type = SNUG_ATTR_INTS;
        attr.ints = ints;
    } else {
        fail(pool, SNUG_INVALID, "attribute '%s' has the unknown type '%s'", name, type);
    }
    return attr;
}

static void read_op(const Reader *r, const json_t *json) {
    Model *model = r->model;
    Pool *pool = model->pool;
    ModelOp op = {.id = to_id(pool, member(pool, json, "id"))};
    op.kind = pool_text(pool, to_text(pool, member(pool, json, "kind"), "kind"));
    op.name = pool_text(pool, optional_text(pool, json, "name"));
    set_place(pool, op_place(r->scratch, model, &op));
    if (json_object_get(r->op_ids, op.id)) fail(pool, SNUG_INVALID, "another op has the same id");
    if (json_object_set(r->op_ids, op.id, json_null())) fail(pool, SNUG_NO_MEMORY, "out of memory");

    const json_t *opset = json_object_get(json, "opset"); /* snug's own addition, which makes it an ONNX op */
    if (opset) op.opset = (int)clamp64(to_integer(pool, opset, "opset"), 1, INT32_MAX);
    op.inputs = read_operands(r, json, "inputs", &op.n_inputs);
    op.outputs = read_operands(r, json, "outputs", &op.n_outputs);
    json_t *attrs = json_object_get(json, "attrs"), *attr;
    if (attrs && !json_is_null(attrs) && !json_is_object(attrs))
        fail(pool, SNUG_INVALID, "\"attrs\" must be an object");
    const char *name;
    json_object_foreach(attrs, name, attr) APPEND(pool, op.attrs, op.n_attrs, (ModelAttr){read_attr(pool, name, attr)});
    APPEND(pool, model->ops, model->n_ops, op);
}

/* ---- Ports: their lists are often stale, so they only order the ports and add outputs that really are written ---- */

static ModelTensor *listed_tensor(const Reader *r, const json_t *ids, size_t index) {
    return model_tensor(r->model, to_id(r->scratch, json_array_get(ids, index)));
}

static void read_outputs(const Reader *r, const json_t *ids) {
    for (size_t i = 0; i < json_array_size(ids); i++) listed_tensor(r, ids, i);
    const ModelOp **writers = find_writers(r->scratch, r->model);
    int count;
    ModelTensor **derived = model_outputs(r->scratch, r->model, &count);
    for (size_t i = 0; i < json_array_size(ids); i++) {
        ModelTensor *t = listed_tensor(r, ids, i);
        if (writers[t->index]) mark_output(r->model, t);
    }
    for (int i = 0; i < count; i++) mark_output(r->model, derived[i]);
}

void read_json_graph(Model *model, MappedFile file) {
    const char *place = set_place(model->pool, model->path);
    Pool *pool = pool_child(model->pool);
    if (file.size > MAX_JSON_BYTES) fail(pool, SNUG_INVALID, "a JSON graph may have at most 1 GiB");
    if (has_more_items(file, MAX_OPS)) fail(pool, SNUG_INVALID, "a graph may have at most %d ops", MAX_OPS);
    Reader r = {model, pool, own_json(pool, json_object())};
    const json_t *root = parse_json_outline(pool, file), *ops = optional_list(pool, root, "graph");
    if (!json_array_size(ops)) fail(pool, SNUG_INVALID, "there is no \"graph\" list with ops in it");

    const json_t *inputs = optional_list(pool, root, "input_ports");
    for (size_t i = 0; i < json_array_size(inputs); i++) listed_tensor(&r, inputs, i);
    for (size_t i = 0; i < json_array_size(ops); i++) {
        Reader one = {model, pool_child(pool), r.op_ids};
        const json_t *op = parse_json_item(one.scratch, file, json_array_get(ops, i));
        set_place(pool, pool_printf(one.scratch, "%s: entry %zu of \"graph\"", model->path, i));
        read_op(&one, op);
        set_place(pool, model->path);
        pool_free(one.scratch);
    }
    read_outputs(&r, optional_list(pool, root, "output_ports"));
    set_place(pool, place);
    pool_free(pool);
}

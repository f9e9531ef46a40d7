#include "sketch.h"

#include <math.h>
#include <stdlib.h>

#include "api/program.h"
#include "formats/json.h"
#include "formats/json_text.h"

json_t *json_ints(Shape values) {
    json_t *list = json_array();
    for (int i = 0; i < values.rank; i++) json_array_append_new(list, json_integer(values.dim[i]));
    return list;
}

Sketch new_sketch(Pool *pool) {
    return (Sketch){pool, own_json(pool, json_pack("{s[] s[]}", "output_ports", "graph"))};
}

Model *read_sketch(Pool *pool, const json_t *graph) {
    Model *model = pool_copy(pool, &(Model){.pool = pool, .path = "sketch"}, 1, sizeof(Model));
    char *text = json_dumps(graph, JSON_COMPACT);
    pool_defer(pool, free, text);
    read_json_graph(model, (MappedFile){(const uint8_t *)text, strlen(text)});
    return model;
}

snug_program *compile_sketch(const Sketch *s, snug_options options) {
    return compile_in_pool(s->pool, model_source(read_sketch(s->pool, s->graph)), options);
}

static Wire *new_wire(Sketch *s) {
    Wire wire = {s->n_wires++, .json = own_json(s->pool, json_object())};
    json_object_set_new(wire.json, "id", json_integer(wire.id));
    return pool_copy(s->pool, &wire, 1, sizeof wire);
}

static Wire *describe(Wire *wire, Dtype dtype, Shape shape) {
    wire->dtype = dtype;
    wire->shape = shape;
    json_object_set_new(wire->json, "dtype", json_string(dtypes[dtype].name));
    json_object_set_new(wire->json, "shape", json_ints(shape));
    return wire;
}

Wire *sketch_input(Sketch *s, Dtype dtype, Shape shape) { return describe(new_wire(s), dtype, shape); }

Wire *sketch_weights(Sketch *s, Dtype dtype, Shape shape, double scale) {
    Wire *wire = sketch_input(s, dtype, shape);
    json_object_set_new(wire->json, "property_type", json_string("constant"));
    json_object_set_new(wire->json, "scale", json_real(scale));
    return wire;
}

Wire *sketch_ints(Sketch *s, Shape values) { return OP_WITH(s, "Constant", INTS_ATTR("value_ints", values), NULL); }

Wire *sketch_float(Sketch *s, double value) {
    return OP_WITH(s, "Constant", json_pack("{sf}", "value_float", value), NULL);
}

void sketch_output(Sketch *s, const Wire *wire) {
    json_array_append_new(json_object_get(s->graph, "output_ports"), json_integer(wire->id));
}

static json_t *typed_attrs(json_t *plain) {
    json_t *typed = json_object(), *value;
    const char *name;
    json_object_foreach(plain, name, value) {
        bool is_list = json_is_array(value), is_real = json_is_real(is_list ? json_array_get(value, 0) : value);
        const char *type = json_is_string(value) ? "string" : is_real ? "f32[]" : "s64[]";
        json_object_set_new(typed, name, json_pack("{ss sO}", "type", type, "value", value));
    }
    json_decref(plain);
    return typed;
}

/* What a result of this kind and type may be off by, with some room for what follows it. */
static double rounding(const char *kind, Dtype dtype) {
    static const char exact[] =
        " Abs Clip Concat Constant Expand Gather GatherElements Identity Max MaxPool Min Neg Pad ReduceMax Relu "
        "Reshape Slice Transpose Where ";
    char word[64];
    snprintf(word, sizeof word, " %s ", kind);
    if (!is_float(dtype) || strstr(exact, word)) return 0;
    return dtype == SNUG_F32 ? 1e-5 : dtype == SNUG_F16 ? 2e-3 : 2e-2;
}

Wire *sketch_op(Sketch *s, int opset, const char *kind, json_t *attrs, Wire *const *inputs) {
    Wire *result = new_wire(s);
    json_t *op =
        json_pack("{si ss so* so s[] s[O]}", "id", result->id, "kind", kind, "opset",
                  opset ? json_integer(opset) : NULL, "attrs", typed_attrs(attrs), "inputs", "outputs", result->json);
    json_array_append_new(json_object_get(s->graph, "graph"), op);
    if (!*inputs) result->literal = op;

    Pool *pool = pool_child(s->pool);
    json_t *alone = own_json(pool, json_pack("{s[O]}", "graph", op));
    for (; *inputs; inputs++) {
        json_array_append(json_object_get(op, "inputs"), (*inputs)->json);
        if ((*inputs)->literal) json_array_append(json_object_get(alone, "graph"), (*inputs)->literal);
        result->tolerance = fmax(result->tolerance, (*inputs)->tolerance);
    }
    const Node *value = expand(pool, read_sketch(pool, alone))->outputs[0].value;
    describe(result, value->dtype, value->shape);
    pool_free(pool);
    result->tolerance += rounding(kind, result->dtype);
    json_object_set_new(result->json, "tolerance", json_real(result->tolerance));
    return result;
}

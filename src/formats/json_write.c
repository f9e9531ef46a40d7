/* Writes a model as a JSON graph, which holds its structure but no values. */
#include <errno.h>
#include <stdlib.h>

#include "formats/json.h"
#include "formats/json_text.h"
#include "graph/ops/op.h"

typedef struct {
    Pool *pool;
    const Model *model;
    const Value *values; /* by tensor, or NULL */
    json_int_t *ids;     /* by tensor */
} Writer;

/* ---- Ids ---- */

/* -1 unless the text is just how a number that jansson can hold is written. */
static json_int_t as_number(Pool *pool, const char *text) {
    long long number = text ? strtoll(text, NULL, 10) : -1;
    return number >= 0 && !strcmp(text, pool_printf(pool, "%lld", number)) ? number : -1;
}

static void number_tensors(const Writer *w) {
    json_int_t spare = 0;
    for (int i = 0; i < w->model->n_tensors; i++) {
        w->ids[i] = as_number(w->pool, w->model->tensors[i]->tensor.name);
        for (; w->ids[i] < 0; spare++)
            if (!find_tensor(w->model, pool_printf(w->pool, "%lld", spare))) w->ids[i] = spare;
    }
}

/* ---- Tensors and attributes ---- */

static json_t *tensor_json(const Writer *w, const ModelTensor *mention) {
    static const int64_t unknown[] = {INT64_MIN};
    snug_tensor t = mention->tensor;
    const Node *x = w->values ? w->values[mention->index] : NULL;
    if (x) {
        Shape dense = dense_strides(&x->shape);
        t.dtype = x->dtype;
        t.rank = x->shape.rank;
        memcpy(t.shape, x->shape.dim, sizeof t.shape);
        if (!t.strided) memcpy(t.strides, dense.dim, sizeof t.strides);
        t.strided = true;
    }
    return json_pack("{sI ss sO sO ss ss}", "id", w->ids[mention->index], "dtype", dtypes[t.dtype].name, "shape",
                     json_integers(w->pool, t.rank < 0 ? unknown : t.shape, t.rank < 0 ? 1 : t.rank), "stride",
                     json_integers(w->pool, t.strided ? t.strides : unknown, t.strided ? t.rank : 1), "layout_type",
                     t.strided ? "strided" : "any", "property_type",
                     t.constant || mention->data ? "constant" : "undef");
}

static json_t *operands_json(const Writer *w, ModelTensor *const *operands, int count) {
    json_t *list = own_json(w->pool, json_array());
    while (count && !operands[count - 1]) count--;
    for (int i = 0; i < count; i++) {
        if (!operands[i]) fail(w->pool, SNUG_UNSUPPORTED, "a JSON graph can leave out only an op's last operands");
        append_json(w->pool, list, tensor_json(w, operands[i]));
    }
    return list;
}

/* JSON has no infinity, but a number beyond f32 becomes one in every reader. */
static json_t *float_json(float x) {
    return isnan(x) ? json_string("nan") : json_real(isinf(x) ? copysign(1e39, x) : x);
}

static json_t *attr_json(Pool *pool, const AttrSpec *spec, const snug_attr *attr) {
    if (attr->type == SNUG_ATTR_STRING)
        return json_pack("{ss ss}", "type", "string", "value", as_utf8(pool, attr->string));
    bool of_ints = attr->type == SNUG_ATTR_INTS,
         is_list = spec ? spec->kind == INTS || spec->kind == FLOATS : attr->count != 1;
    json_t *list = json_integers(pool, attr->ints, of_ints ? (int64_t)attr->count : 0);
    for (size_t i = 0; !of_ints && i < attr->count; i++) append_json(pool, list, float_json(attr->floats[i]));
    const char *type =
        spec && spec->kind == FLAG ? "bool" : pool_printf(pool, "%s%s", of_ints ? "s64" : "f32", is_list ? "[]" : "");
    return json_pack("{ss sO}", "type", type, "value", is_list ? list : json_array_get(list, 0));
}

/* ---- Ops ---- */

static json_t *op_json(const Writer *w, const ModelOp *op, json_int_t id) {
    Pool *pool = w->pool;
    set_place(pool, op_place(pool, w->model, op));
    if (op->opset) fail(pool, SNUG_UNSUPPORTED, "it is an ONNX op, which oneDNN Graph's format has no kind for");
    const Op *row = find_row(op);
    if (row) check_op(pool, row, op);
    json_t *attrs = own_json(pool, json_object());
    for (int i = 0; i < op->n_attrs; i++) {
        const snug_attr *attr = &op->attrs[i].attr;
        json_t *json = attr_json(pool, row ? find_spec(row, attr->name) : NULL, attr);
        if (json_object_set_new(attrs, as_utf8(pool, attr->name), json)) fail(pool, SNUG_NO_MEMORY, "out of memory");
    }
    return json_pack("{sI ss ss sO sO sO}", "id", id, "name", as_utf8(pool, op->name), "kind", as_utf8(pool, op->kind),
                     "attrs", attrs, "inputs", operands_json(w, op->inputs, op->n_inputs), "outputs",
                     operands_json(w, op->outputs, op->n_outputs));
}

static json_t *ops_json(const Writer *w) {
    bool keeps_ids = true;
    EACH_OP (op, w->model) keeps_ids &= as_number(w->pool, op->id) >= 0;
    json_t *ops = own_json(w->pool, json_array());
    EACH_OP (op, w->model)
        append_json(w->pool, ops, op_json(w, op, keeps_ids ? as_number(w->pool, op->id) : op - w->model->ops));
    return ops;
}

void write_json_graph(Pool *pool, const Model *model, const Value *values, const char *path) {
    Writer w = {pool, model, values, NEW(pool, json_int_t, model->n_tensors)};
    number_tensors(&w);
    json_t *inputs = new_list(pool), *outputs = new_list(pool), *ops = ops_json(&w);
    set_place(pool, NULL);
    const ModelOp **writers = find_writers(pool, model);
    const bool *is_read = find_read_tensors(pool, model);
    for (int i = 0; i < model->n_tensors; i++)
        if (is_read[i] && !writers[i]) append_json(pool, inputs, json_integer(w.ids[i]));
    int n_outputs;
    ModelTensor **listed = model_outputs(pool, model, &n_outputs);
    for (int i = 0; i < n_outputs; i++) append_json(pool, outputs, json_integer(w.ids[listed[i]->index]));

    json_t *root = own_json(pool, json_pack("{ss ss ss ss sO sO sO}", "version", "3.13.0", "engine_kind", "cpu",
                                            "fpmath_mode", "strict", "fpmath_mode_apply_to_int", "false", "input_ports",
                                            inputs, "output_ports", outputs, "graph", ops));
    NewFile *file = begin_file(pool, path);
    if (json_dumpf(root, file->stream, JSON_INDENT(1) | JSON_REAL_PRECISION(9)) || fputc('\n', file->stream) == EOF)
        fail(pool, errno == ENOMEM ? SNUG_NO_MEMORY : SNUG_IO, "cannot write %s: %s", path, strerror(errno));
    finish_file(file);
}

/* The structure of the user's graph: which op writes what, and in which order they can run. */
#include "graph/model.h"

ModelTensor *find_tensor(const Model *model, const char *name) {
    ModelTensor *found;
    HASH_FIND_STR(model->by_name, name, found);
    return found;
}

ModelTensor *model_tensor(Model *model, const char *name) {
    Pool *pool = model->pool;
    ModelTensor *found = find_tensor(model, name);
    if (found) return found;
    ModelTensor *added = NEW(pool, ModelTensor, 1);
    added->tensor = (snug_tensor){.name = pool_text(pool, name), .rank = SNUG_UNKNOWN};
    added->index = model->n_tensors;
    APPEND(pool, model->tensors, model->n_tensors, added);
    HASH_ADD_KEYPTR(hh, model->by_name, added->tensor.name, strlen(name), added);
    return added;
}

void mark_output(Model *model, ModelTensor *tensor) {
    if (!tensor->is_output) APPEND(model->pool, model->outputs, model->n_outputs, tensor);
    tensor->is_output = true;
}

bool fits_declaration(const Shape *shape, const snug_tensor *declared) {
    if (declared->rank >= 0 && declared->rank != shape->rank) return false;
    for (int axis = 0; axis < declared->rank; axis++)
        if (declared->shape[axis] >= 0 && declared->shape[axis] != shape->dim[axis]) return false;
    return true;
}

const char *declared_shape_text(Pool *pool, const snug_tensor *declared) {
    Shape shape = shape_from(declared->rank, declared->shape);
    return shape_text(pool, &shape);
}

static Symbol *find_symbol(const Model *model, const char *name) {
    Symbol *symbol = NULL;
    if (name) HASH_FIND_STR(model->symbols, name, symbol);
    return symbol;
}

static bool is_written(const Model *model, const ModelTensor *t) {
    EACH_OP (op, model)
        for (int i = 0; i < op->n_outputs; i++)
            if (op->outputs[i] == t) return true;
    return false;
}

static _Noreturn void fail_on_input(const Model *model, const char *name) {
    enum { MOST_LISTED = 6 };
    Pool *pool = model->pool;
    int count;
    ModelTensor **inputs = model_inputs(pool, model, &count);
    const char *list = "";
    for (int i = 0; i < min64(count, MOST_LISTED); i++)
        list = pool_printf(pool, "%s%s'%.60s'", list, i ? ", " : "; the graph has ", inputs[i]->tensor.name);
    fail(pool, SNUG_INVALID, "there is no input '%s'%s%s", name, list, count > MOST_LISTED ? " and more" : "");
}

void set_input_shape(Model *model, const char *name, const Shape *shape) {
    Pool *pool = model->pool;
    ModelTensor *t = find_tensor(model, name);
    if (!t || t->data || is_written(model, t)) fail_on_input(model, name);
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->dim[axis] < 0) fail(pool, SNUG_INVALID, "input '%s' cannot have a negative extent", name);
    if (!fits_declaration(shape, &t->tensor))
        fail(pool, SNUG_INVALID, "input '%s' has shape %s, and cannot be given %s", name,
             declared_shape_text(pool, &t->tensor), shape_text(pool, shape));
    if (!t->given) t->given = NEW(pool, Shape, 1);
    *t->given = *shape;
    for (int axis = 0; axis < shape->rank; axis++) {
        const char *key = t->symbols[axis];
        if (!key) continue;
        Symbol *symbol = find_symbol(model, key);
        if (!symbol) {
            symbol = NEW(pool, Symbol, 1);
            HASH_ADD_KEYPTR(hh, model->symbols, key, strlen(key), symbol);
        }
        symbol->extent = shape->dim[axis];
    }
}

snug_tensor resolved_input(const Model *model, const ModelTensor *input) {
    snug_tensor t = input->tensor;
    if (input->given) t.rank = input->given->rank;
    for (int axis = 0; axis < t.rank; axis++) {
        const Symbol *symbol = t.shape[axis] < 0 ? find_symbol(model, input->symbols[axis]) : NULL;
        t.shape[axis] = input->given ? input->given->dim[axis] : symbol ? symbol->extent : t.shape[axis];
    }
    return t;
}

snug_tensor complete_input(Pool *pool, const Model *model, const ModelTensor *input) {
    snug_tensor t = resolved_input(model, input);
    if (!t.dtype) fail(pool, SNUG_INVALID, "no op writes tensor '%s', and it is not an input with a type", t.name);
    if (t.rank < 0) fail(pool, SNUG_INVALID, "the shape of input '%s' is unknown, and must be given", t.name);
    for (int axis = 0; axis < t.rank; axis++)
        if (t.shape[axis] < 0)
            fail(pool, SNUG_INVALID, "the shape of input '%s' must be given: axis %d of %s is %s", t.name, axis,
                 declared_shape_text(pool, &t),
                 input->symbols[axis] ? pool_printf(pool, "'%s'", input->symbols[axis]) : "unknown");
    return t;
}

const bool *find_read_tensors(Pool *pool, const Model *model) {
    bool *is_read = NEW(pool, bool, model->n_tensors);
    EACH_OP (op, model)
        for (int i = 0; i < op->n_inputs; i++)
            if (op->inputs[i]) is_read[op->inputs[i]->index] = true;
    return is_read;
}

ModelTensor **model_inputs(Pool *pool, const Model *model, int *count) {
    const bool *is_read = find_read_tensors(pool, model);
    const ModelOp **writers = find_writers(pool, model);
    ModelTensor **inputs = NULL;
    *count = 0;
    for (int i = 0; i < model->n_tensors; i++) {
        ModelTensor *t = model->tensors[i];
        if (!writers[i] && !t->data && (is_read[i] || t->is_input || t->is_output)) APPEND(pool, inputs, *count, t);
    }
    return inputs;
}

ModelTensor **model_outputs(Pool *pool, const Model *model, int *count) {
    const bool *read = find_read_tensors(pool, model);
    bool *ended = NEW(pool, bool, model->n_tensors);
    EACH_OP (op, model)
        if (is_end(op) && op->n_inputs && op->inputs[0]) ended[op->inputs[0]->index] = true;

    const ModelOp **writers = find_writers(pool, model);
    ModelTensor **outputs = NEW(pool, ModelTensor *, model->n_tensors);
    for (*count = 0; *count < model->n_outputs; ++*count) outputs[*count] = model->outputs[*count];
    for (int i = 0; i < model->n_tensors; i++)
        if (ended[i] ? !model->tensors[i]->is_output : !model->n_outputs && writers[i] && !read[i])
            outputs[(*count)++] = model->tensors[i];
    return outputs;
}

static const char *op_label(Pool *pool, const ModelOp *op) {
    const char *label = op->id ? pool_printf(pool, "%s op %s", op->kind, op->id) : op->kind;
    if (op->name && *op->name) return pool_printf(pool, "%s '%.200s'", label, op->name);
    if (op->id || !op->n_outputs || !op->outputs[0]) return label;
    return pool_printf(pool, "the %s that writes '%.200s'", label, op->outputs[0]->tensor.name);
}

const char *op_place(Pool *pool, const Model *model, const ModelOp *op) {
    const char *label = op_label(pool, op);
    return model->path ? pool_printf(pool, "%s: %s", model->path, label) : label;
}

const ModelOp **find_writers(Pool *pool, const Model *model) {
    const ModelOp **writers = NEW(pool, const ModelOp *, model->n_tensors);
    EACH_OP (op, model)
        for (int i = 0; i < op->n_outputs; i++) {
            const ModelTensor *t = op->outputs[i];
            if (!t) continue;
            if (writers[t->index])
                fail(pool, SNUG_INVALID, "tensor '%s' is written twice: by %s and by %s", t->tensor.name,
                     op_label(pool, writers[t->index]), op_label(pool, op));
            if (t->data || t->is_input)
                fail(pool, SNUG_INVALID, "%s writes '%s', which is %s", op_label(pool, op), t->tensor.name,
                     t->data ? "a constant" : "an input");
            writers[t->index] = op;
        }
    return writers;
}

/* A depth-first search on a stack of its own, since graphs can be deeper than the call stack. */
const ModelOp **sorted_ops(Pool *pool, const Model *model, const ModelOp *const *writers) {
    enum { UNSEEN, OPEN, PLACED };
    struct {
        int state, next_input;
    } *visits = pool_alloc(pool, model->n_ops, sizeof *visits);
    const ModelOp **sorted = NEW(pool, const ModelOp *, model->n_ops), **end = sorted;
    const ModelOp **stack = NEW(pool, const ModelOp *, model->n_ops);
    EACH_OP (root, model) {
        int depth = 0;
        if (visits[root - model->ops].state == UNSEEN) stack[depth++] = root;
        while (depth) {
            const ModelOp *op = stack[depth - 1];
            __auto_type visit = &visits[op - model->ops];
            visit->state = visit->next_input < op->n_inputs ? OPEN : PLACED;
            if (visit->state == PLACED) {
                *end++ = stack[--depth];
                continue;
            }
            const ModelTensor *input = op->inputs[visit->next_input++];
            const ModelOp *writer = input ? writers[input->index] : NULL;
            int state = writer ? visits[writer - model->ops].state : PLACED;
            if (state == OPEN)
                fail(pool, SNUG_INVALID, "the graph has a cycle: %s reads '%s', which depends on its own result",
                     op_label(pool, op), input->tensor.name);
            if (state == UNSEEN) stack[depth++] = writer;
        }
    }
    return sorted;
}

Dtype onnx_dtype(Pool *pool, int64_t code) {
    static const struct {
        const char *name;
        Dtype dtype;
    } types[] = {
        {"undefined"},
        {"float", SNUG_F32},
        {"uint8", SNUG_U8},
        {"int8", SNUG_S8},
        {"uint16", SNUG_U16},
        {"int16", SNUG_S16},
        {"int32", SNUG_S32},
        {"int64", SNUG_S64},
        {"string"},
        {"bool", SNUG_BOOLEAN},
        {"float16", SNUG_F16},
        {"double", SNUG_F64},
        {"uint32", SNUG_U32},
        {"uint64"},
        {"complex64"},
        {"complex128"},
        {"bfloat16", SNUG_BF16},
        {"float8e4m3fn", SNUG_F8_E4M3},
        {"float8e4m3fnuz"},
        {"float8e5m2", SNUG_F8_E5M2},
        {"float8e5m2fnuz"},
        {"uint4", SNUG_U4},
        {"int4", SNUG_S4},
        {"float4e2m1"},
        {"float8e8m0"},
        {"uint2"},
        {"int2"},
    };
    if (code < 0 || code >= COUNT(types))
        fail(pool, SNUG_UNSUPPORTED, "ONNX type number %lld is not supported", (long long)code);
    if (!types[code].dtype) fail(pool, SNUG_UNSUPPORTED, "type %s is not supported", types[code].name);
    return types[code].dtype;
}

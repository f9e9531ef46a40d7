#include "formats/onnx.h"

#include "formats/onnx_schema.h"
#include "formats/onnx_tensor.h"

/* Inlining can multiply a small file's ops, so their number is limited as well as their nesting. */
enum { MAX_NESTING = 64 };

/* What a name means: a tensor (NULL for an optional one that is left out), a function or an attribute. */
typedef struct {
    ModelTensor *tensor;
    Proto proto;
    int64_t n_ops; /* of a function once it is inlined, or 0 until they are counted */
    UT_hash_handle hh;
} Meaning;

typedef struct {
    Pool *pool; /* for what the model does not keep */
    Model *model;
    TensorReader tensors;
    Meaning *functions;
    int n_nodes; /* read so far, calls included */
} Reader;

/* The main graph, a branch, or one call of a function. */
typedef struct Scope {
    Reader *reader;
    const struct Scope *outer; /* of a branch, which sees its tensors */
    const char *prefix;        /* of the model's names for what it defines; NULL in the main graph */
    Meaning *tensors, *attributes;
    int opset, depth;
} Scope;

static Meaning *look_up(Meaning *table, const char *name) {
    Meaning *found;
    HASH_FIND_STR(table, name, found);
    return found;
}

static Meaning *enter(Pool *pool, Meaning **table, const char *name) {
    Meaning *meaning = look_up(*table, name);
    if (meaning) return meaning;
    meaning = NEW(pool, Meaning, 1);
    HASH_ADD_KEYPTR(hh, *table, name, strlen(name), meaning);
    return meaning;
}

static bool is_default_domain(const char *domain) { return !*domain || !strcmp(domain, "ai.onnx"); }

static int default_opset(Proto owner, int number, int fallback) {
    EACH_FIELD (opset, owner, number)
        if (is_default_domain(text_field(opset, OPSET_DOMAIN)))
            return (int)clamp64(integer_field(opset, OPSET_VERSION), 1, INT32_MAX);
    return fallback;
}

/* ---- Names ---- */

static ModelTensor *define(Scope *scope, const char *name) {
    Pool *pool = scope->reader->pool;
    Model *model = scope->reader->model;
    if (look_up(scope->tensors, name)) fail(pool, SNUG_INVALID, "tensor '%s' is defined twice", name);
    int before = model->n_tensors;
    ModelTensor *tensor = model_tensor(model, scope->prefix ? pool_printf(pool, "%s/%s", scope->prefix, name) : name);
    for (int tag = before; model->n_tensors == before; tag++)
        tensor = model_tensor(model, pool_printf(pool, "%s#%d", name, tag));
    return enter(pool, &scope->tensors, name)->tensor = tensor;
}

static ModelTensor *resolve(const Scope *scope, const char *name, const char *user) {
    if (!*name) return NULL;
    Pool *pool = scope->reader->pool;
    do {
        const Meaning *meaning = look_up(scope->tensors, name);
        if (meaning) return meaning->tensor;
    } while ((scope = scope->outer));
    fail(pool, SNUG_INVALID, "'%s' needs tensor '%s', which nothing defines", user, name);
}

static int deeper(Pool *pool, int depth) {
    if (depth == MAX_NESTING) fail(pool, SNUG_INVALID, "functions and branches nest more than %d deep", MAX_NESTING);
    return depth + 1;
}

static Scope inner_scope(const Scope *scope, const char *prefix) {
    int depth = deeper(scope->reader->pool, scope->depth);
    return (Scope){scope->reader, scope, prefix, NULL, scope->attributes, scope->opset, depth};
}

/* ---- Attributes ---- */

/* In a function's body, an attribute may stand for one of the call's, which may be absent. */
static Proto attribute_value(const Scope *scope, Proto attribute) {
    const char *reference = text_field(attribute, ATTRIBUTE_REFERENCE);
    if (!*reference) return attribute;
    const Meaning *meaning = look_up(scope->attributes, reference);
    return meaning ? meaning->proto : (Proto){attribute.pool};
}

static snug_attr float_list(Pool *pool, Proto value, int number, size_t least) {
    Proto bytes = fixed_fields(value, number);
    size_t count = bytes.size / sizeof(float);
    float *floats = NEW(pool, float, count + least);
    if (count) memcpy(floats, bytes.data, count * sizeof(float));
    return (snug_attr){.type = SNUG_ATTR_FLOATS, .count = count ? count : least, .floats = floats};
}

static snug_attr integer_list(Pool *pool, Proto value, int number, size_t least) {
    size_t count;
    value.pool = pool;
    const int64_t *ints = integer_fields(value, number, &count);
    if (count < least) return (snug_attr){.count = least, .ints = NEW(pool, int64_t, least)};
    return (snug_attr){.type = SNUG_ATTR_INTS, .count = count, .ints = ints};
}

/* With commas between them, which take less room than their tags did. */
static snug_attr joined_strings(Pool *pool, Proto attribute, int number) {
    char *text = NEW(pool, char, attribute.size + 1), *end = text;
    EACH_FIELD (string, attribute, number) {
        if (end != text) *end++ = ',';
        end = mempcpy(end, string.data, string.size);
    }
    return (snug_attr){.type = SNUG_ATTR_STRING, .count = 1, .string = text};
}

/* Attributes of other types belong to ops that snug does not have, and are left out. */
static void read_attribute(const Scope *scope, Proto attribute, ModelOp *op) {
    Pool *pool = scope->reader->model->pool;
    Proto value = attribute_value(scope, attribute);
    ModelAttr result = {0};
    switch (integer_field(value, ATTRIBUTE_TYPE)) {
    case HOLDS_FLOAT: result.attr = float_list(pool, value, ATTRIBUTE_FLOAT, 1); break;
    case HOLDS_FLOATS: result.attr = float_list(pool, value, ATTRIBUTE_FLOATS, 0); break;
    case HOLDS_INT: result.attr = integer_list(pool, value, ATTRIBUTE_INT, 1); break;
    case HOLDS_INTS: result.attr = integer_list(pool, value, ATTRIBUTE_INTS, 0); break;
    case HOLDS_STRING: result.attr = joined_strings(pool, value, ATTRIBUTE_STRING); break;
    case HOLDS_STRINGS: result.attr = joined_strings(pool, value, ATTRIBUTE_STRINGS); break;
    case HOLDS_TENSOR: {
        ModelTensor *tensor = NEW(pool, ModelTensor, 1);
        tensor->tensor.name = op->name;
        read_onnx_constant(&scope->reader->tensors, field(value, ATTRIBUTE_TENSOR), tensor);
        result.tensor = tensor;
        break;
    }
    default: return;
    }
    result.attr.name = pool_text(pool, text_field(attribute, ATTRIBUTE_NAME));
    APPEND(pool, op->attrs, op->n_attrs, result);
}

/* ---- Nodes ---- */

static void read_nodes(Scope *scope, Proto owner, int number);

static void add_op(Model *model, ModelOp op) { APPEND(model->pool, model->ops, model->n_ops, op); }

static void add_identity(const Scope *scope, const char *name, ModelTensor *from, ModelTensor *to) {
    Pool *pool = scope->reader->model->pool;
    ModelTensor **operands = pool_copy(pool, (ModelTensor *[]){from, to}, 2, sizeof(ModelTensor *));
    add_op(scope->reader->model,
           (ModelOp){"Identity", name, .opset = scope->opset, operands, operands + 1, NULL, 1, 1});
}

static void inline_function(const Scope *caller, Proto node, const ModelOp *call, Proto function) {
    Pool *pool = caller->reader->pool;
    Scope scope = inner_scope(caller, call->name);
    scope.outer = NULL;
    scope.attributes = NULL;
    scope.opset = default_opset(function, FUNCTION_OPSET, caller->opset);
    EACH_FIELD (preset, function, FUNCTION_DEFAULT)
        enter(pool, &scope.attributes, text_field(preset, ATTRIBUTE_NAME))->proto = preset;
    EACH_FIELD (given, node, NODE_ATTRIBUTE) {
        Proto value = attribute_value(caller, given);
        if (value.data) enter(pool, &scope.attributes, text_field(given, ATTRIBUTE_NAME))->proto = value;
    }
    int inputs = 0, outputs = 0;
    EACH_FIELD (name, function, FUNCTION_INPUT)
        enter(pool, &scope.tensors, proto_text(name))->tensor = inputs < call->n_inputs ? call->inputs[inputs++] : NULL;
    read_nodes(&scope, function, FUNCTION_NODE);
    EACH_FIELD (name, function, FUNCTION_OUTPUT) {
        ModelTensor *result = outputs < call->n_outputs ? call->outputs[outputs++] : NULL;
        if (result) add_identity(&scope, call->name, resolve(&scope, proto_text(name), call->name), result);
    }
    if (inputs < call->n_inputs || outputs < call->n_outputs)
        fail(pool, SNUG_INVALID, "op '%s' has more operands than function %s", call->name, call->kind);
}

static void read_initializers(Scope *scope, Proto graph) {
    if (field(graph, GRAPH_SPARSE_INITIALIZER).data)
        fail(graph.pool, SNUG_UNSUPPORTED, "sparse initializers are not supported");
    EACH_FIELD (initializer, graph, GRAPH_INITIALIZER)
        read_onnx_constant(&scope->reader->tensors, initializer, define(scope, text_field(initializer, TENSOR_NAME)));
}

/* Appends the branch's results to the op's inputs. */
static void inline_branch(const Scope *outer, Proto node, ModelOp *op, const char *which) {
    Proto graph = {node.pool};
    EACH_FIELD (attribute, node, NODE_ATTRIBUTE)
        if (!strcmp(text_field(attribute, ATTRIBUTE_NAME), which)) graph = field(attribute, ATTRIBUTE_GRAPH);
    Scope scope = inner_scope(outer, pool_printf(node.pool, "%s/%s", op->name, which));
    read_initializers(&scope, graph);
    read_nodes(&scope, graph, GRAPH_NODE);
    int before = op->n_inputs;
    EACH_FIELD (output, graph, GRAPH_OUTPUT) {
        ModelTensor *result = resolve(&scope, text_field(output, VALUE_NAME), op->name);
        APPEND(outer->reader->model->pool, op->inputs, op->n_inputs, result);
    }
    if (op->n_inputs - before != op->n_outputs)
        fail(node.pool, SNUG_INVALID, "op '%s' has %d outputs, but its %s has %d", op->name, op->n_outputs, which,
             op->n_inputs - before);
}

/* "Kind", "domain.Kind" or "domain.Kind:overload". */
static const char *full_kind(Pool *pool, Proto owner, int domain_field, int kind_field, int overload_field) {
    const char *domain = text_field(owner, domain_field), *overload = text_field(owner, overload_field);
    if (is_default_domain(domain)) domain = "";
    return pool_printf(pool, "%s%s%s%s%s", domain, *domain ? "." : "", text_field(owner, kind_field),
                       *overload ? ":" : "", overload);
}

static const char *op_name(const Scope *scope, Proto node, const char *kind) {
    const Model *model = scope->reader->model;
    const char *name = text_field(node, NODE_NAME);
    if (!*name) name = pool_printf(node.pool, "%s_%d", kind, scope->reader->n_nodes);
    return pool_printf(model->pool, "%s%s%s", scope->prefix ? scope->prefix : "", scope->prefix ? "/" : "", name);
}

static void read_node(const Scope *scope, Proto node) {
    Model *model = scope->reader->model;
    ModelOp op = {full_kind(model->pool, node, NODE_DOMAIN, NODE_KIND, NODE_OVERLOAD), .opset = scope->opset};
    op.name = op_name(scope, node, op.kind);
    scope->reader->n_nodes++;
    EACH_FIELD (name, node, NODE_INPUT)
        APPEND(model->pool, op.inputs, op.n_inputs, resolve(scope, proto_text(name), op.name));
    EACH_FIELD (name, node, NODE_OUTPUT)
        APPEND(model->pool, op.outputs, op.n_outputs, resolve(scope, proto_text(name), op.name));

    const Meaning *function = look_up(scope->reader->functions, op.kind);
    if (function) {
        inline_function(scope, node, &op, function->proto);
        return;
    }
    if (!strcmp(op.kind, "If")) {
        inline_branch(scope, node, &op, "then_branch");
        inline_branch(scope, node, &op, "else_branch");
    }
    EACH_FIELD (attribute, node, NODE_ATTRIBUTE) read_attribute(scope, attribute, &op);
    add_op(model, op);
}

/* All results are defined first, so the nodes may come in any order. */
static void read_nodes(Scope *scope, Proto owner, int number) {
    EACH_FIELD (node, owner, number)
        EACH_FIELD (name, node, NODE_OUTPUT)
            if (name.size) define(scope, proto_text(name));
    EACH_FIELD (node, owner, number) read_node(scope, node);
}

/* ---- The model ---- */

static Meaning *called_function(const Reader *reader, Proto node) {
    if (!reader->functions) return NULL;
    node.pool = pool_child(reader->pool);
    Meaning *function = look_up(reader->functions, full_kind(node.pool, node, NODE_DOMAIN, NODE_KIND, NODE_OVERLOAD));
    pool_free(node.pool);
    return function;
}

/* Refuses too many before any is read, and visits each function once. */
static int64_t count_ops(const Reader *reader, Proto owner, int number, int depth) {
    int64_t count = 0;
    EACH_FIELD (node, owner, number) {
        Meaning *function = called_function(reader, node);
        if (function && !function->n_ops)
            function->n_ops = 1 + count_ops(reader, function->proto, FUNCTION_NODE, deeper(reader->pool, depth));
        count += function ? function->n_ops : 1;
        EACH_FIELD (attribute, node, NODE_ATTRIBUTE)
            EACH_FIELD (branch, attribute, ATTRIBUTE_GRAPH)
                count += count_ops(reader, branch, GRAPH_NODE, deeper(reader->pool, depth));
        if (count > MAX_OPS) fail(reader->pool, SNUG_UNSUPPORTED, "the model has over %d ops", MAX_OPS);
    }
    return count;
}

static void read_main_graph(Scope *scope, Proto graph) {
    Model *model = scope->reader->model;
    read_initializers(scope, graph);
    EACH_FIELD (input, graph, GRAPH_INPUT) {
        const char *name = text_field(input, VALUE_NAME);
        const Meaning *known = look_up(scope->tensors, name);
        if (!known || known->tensor->is_input) read_onnx_input(model, field(input, VALUE_TYPE), define(scope, name));
    }
    read_nodes(scope, graph, GRAPH_NODE);
    EACH_FIELD (output, graph, GRAPH_OUTPUT) {
        const char *name = text_field(output, VALUE_NAME);
        ModelTensor *tensor = resolve(scope, name, "the graph's output");
        if (!tensor) fail(graph.pool, SNUG_INVALID, "an output of the graph has no name");
        Dtype declared = read_onnx_port_type(field(output, VALUE_TYPE), name);
        if (!tensor->tensor.dtype) tensor->tensor.dtype = declared;
        mark_output(model, tensor);
    }
    if (!model->n_outputs) fail(graph.pool, SNUG_INVALID, "the graph has no outputs");
}

void read_onnx(Model *model, MappedFile file) {
    Reader reader = {pool_child(model->pool), model, {model}};
    Proto proto = {reader.pool, file.data, file.size}, graph = field(proto, MODEL_GRAPH);
    if (!graph.data || !field(proto, MODEL_OPSET).data)
        fail(reader.pool, SNUG_INVALID, "the file is truncated or is not an ONNX model (it has no %s)",
             graph.data ? "opset" : "graph");
    EACH_FIELD (function, proto, MODEL_FUNCTION) {
        const char *kind = full_kind(reader.pool, function, FUNCTION_DOMAIN, FUNCTION_NAME, FUNCTION_OVERLOAD);
        enter(reader.pool, &reader.functions, kind)->proto = function;
    }
    count_ops(&reader, graph, GRAPH_NODE, 0);
    read_main_graph(&(Scope){&reader, .opset = default_opset(proto, MODEL_OPSET, 1)}, graph);
    pool_free(reader.pool);
    release_pages(&file);
}

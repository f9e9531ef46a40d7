/* The calls that build and load graphs. A graph stays usable after a call on it has failed. */
#include <stdatomic.h>

#include "base/guest.h"
#include "formats/json.h"
#include "formats/onnx.h"
#include "formats/saved.h"
#include "graph/ops/op.h"
#include "graph/partition.h"

static void require(Pool *pool, const void *argument, const char *what) {
    if (!argument) fail(pool, SNUG_INVALID, "%s is NULL", what);
}

static snug_status no_graph(snug_error *error) { return report(error, SNUG_INVALID, "the graph is NULL"); }

snug_status snug_graph_create(snug_graph **graph, snug_error *error) {
    static atomic_ullong graphs;
    if (!graph) return no_graph(error);
    *graph = NULL;
    Pool *pool = pool_create(error);
    if (!pool) return SNUG_NO_MEMORY;
    if (setjmp(*on_failure(pool, error))) return pool_abandon(pool);
    *graph = pool_copy(pool, &(Model){.pool = pool, .serial = ++graphs}, 1, sizeof(Model));
    return SNUG_OK;
}

static void load(Model *model, const char *path) {
    Pool *pool = model->pool;
    require(pool, path, "the path");
    model->path = pool_text(pool, path);
    MappedFile file = map_file(pool, path);
    APPEND(pool, model->files, model->n_files, file);
    set_place(pool, model->path);
    if (!file.size) fail(pool, SNUG_INVALID, "the file is empty");
    if (memmem(file.data, min64((int64_t)file.size, 32), "://git-lfs", strlen("://git-lfs")))
        fail(pool, SNUG_INVALID, "the file is a Git LFS pointer; fetch the model with `git lfs pull`");
    (looks_saved(file) ? read_saved : looks_like_json(file) ? read_json_graph : read_onnx)(model, file);
}

snug_status snug_graph_load(const char *path, snug_graph **graph, snug_error *error) {
    AS_GUEST;
    snug_status status = snug_graph_create(graph, error);
    if (!graph || !*graph) return status;
    Pool *pool = (*graph)->pool;
    if (setjmp(*on_failure(pool, error))) {
        *graph = NULL;
        return pool_abandon(pool);
    }
    load(*graph, path);
    return SNUG_OK;
}

void snug_graph_free(snug_graph *graph) {
    if (graph) pool_free(graph->pool);
}

/* The solvers and packed weights in a saved program are those of the graph as it was saved. */
static void note_change(Model *model) {
    if (model->saved) model->saved->maker = model->saved->fingerprint = 0;
}

static void add_tensor(Model *model, const snug_tensor *t, const void *data) {
    Pool *pool = model->pool;
    require(pool, t, "the tensor");
    require(pool, t->name, "the tensor's name");
    set_place(pool, pool_printf(pool, "tensor '%s'", t->name));
    if ((unsigned)t->dtype >= DTYPE_COUNT) fail(pool, SNUG_INVALID, "%d is not a type", (int)t->dtype);
    if (t->rank < SNUG_UNKNOWN || t->rank > MAX_RANK)
        fail(pool, SNUG_INVALID, "rank %d is not between 0 and %d", t->rank, MAX_RANK);
    bool is_complete = t->rank >= 0;
    for (int axis = 0; axis < t->rank; axis++) {
        if (t->shape[axis] < SNUG_UNKNOWN) fail(pool, SNUG_INVALID, "axis %d has a negative extent", axis);
        is_complete &= t->shape[axis] >= 0;
    }
    if (t->strided && !is_complete) fail(pool, SNUG_INVALID, "strides need a full shape");
    if (data && !(is_complete && t->dtype)) fail(pool, SNUG_INVALID, "data needs a type and a full shape");

    ModelTensor *known = model_tensor(model, t->name);
    const char *name = known->tensor.name;
    known->tensor = *t;
    known->tensor.name = name;
    known->data = data;
    known->given = NULL;
    note_change(model);
}

snug_status snug_graph_add_tensor(snug_graph *graph, const snug_tensor *tensor, const void *data, snug_error *error) {
    if (!graph) return no_graph(error);
    if (setjmp(*on_failure(graph->pool, error))) return pool_status(graph->pool);
    add_tensor(graph, tensor, data);
    return SNUG_OK;
}

static int checked_count(Pool *pool, const void *items, size_t count, const char *what) {
    if (count) require(pool, items, what);
    if (count > INT32_MAX) fail(pool, SNUG_INVALID, "%s has too many entries", what);
    return (int)count;
}

static ModelTensor **named_tensors(Model *model, const char *const *names, int count) {
    ModelTensor **tensors = NEW(model->pool, ModelTensor *, count);
    for (int i = 0; i < count; i++) tensors[i] = names[i] ? model_tensor(model, names[i]) : NULL;
    return tensors;
}

static snug_attr copy_attr(Pool *pool, const snug_attr *attr) {
    require(pool, attr->name, "an attribute's name");
    snug_attr own = {pool_text(pool, attr->name), attr->type, attr->count};
    const char *what = pool_printf(pool, "attribute '%s'", attr->name);
    switch (attr->type) {
    case SNUG_ATTR_INTS:
        own.ints = pool_copy(pool, attr->ints, checked_count(pool, attr->ints, attr->count, what), sizeof(int64_t));
        return own;
    case SNUG_ATTR_FLOATS:
        own.floats = pool_copy(pool, attr->floats, checked_count(pool, attr->floats, attr->count, what), sizeof(float));
        return own;
    case SNUG_ATTR_STRING:
        require(pool, attr->string, what);
        own.string = pool_text(pool, attr->string);
        return own;
    }
    fail(pool, SNUG_INVALID, "%s has no valid type", what);
}

static void add_op(Model *model, const snug_op *given) {
    Pool *pool = model->pool;
    require(pool, given, "the op");
    require(pool, given->kind, "the op's kind");
    ModelOp op = {pool_text(pool, given->kind), pool_text(pool, given->name ? given->name : "")};
    set_place(pool, op_place(pool, model, &op));
    if (given->opset < 0) fail(pool, SNUG_INVALID, "the opset is negative");
    op.opset = given->opset;
    op.n_inputs = checked_count(pool, given->inputs, given->n_inputs, "the list of inputs");
    op.n_outputs = checked_count(pool, given->outputs, given->n_outputs, "the list of outputs");
    op.n_attrs = checked_count(pool, given->attrs, given->n_attrs, "the list of attributes");
    op.inputs = named_tensors(model, given->inputs, op.n_inputs);
    op.outputs = named_tensors(model, given->outputs, op.n_outputs);
    op.attrs = NEW(pool, ModelAttr, op.n_attrs);
    for (int i = 0; i < op.n_attrs; i++) op.attrs[i].attr = copy_attr(pool, &given->attrs[i]);

    const Op *row = find_row(&op);
    if (row) check_op(pool, row, &op);
    APPEND(pool, model->ops, model->n_ops, op);
    note_change(model);
}

snug_status snug_graph_add_op(snug_graph *graph, const snug_op *op, snug_error *error) {
    AS_GUEST;
    if (!graph) return no_graph(error);
    if (setjmp(*on_failure(graph->pool, error))) return pool_status(graph->pool);
    add_op(graph, op);
    return SNUG_OK;
}

snug_status snug_graph_mark_output(snug_graph *graph, const char *name, snug_error *error) {
    if (!graph) return no_graph(error);
    if (setjmp(*on_failure(graph->pool, error))) return pool_status(graph->pool);
    require(graph->pool, name, "the name");
    mark_output(graph, model_tensor(graph, name));
    note_change(graph);
    return SNUG_OK;
}

snug_status snug_graph_set_shape(snug_graph *graph, const char *name, int rank, const int64_t *shape,
                                 snug_error *error) {
    if (!graph) return no_graph(error);
    if (setjmp(*on_failure(graph->pool, error))) return pool_status(graph->pool);
    set_place(graph->pool, graph->path);
    require(graph->pool, name, "the name");
    if (rank < 0 || rank > MAX_RANK) fail(graph->pool, SNUG_INVALID, "rank %d is not between 0 and %d", rank, MAX_RANK);
    Shape given = {.rank = checked_count(graph->pool, shape, rank, "the shape")};
    for (int axis = 0; axis < rank; axis++) given.dim[axis] = shape[axis];
    set_input_shape(graph, name, &given);
    return SNUG_OK;
}

snug_status snug_graph_inputs(snug_graph *graph, const snug_tensor **inputs, size_t *count, snug_error *error) {
    if (!graph) return no_graph(error);
    if (setjmp(*on_failure(graph->pool, error))) return pool_status(graph->pool);
    require(graph->pool, inputs, "the place for the inputs");
    require(graph->pool, count, "the place for their count");
    set_place(graph->pool, graph->path);
    int found;
    ModelTensor **tensors = model_inputs(graph->pool, graph, &found);
    snug_tensor *list = NEW(graph->pool, snug_tensor, found);
    for (int i = 0; i < found; i++) list[i] = resolved_input(graph, tensors[i]);
    *inputs = list;
    *count = found;
    return SNUG_OK;
}

bool snug_graph_needs_value(const snug_graph *graph, const char *name) {
    AS_GUEST;
    const ModelTensor *input = graph && name ? find_tensor(graph, name) : NULL;
    Pool *pool = input ? pool_create(NULL) : NULL;
    if (!pool) return false;
    volatile bool needs_value = false; /* of a faulty graph, whose compilation will say what is wrong */
    if (!setjmp(*on_failure(pool, NULL))) needs_value = decides_shapes(pool, graph, input);
    pool_free(pool);
    return needs_value;
}

/* NULL for a graph that cannot be compiled as it is. */
static const Value *try_inferring(Pool *pool, const Model *model) {
    if (setjmp(*on_failure(pool, NULL))) return NULL;
    return infer_tensors(pool, model);
}

snug_status snug_graph_save_json(const snug_graph *graph, const char *path, snug_error *error) {
    AS_GUEST;
    if (!graph) return no_graph(error);
    Pool *pool = pool_create(error);
    if (!pool) return SNUG_NO_MEMORY;
    const Value *values = try_inferring(pool, graph);
    if (setjmp(*on_failure(pool, error))) return pool_abandon(pool);
    if (pool_status(pool) == SNUG_NO_MEMORY) fail(pool, SNUG_NO_MEMORY, "out of memory");
    require(pool, path, "the path");
    write_json_graph(pool, graph, values, path);
    pool_free(pool);
    return SNUG_OK;
}

snug_status snug_graph_partition(snug_graph *graph, const snug_partition **partitions, size_t *count,
                                 snug_error *error) {
    AS_GUEST;
    if (!graph) return no_graph(error);
    if (setjmp(*on_failure(graph->pool, error))) return pool_status(graph->pool);
    require(graph->pool, partitions, "the place for the partitions");
    require(graph->pool, count, "the place for their count");
    set_place(graph->pool, graph->path);
    if (graph->saved) check_weights(graph->pool, graph); /* a partition does not know that it was saved */
    *partitions = partition_model(graph->pool, graph, count);
    return SNUG_OK;
}

/* Ports and constants. */
#include "graph/builders/checks.h"

static Port port_like(Graph *g, const snug_tensor *tensor, Dtype dtype, const Shape *shape) {
    Port port = {.tensor = {.dtype = dtype, .rank = shape->rank, .strided = true}};
    port.tensor.name = pool_text(g->pool, tensor->name ? tensor->name : "");
    Shape dense = dense_strides(shape);
    int64_t span = 0;
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t stride = tensor->strided ? tensor->strides[axis] : dense.dim[axis];
        REQUIRE(g, stride >= 0, "tensor '%s' has a negative stride", port.tensor.name);
        port.tensor.shape[axis] = shape->dim[axis];
        port.tensor.strides[axis] = stride;
        span = checked_add(g->pool, span, checked_mul(g->pool, max64(shape->dim[axis] - 1, 0), stride));
    }
    checked_mul(g->pool, checked_add(g->pool, span, 1), dtypes[dtype].bits);
    port.bytes = volume(shape) ? bytes_of(dtype, span + 1) : 0;
    return port;
}

/* The input node has the axes in the order of memory, so that passes see a channels-last port for what it is. */
Value add_input(Graph *g, const snug_tensor *tensor) {
    Shape shape = shape_from(tensor->rank, tensor->shape);
    Port port = port_like(g, tensor, tensor->dtype, &shape);
    port.tensor.constant = tensor->constant;
    APPEND(g->pool, g->inputs, g->n_inputs, port);

    Shape strides = shape_from(shape.rank, port.tensor.strides), order = storage_order(&shape, &strides);
    Value x = add_node(g, (Node){PRIM_INPUT, tensor->dtype, permuted(&shape, &order), .port = g->n_inputs - 1,
                                 .name = port.tensor.name});
    if (!is_dense(&shape, &strides)) x->strides = permuted(&strides, &order);
    return transpose(g, x, inverse_order(&order));
}

static bool overlaps_itself(const Shape *shape, const Shape *strides) {
    Shape order = storage_order(shape, strides);
    int64_t span = 1;
    for (int i = order.rank - 1; i >= 0 && volume(shape); i--) {
        int64_t extent = shape->dim[order.dim[i]], stride = strides->dim[order.dim[i]];
        if (extent > 1 && stride < span) return true;
        span += (extent - 1) * stride;
    }
    return false;
}

void add_output(Graph *g, const snug_tensor *tensor, Value x) {
    Port port = port_like(g, tensor, x->dtype, &x->shape);
    Shape strides = shape_from(x->shape.rank, port.tensor.strides);
    REQUIRE(g, !overlaps_itself(&x->shape, &strides), "the strides of output '%s' make its elements overlap",
            port.tensor.name);
    port.tensor.any_layout = tensor->any_layout && !tensor->strided;
    port.value = x;
    g->is_swept = false;
    APPEND(g->pool, g->outputs, g->n_outputs, port);
}

Value constant(Graph *g, Dtype dtype, Shape shape, const void *data) {
    return add_node(g, (Node){PRIM_CONSTANT, dtype, shape, .data = data});
}

static Value number(Graph *g, Dtype dtype, int rank, Dtype given, Number x) {
    int64_t *data = NEW(g->pool, int64_t, 1);
    store_number(dtype, data, 0, convert_number(dtype, given, x));
    Shape ones = {rank};
    for (int axis = 0; axis < rank; axis++) ones.dim[axis] = 1;
    return constant(g, dtype, ones, data);
}

Value scalar(Graph *g, Dtype dtype, double x) { return number(g, dtype, 0, SNUG_F32, (Number){.f = x}); }
Value integer(Graph *g, Dtype dtype, int64_t x) { return number(g, dtype, 0, SNUG_S64, (Number){.i = x}); }

Value scalar_beside(Graph *g, const Node *x, double y) {
    return number(g, x->dtype, x->shape.rank, SNUG_F32, (Number){.f = y});
}

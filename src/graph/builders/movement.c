/* Views and concatenation. A view that changes nothing is not built, and two of a kind become one. */
#include "graph/builders/checks.h"

Value transpose(Graph *g, Value x, Shape order) {
    uint32_t seen = 0;
    for (int i = 0; i < order.rank; i++) seen |= order.dim[i] >= 0 && order.dim[i] < MAX_RANK ? 1U << order.dim[i] : 0;
    REQUIRE(g, order.rank == x->shape.rank && seen == (1U << order.rank) - 1,
            "the order is no permutation of the axes of shape %s", shape_of(g, x));
    if (x->prim == PRIM_TRANSPOSE) {
        order = permuted(x->order, &order);
        x = x->in[0];
    }
    Shape unchanged = identity_order(order.rank);
    if (same_shape(&order, &unchanged)) return x;
    return add_node(g, (Node){PRIM_TRANSPOSE, x->dtype, permuted(&x->shape, &order), CORE(x),
                              .order = pool_copy(g->pool, &order, 1, sizeof order)});
}

Value move_axis(Graph *g, Value x, int from, int to) {
    check_axis(g, x, from);
    check_axis(g, x, to);
    Shape order = {.rank = x->shape.rank};
    for (int axis = 0, next = 0; axis < order.rank; axis++) {
        next += next == from;
        order.dim[axis] = axis == to ? from : next++;
    }
    return transpose(g, x, order);
}

Value reshape(Graph *g, Value x, Shape shape) {
    int64_t elements = 1;
    for (int axis = 0; axis < shape.rank; axis++) elements = checked_mul(g->pool, elements, shape.dim[axis]);
    REQUIRE(g, elements == volume(&x->shape), "shape %s cannot be reshaped to %s", shape_of(g, x),
            shape_text(g->pool, &shape));
    if (same_shape(&x->shape, &shape)) return x;
    if (x->prim == PRIM_RESHAPE) x = x->in[0];
    return same_shape(&x->shape, &shape) ? x : add_node(g, (Node){PRIM_RESHAPE, x->dtype, shape, CORE(x)});
}

Value with_rank(Graph *g, Value x, int rank) {
    Shape shape = {.rank = rank};
    for (int axis = 0, own = x->shape.rank - rank; axis < rank; axis++, own++)
        shape.dim[axis] = own < 0 ? 1 : x->shape.dim[own];
    return reshape(g, x, shape);
}

Value slice(Graph *g, Value x, int axis, int64_t start, int64_t count, int64_t step) {
    check_axis(g, x, axis);
    if (count == 0) start = 0;
    if (count <= 1) step = 1;
    int64_t extent = x->shape.dim[axis],
            last = checked_add(g->pool, start, checked_mul(g->pool, max64(count, 0) - 1, step));
    REQUIRE(g, count == 0 || (count > 0 && min64(start, last) >= 0 && max64(start, last) < extent),
            "the slice leaves axis %d of shape %s", axis, shape_of(g, x));
    if (count == extent && step == 1) return x;
    Shape shape = x->shape;
    shape.dim[axis] = count;
    return add_node(g, (Node){PRIM_SLICE, x->dtype, shape, CORE(x), .slice = {axis, start, step}});
}

Value broadcast(Graph *g, Value x, Shape shape) {
    Shape joint = broadcast_shapes(g, &x->shape, &shape);
    REQUIRE(g, same_shape(&joint, &shape), "shape %s does not broadcast to %s", shape_of(g, x),
            shape_text(g->pool, &shape));
    x = with_rank(g, x, shape.rank);
    if (same_shape(&x->shape, &shape)) return x;
    return add_node(g, (Node){PRIM_BROADCAST, x->dtype, shape, CORE(x->prim == PRIM_BROADCAST ? x->in[0] : x)});
}

Value same_view(Graph *g, const Node *view, Value x) {
    switch (view->prim) {
    case PRIM_TRANSPOSE: return transpose(g, x, *view->order);
    case PRIM_RESHAPE: return reshape(g, x, view->shape);
    case PRIM_BROADCAST: return broadcast(g, x, view->shape);
    default:
        return slice(g, x, view->slice.axis, view->slice.start, view->shape.dim[view->slice.axis], view->slice.step);
    }
}

Value concat(Graph *g, const Value *parts, int count, int axis) {
    REQUIRE(g, count > 0, "there is nothing to concatenate");
    check_axis(g, parts[0], axis);
    Node node = {PRIM_CONCAT, parts[0]->dtype, parts[0]->shape, .in = NEW(g->pool, Value, count), .along = {axis}};
    node.shape.dim[axis] = 0;
    for (int i = 0; i < count; i++) {
        check_same_type(g, parts[0], parts[i]);
        Shape across = parts[i]->shape;
        across.dim[axis] = node.shape.dim[axis];
        REQUIRE(g, same_shape(&across, &node.shape), "shapes %s and %s cannot be joined along axis %d",
                shape_of(g, parts[0]), shape_of(g, parts[i]), axis);
        node.shape.dim[axis] = checked_add(g->pool, node.shape.dim[axis], parts[i]->shape.dim[axis]);
        if (parts[i]->shape.dim[axis]) node.in[node.n_in++] = parts[i];
    }
    node.n_core = node.n_in;
    return node.n_in > 1 ? add_node(g, node) : node.n_in ? node.in[0] : parts[0];
}

/* Nodes: how they are added, and what follows from their fields. */
#include "graph/graph.h"

/* Leaves room to multiply a count by an element's bits, or by a padding factor, without further checks. */
#define MAX_ELEMENTS (INT64_C(1) << 48)

const char *prim_name(Prim prim) {
    static const char *const names[PRIM_COUNT] = {
        "input", "constant", "transpose", "reshape", "slice",         "broadcast", "concat",
        "map",   "reduce",   "window",    "norm",    "norm gradient", "matmul",    "attention",
        "conv",  "gather",   "resample",  "scatter", "cumsum",        "argsort",   "pack",
    };
    return names[prim];
}

Graph *graph_create(Pool *pool) {
    Graph *g = NEW(pool, Graph, 1);
    g->pool = pool;
    return g;
}

static void check_size(Pool *pool, const Shape *shape) {
    int64_t elements = 1;
    for (int axis = 0; axis < shape->rank; axis++) {
        if (shape->dim[axis] < 0) fail(pool, SNUG_INVALID, "the result would have a negative extent on axis %d", axis);
        if (__builtin_mul_overflow(elements, max64(shape->dim[axis], 1), &elements) || elements > MAX_ELEMENTS)
            fail(pool, SNUG_INVALID, "shape %s has more than 2^48 elements", shape_text(pool, shape));
    }
}

bool derive_strides(Node *view) {
    const Node *x = view->in[0];
    view->strides = x->strides;
    switch (view->prim) {
    case PRIM_TRANSPOSE: view->strides = permuted(&x->strides, view->order); break;
    case PRIM_SLICE: view->strides.dim[view->slice.axis] *= view->slice.step; break;
    case PRIM_BROADCAST:
        for (int axis = 0; axis < x->shape.rank; axis++)
            if (x->shape.dim[axis] != view->shape.dim[axis]) view->strides.dim[axis] = 0;
        break;
    default:
        view->strides = dense_strides(&view->shape);
        return restride(&x->shape, &x->strides, &view->shape, &view->strides);
    }
    return true;
}

Value add_node(Graph *g, Node node) {
    check_size(g->pool, &node.shape);
    node.in = pool_copy(g->pool, node.in, node.n_in, sizeof(Value));
    node.strides = dense_strides(&node.shape);
    if (is_view(&node)) derive_strides(&node);
    node.constant = node.prim != PRIM_INPUT || g->inputs[node.port].tensor.constant;
    for (int i = 0; i < node.n_in; i++) {
        node.constant &= node.in[i]->constant;
        node.in[i]->uses++;
    }
    if (!node.origin) node.origin = g->origin;
    node.id = g->n_nodes;
    node.uses = 0;
    g->is_swept = false;
    Value added = pool_copy(g->pool, &node, 1, sizeof node);
    APPEND(g->pool, g->nodes, g->n_nodes, added);
    return added;
}

int64_t view_offset(const Node *view) {
    return view->prim == PRIM_SLICE ? view->slice.start * view->in[0]->strides.dim[view->slice.axis] : 0;
}

bool has_dense_rows(const Node *node) { return last_extent(node) <= 1 || node->strides.dim[node->shape.rank - 1] == 1; }

bool is_pointwise(const Node *node, const Taps *taps) {
    for (int i = 0; i < node->shape.rank - 2; i++)
        if (taps[i].size != 1 || taps[i].stride != 1 || taps[i].pad ||
            node->shape.dim[i + 1] != node->in[0]->shape.dim[i + 1])
            return false;
    return true;
}

Dtype core_dtype(const Node *node) {
    for (int i = 0; i < node->expr.count; i++)
        if (node->expr.instrs[i].op == OP_RESULT) return node->expr.instrs[i].dtype;
    return node->dtype;
}

const Node *viewed(const Node *x) {
    while (is_view(x)) x = x->in[0];
    return x;
}

bool is_scalar(const Node *x, Number *value) {
    if (!x->constant) return false;
    x = viewed(x);
    if (x->prim != PRIM_CONSTANT || volume(&x->shape) != 1) return false;
    *value = load_number(x->dtype, x->data, 0);
    return true;
}

void give_name(Value x, const char *name) {
    if (!x->name) x->name = name;
    while (name && (x->prim == PRIM_TRANSPOSE || x->prim == PRIM_RESHAPE) && !(x = x->in[0])->name) x->name = name;
}

double products_of(const Node *step) {
    double results = (double)volume(&step->shape);
    if (step->prim == PRIM_MATMUL) return results * (double)last_extent(step->in[0]);
    if (step->prim == PRIM_ATTENTION)
        return results * (double)key_count(step) *
               (1 + (double)last_extent(step->in[KEYS]) / (double)last_extent(step));
    if (step->prim != PRIM_CONV) return 0;
    double products = 1 / (double)step->conv.groups;
    for (int i = 0; i < step->shape.rank - 2; i++) products *= (double)step->conv.taps[i].size;
    switch (step->conv.direction) {
    case CONV_FORWARD: return products * results * (double)last_extent(step->in[0]);
    case CONV_BACKWARD_DATA: return products * (double)volume(&step->in[0]->shape) * (double)last_extent(step);
    default: return results * (double)volume(&step->in[1]->shape) / (double)last_extent(step->in[1]);
    }
}

bool checks_indices(const Graph *g) {
    EACH_NODE (node, g)
        if ((node->prim == PRIM_GATHER || node->prim == PRIM_SCATTER) && !node->constant) return true;
    return false;
}

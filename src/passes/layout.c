/* Steps store their results row-major, so a transpose that sinks past a step hands it the layout of its input. */
#include "passes/match.h"
#include "passes/passes.h"

static Shape undoing(const Node *transposed) { return inverse_order(transposed->order); }

/* The transposed input whose layout most of the bytes that the node reads on each run have, if there is one. */
static const Node *leading_transpose(const Node *node) {
    const Node *leader = NULL;
    int64_t lead = 0;
    for (int i = 0; i < node->n_in; i++) {
        const Node *x = node->in[i];
        if (x->constant && !node->constant) continue;
        bool agrees = x->prim == PRIM_TRANSPOSE && (!leader || same_shape(x->order, leader->order));
        if (agrees && !leader) leader = x;
        lead += agrees ? volume(&x->shape) : -volume(&x->shape);
    }
    return lead >= 0 ? leader : NULL;
}

static uint32_t permuted_axes(uint32_t axes, const Shape *order) {
    uint32_t result = 0;
    for (int axis = 0; axis < order->rank; axis++) result |= (axes >> axis & 1) << order->dim[axis];
    return result;
}

/* For a primitive that treats all axes alike, apart from those it names. */
static Value sink_transpose(Graph *g, const Node *node) {
    const Node *leader = leading_transpose(node);
    if (!leader) return KEEP;
    const Shape *order = leader->order;
    Shape undo = undoing(leader);
    Node moved = *node;
    moved.shape = permuted(&node->shape, &undo);
    moved.in = NEW(g->pool, Value, node->n_in);
    for (int i = 0; i < node->n_in; i++) moved.in[i] = transpose(g, node->in[i], undo);
    if (node->prim == PRIM_SLICE) moved.slice.axis = (int)order->dim[node->slice.axis];
    if (node->prim == PRIM_REDUCE) moved.reduce.axes = permuted_axes(node->reduce.axes, order);
    if (node->prim == PRIM_CONCAT || node->prim == PRIM_GATHER || node->prim == PRIM_RESAMPLE)
        moved.along.axis = (int)order->dim[node->along.axis];
    return transpose(g, add_node(g, moved), *order);
}

/* A reshape that splits axes, or joins ones that are neighbours before the transpose too, can happen there. */
static Value reshape_first(Graph *g, const Node *node) {
    const Node *x = node->in[0];
    if (x->prim != PRIM_TRANSPOSE || !volume(&x->shape)) return KEEP;
    Shape dense = dense_strides(&x->in[0]->shape), before = permuted(&dense, x->order), after;
    if (!restride(&x->shape, &before, &node->shape, &after)) return KEEP;
    /* An axis of extent 1 may be broadcast later, and joined with the one before it: it stays behind that. */
    for (int axis = 0; axis < after.rank; axis++)
        if (node->shape.dim[axis] == 1) after.dim[axis] = axis ? after.dim[axis - 1] : INT64_MAX;
    Shape order = {.rank = after.rank};
    for (int axis = 0; axis < after.rank; axis++) {
        int position = 0;
        for (int other = 0; other < after.rank; other++)
            position += after.dim[other] > after.dim[axis] || (after.dim[other] == after.dim[axis] && other < axis);
        order.dim[position] = axis;
    }
    return transpose(g, reshape(g, x->in[0], permuted(&node->shape, &order)), inverse_order(&order));
}

/* A map of a reshaped step takes the step's shape, where it can become an epilogue, if its other operands can too. It
 * does not part from a map that it could take in, for a step that has other readers. */
static Value map_first(Graph *g, const Node *map) {
    const Node *step = NULL;
    bool is_shared = false, has_own_map = false;
    for (int i = 0; i < map->n_in; i++) {
        const Node *x = map->in[i];
        if (x->constant || !same_extents(x, map)) continue;
        if (x->prim == PRIM_RESHAPE && is_step(x->in[0])) step = x->in[0], is_shared = x->uses > 1;
        has_own_map |= x->prim == PRIM_MAP && x->uses == 1;
    }
    if (!step || (is_shared && has_own_map)) return KEEP;
    Node moved = *map;
    moved.shape = step->shape;
    moved.in = NEW(g->pool, Value, map->n_in);
    for (int i = 0; i < map->n_in; i++) {
        Value x = map->in[i];
        Shape row = step->shape;
        for (int axis = 0; axis < row.rank; axis++) row.dim[axis] = axis == row.rank - 1 ? last_extent(x) : 1;
        if (same_extents(x, map) && is_dense(&x->shape, &x->strides))
            moved.in[i] = reshape(g, x, step->shape);
        else if (is_per_channel(x) && (last_extent(x) == 1 || last_extent(x) == last_extent(step)))
            moved.in[i] = reshape(g, x, row);
        else
            return KEEP;
    }
    return reshape(g, add_node(g, moved), map->shape);
}

static Value sink(Graph *g, Value node, void *context) {
    (void)context;
    switch (node->prim) {
    case PRIM_RESHAPE: return reshape_first(g, node);
    case PRIM_MAP: return leading_transpose(node) ? sink_transpose(g, node) : map_first(g, node);
    case PRIM_REDUCE:
        return node->reduce.fold == FOLD_ARGMAX && __builtin_popcount(node->reduce.axes) > 1 ? KEEP
                                                                                             : sink_transpose(g, node);
    /* Positions that come at run time may lie anywhere, and are best shared by a row of channels. */
    case PRIM_RESAMPLE: return node->in[1]->constant ? sink_transpose(g, node) : KEEP;
    case PRIM_SLICE:
    case PRIM_BROADCAST:
    case PRIM_CONCAT:
    case PRIM_GATHER: return sink_transpose(g, node);
    default: return KEEP;
    }
}

void propagate_layouts(Graph *g) { rewrite(g, sink, NULL); }

/* Runs nodes by the reference. Every value, views too, is computed into dense memory, so strides need not be true. */
#include "base/fork.h"
#include "base/guest.h"
#include "base/hash.h"
#include "graph/reference_internal.h"

enum { PARALLEL_ELEMENTS = 1 << 14, PIECES = 16 };

/* The first axis that has enough grains, or else the one with the most. */
static int axis_to_split(const Shape *shape, const Shape *grain) {
    int best = 0;
    for (int axis = 0; axis < shape->rank && shape->dim[best] / grain->dim[best] < PIECES; axis++)
        if (shape->dim[axis] / grain->dim[axis] > shape->dim[best] / grain->dim[best]) best = axis;
    return best;
}

static bool fill_whole(const Node *node, const Tensor *in, const Tensor *out) {
    Box whole = whole_box(&node->shape);
    int64_t elements = max64(volume(&node->shape), node->n_in ? volume(&node->in[0]->shape) : 0);
    if (elements < PARALLEL_ELEMENTS || !whole.rank || !may_use_threads()) return reference_fill(node, in, out, &whole);
    Shape grain = reference_grain(node);
    int axis = axis_to_split(&node->shape, &grain);
    int64_t extent = node->shape.dim[axis], piece = round_up(max64(extent / PIECES, 1), grain.dim[axis]);
    bool in_range = true;
#pragma omp parallel for schedule(dynamic) reduction(&& : in_range)
    for (int64_t lo = 0; lo < extent; lo += piece) {
        Box box = whole;
        box.axis[axis] = (Span){lo, min64(lo + piece, extent)};
        FloatState callers = own_floats(false);
        in_range = reference_fill(node, in, out, &box) && in_range;
        restore_floats(&callers);
    }
    return in_range;
}

static void copy_tensor(const Shape *shape, const Tensor *from, const Tensor *to) {
    Instr load = {.op = OP_LOAD, .dtype = from->dtype};
    Value source = &(Node){.dtype = from->dtype, .shape = *shape};
    Node map = {.prim = PRIM_MAP, .dtype = to->dtype, .shape = *shape, .in = &source, .n_in = 1, .expr = {1, &load}};
    fill_whole(&map, from, to);
}

static Tensor dense_tensor(Pool *pool, const Node *node, const void *data) {
    Shape strides = dense_strides(&node->shape);
    return (Tensor){(void *)data, 0, pool_copy(pool, strides.dim, strides.rank, sizeof *strides.dim), node->dtype};
}

static void copy_view(const Node *node, Tensor in, Tensor out) {
    Node source = *node->in[0], view = *node;
    if (node->prim == PRIM_RESHAPE) {
        Shape row_major = dense_strides(&source.shape);
        out.strides = row_major.dim;
        copy_tensor(&source.shape, &in, &out);
        return;
    }
    memcpy(source.strides.dim, in.strides, source.shape.rank * sizeof *in.strides);
    view.in = &(Value){&source};
    derive_strides(&view);
    in.offset += view_offset(&view);
    in.strides = view.strides.dim;
    copy_tensor(&view.shape, &in, &out);
}

static void copy_parts(const Node *node, const Tensor *in, Tensor out) {
    for (int i = 0; i < node->n_in; i++) {
        copy_tensor(&node->in[i]->shape, &in[i], &out);
        out.offset += node->in[i]->shape.dim[node->along.axis] * out.strides[node->along.axis];
    }
}

static Tensor compute(Pool *pool, const Node *node, const Tensor *in) {
    if (node->prim == PRIM_CONSTANT) return dense_tensor(pool, node, node->data);
    Tensor out = dense_tensor(pool, node, NEW(pool, char, max64(node_bytes(node), 1)));
    if (is_view(node))
        copy_view(node, *in, out);
    else if (node->prim == PRIM_CONCAT)
        copy_parts(node, in, out);
    else if (!fill_whole(node, in, &out))
        fail(pool, SNUG_INVALID, "an index of %s is out of range", node->origin ? node->origin : prim_name(node->prim));
    return out;
}

/* ---- Constants ---- */

typedef struct Evaluated {
    const Node *node;
    Tensor tensor;
    bool known;
    int next_input; /* the inputs before it are known */
    struct Evaluated *reader;
    UT_hash_handle hh;
} Evaluated;

static Evaluated *find_evaluated(const Graph *g, const Node *node) {
    Evaluated *found;
    HASH_FIND_PTR(g->evaluated, &node, found);
    return found;
}

static Evaluated *start_evaluating(Graph *g, const Node *node, Evaluated *reader) {
    Pool *pool = g->pool;
    Evaluated *entry = NEW(pool, Evaluated, 1);
    *entry = (Evaluated){.node = node, .reader = reader};
    HASH_ADD_PTR(g->evaluated, node, entry);
    return entry;
}

static bool can_be_known(const Node *node) {
    if (node->prim == PRIM_CONSTANT) return node->data || !node_bytes(node);
    bool is_affordable = volume(&node->shape) <= 1 << 24;
    return node->constant && is_affordable && node->prim != PRIM_INPUT && node->prim != PRIM_PACK;
}

/* Depth first, with the `reader` links for a stack. Stopping early leaves everything on that stack unknown, rightly. */
static void evaluate_from(Graph *g, Evaluated *top) {
    while (top && can_be_known(top->node)) {
        const Node *node = top->node;
        if (top->next_input < node->n_in) {
            const Node *input = node->in[top->next_input++];
            const Evaluated *found = find_evaluated(g, input);
            if (found && !found->known) return;
            if (!found) top = start_evaluating(g, input, top);
            continue;
        }
        Tensor *in = NEW(g->pool, Tensor, node->n_in);
        for (int i = 0; i < node->n_in; i++) in[i] = find_evaluated(g, node->in[i])->tensor;
        top->tensor = compute(g->pool, node, in);
        top->known = true;
        top = top->reader;
    }
}

const void *evaluate(Graph *g, Value x) {
    if (!can_be_known(x)) return NULL;
    if (!node_bytes(x)) return NEW(g->pool, int64_t, 1);
    if (x->prim == PRIM_CONSTANT) return pool_copy(g->pool, x->data, node_bytes(x), 1); /* for the alignment */
    if (!find_evaluated(g, x)) evaluate_from(g, start_evaluating(g, x, NULL));
    return find_evaluated(g, x)->tensor.data;
}

/* ---- Whole graphs ---- */

void reference_run(Graph *g, const void *const *inputs, void *const *outputs) {
    sweep(g);
    Pool *pool = pool_child(g->pool);
    struct Live {
        Pool *pool;
        Tensor tensor;
        int reads;
    } *values = NEW(pool, struct Live, g->n_nodes);
    EACH_NODE (node, g) {
        struct Live *value = &values[node->id];
        value->pool = pool_child(pool);
        Tensor *in = NEW(value->pool, Tensor, node->n_in);
        for (int i = 0; i < node->n_in; i++) in[i] = values[node->in[i]->id].tensor;
        value->tensor = node->prim == PRIM_INPUT
                            ? (Tensor){(void *)inputs[node->port], 0, node->strides.dim, node->dtype}
                            : compute(value->pool, node, in);
        for (int i = 0; i < node->n_in; i++)
            if (++values[node->in[i]->id].reads == node->in[i]->uses) pool_free(values[node->in[i]->id].pool);
    }
    for (int i = 0; i < g->n_outputs; i++) {
        const Node *node = g->outputs[i].value;
        Tensor out = {outputs[i], 0, g->outputs[i].tensor.strides, node->dtype};
        copy_tensor(&node->shape, &values[node->id].tensor, &out);
    }
    pool_free(pool);
}

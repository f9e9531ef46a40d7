#include "graph/builders.h"
#include "graph/reference.h"
#include "passes/passes.h"

/* Above this, values are weights, which planning must not touch. */
enum { SMALL = 64 };

static bool is_small_literal(const Node *x) { return x->prim == PRIM_CONSTANT && volume(&x->shape) <= SMALL; }

static bool is_one_repeated_number(const Node *x) {
    enum { MOST_COMPARED = 1 << 16 };
    while (is_view(x) || x->prim == PRIM_GATHER) x = x->in[0];
    if (x->prim != PRIM_CONSTANT || !volume(&x->shape) || volume(&x->shape) > MOST_COMPARED ||
        dtypes[x->dtype].bits < 8)
        return false;
    int64_t size = bytes_of(x->dtype, 1);
    return !memcmp(x->data, (const char *)x->data + size, node_bytes(x) - size);
}

/* The token types of a batch are often all 0, and the row that they pick need not be stored for each. */
static Value pick_once(Graph *g, const Node *node) {
    int64_t count = node->shape.dim[node->along.axis];
    if (!node->constant || count == 1 || volume(&node->in[1]->shape) != count || length(node->along.reach) ||
        !is_one_repeated_number(node->in[1]))
        return KEEP;
    Node one = *node;
    one.in = (Value[]){node->in[0], slice(g, node->in[1], node->along.axis, 0, 1, 1)};
    one.shape.dim[node->along.axis] = 1;
    return broadcast(g, add_node(g, one), node->shape);
}

static Value fold(Graph *g, Value node, void *context) {
    (void)context;
    if (node->prim == PRIM_GATHER && volume(&node->shape) > SMALL) return pick_once(g, node);
    if (!node->n_in || volume(&node->shape) > SMALL || node->prim == PRIM_BROADCAST) return KEEP;
    for (int i = 0; i < node->n_in; i++)
        if (!is_small_literal(node->in[i])) return KEEP;
    return constant(g, node->dtype, node->shape, evaluate(g, node));
}

void fold_constants(Graph *g) { rewrite(g, fold, NULL); }

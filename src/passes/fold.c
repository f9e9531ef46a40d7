#include "graph/builders.h"
#include "graph/reference.h"
#include "passes/passes.h"

/* Above this, values are weights, which planning must not touch. */
enum { SMALL = 64 };

static bool is_small_literal(const Node *x) { return x->prim == PRIM_CONSTANT && volume(&x->shape) <= SMALL; }

static Value fold(Graph *g, Value node, void *context) {
    (void)context;
    if (!node->n_in || volume(&node->shape) > SMALL || node->prim == PRIM_BROADCAST) return KEEP;
    for (int i = 0; i < node->n_in; i++)
        if (!is_small_literal(node->in[i])) return KEEP;
    return constant(g, node->dtype, node->shape, evaluate(g, node));
}

void fold_constants(Graph *g) { rewrite(g, fold, NULL); }

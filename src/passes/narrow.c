#include "passes/match.h"
#include "passes/passes.h"

static Value read_narrow(Graph *g, Value node, void *context) {
    (void)context;
    if (node->prim < PRIM_REDUCE || node->prim > PRIM_CONV || node->constant) return KEEP;
    Value in[MAX_OPERANDS];
    Node narrow = *node;
    narrow.in = in;
    for (int i = 0; i < node->n_in; i++) in[i] = before_widening(g, node->in[i]);
    return memcmp(in, node->in, node->n_in * sizeof(Value)) != 0 ? add_node(g, narrow) : KEEP;
}

void read_narrow_floats(Graph *g) { rewrite(g, read_narrow, NULL); }

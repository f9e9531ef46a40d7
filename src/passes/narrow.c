#include "passes/match.h"
#include "passes/passes.h"

Value before_widening(Graph *g, Value x) {
    enum { MOST_VIEWS = 6 };
    const Node *views[MOST_VIEWS];
    int count = 0;
    Value source = x;
    for (; count < MOST_VIEWS && is_view(source); source = source->in[0]) views[count++] = source;
    if (!is_op(source, OP_CAST) || source->dtype != SNUG_F32) return x;
    source = source->in[0];
    if (!is_half_float(source->dtype)) return x;
    while (count) source = same_view(g, views[--count], source);
    return source;
}

void narrow_both(Graph *g, Value pair[2]) {
    Value a = before_widening(g, pair[0]), b = before_widening(g, pair[1]);
    if (a->dtype == b->dtype) pair[0] = a, pair[1] = b;
}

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

/* The driver of graph passes: rules say what a node becomes, and the rewiring is done here. */
#include "graph/builders.h"

/* A large graph's nodes are in no cache, and lie too far apart for the processor to guess. */
__attribute__((always_inline)) static inline void prefetch_ahead(Value const *nodes, int count, int at, int step) {
    enum { AHEAD = 8 };
    int far = at + 2 * AHEAD * step, near = at + AHEAD * step;
    if (far < 0 || far >= count) return;
    __builtin_prefetch(nodes[far]);
    __builtin_prefetch(&nodes[far]->in);
    __builtin_prefetch(&nodes[far]->name);
    __builtin_prefetch(&nodes[far]->uses);
    __builtin_prefetch(nodes[near]->in);
}

void sweep(Graph *g) {
    EACH_NODE (node, g) node->uses = 0;
    for (int i = 0; i < g->n_outputs; i++) g->outputs[i].value->uses++;
    for (int at = g->n_nodes - 1; at >= 0; at--) {
        prefetch_ahead(g->nodes, g->n_nodes, at, -1);
        Value node = g->nodes[at];
        for (int i = 0; node->uses && i < node->n_in; i++) node->in[i]->uses++;
    }
    int kept = 0;
    EACH_NODE (node, g) {
        if (!node->uses) continue;
        node->id = kept;
        g->nodes[kept++] = node;
    }
    g->n_nodes = kept;
    g->is_swept = true;
}

typedef struct {
    Pool *pool;
    Value *dying;
    int capacity;
} Worklist;

/* Takes back the uses of a replaced node, and of the nodes that only it kept alive. */
static void release(Worklist *list, Value node) {
    for (int count = 0; node; node = count ? list->dying[--count] : NULL) {
        for (int i = 0; i < node->n_in; i++) {
            if (--node->in[i]->uses) continue;
            if (count == list->capacity) APPEND(list->pool, list->dying, list->capacity, NULL);
            list->dying[count++] = node->in[i];
        }
    }
}

static Value apply(Graph *g, Rule rule, void *context, Value node, Value const *replacements) {
    bool rewired = false;
    for (int i = 0; !g->is_swept && i < node->n_in; i++) { /* most passes replace nothing */
        Value input = replacements[node->in[i]->id];
        rewired |= input != node->in[i];
        node->in[i] = input;
    }
    g->origin = node->origin;
    if (is_view(node)) derive_strides(node);
    Value result = rule(g, node, context);
    /* A view of a new value may merge with it, or vanish. */
    return !result && rewired && is_view(node) ? same_view(g, node, node->in[0]) : result;
}

void rewrite(Graph *g, Rule rule, void *context) {
    if (!g->is_swept) sweep(g);
    Pool *pool = pool_child(g->pool);
    Worklist list = {.pool = pool};
    Value *old = g->nodes, *replacements = NEW(pool, Value, g->n_nodes);
    int count = g->n_nodes;
    g->nodes = NULL;
    g->n_nodes = 0;
    for (int at = 0; at < count; at++) {
        prefetch_ahead(old, count, at, 1);
        Value node = old[at], result = apply(g, rule, context, node, replacements);
        replacements[at] = result ? result : node;
        give_name(replacements[at], node->name);
        if (replacements[at] == node) {
            APPEND(g->pool, g->nodes, g->n_nodes, node);
            continue;
        }
        if (result->dtype != node->dtype || !same_shape(&result->shape, &node->shape))
            fail(g->pool, SNUG_INTERNAL, "a rewrite changed the type or shape of %s",
                 node->origin ? node->origin : "a value");
        result->uses += node->uses;
        release(&list, node);
        g->is_swept = false;
    }
    for (int i = 0; i < g->n_outputs; i++) g->outputs[i].value = replacements[g->outputs[i].value->id];
    pool_free(pool);
    if (!g->is_swept) sweep(g);
}

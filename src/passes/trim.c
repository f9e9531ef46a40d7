/* A view keeps all of its source in memory. So where slices need only part of a constant, each gets a copy instead. */
#include "graph/builders.h"
#include "passes/passes.h"

static Value copy_slice(Graph *g, Value node, void *is_trimmed) {
    if (!((bool *)is_trimmed)[node->id]) return KEEP;
    return copy(g, same_view(g, node, node->in[0]));
}

static void note_read(int64_t *needed, const Node *x, int64_t elements) {
    needed[x->id] = min64(needed[x->id] + elements, volume(&x->shape));
}

/* For each constant, no fewer elements than runs read of it through its views. */
static const int64_t *count_needed(Pool *pool, const Graph *g) {
    int64_t *needed = NEW(pool, int64_t, g->n_nodes);
    for (int i = 0; i < g->n_outputs; i++) note_read(needed, g->outputs[i].value, volume(&g->outputs[i].value->shape));
    for (int id = g->n_nodes - 1; id >= 0; id--) {
        const Node *node = g->nodes[id];
        for (int i = 0; i < node->n_in && (is_view(node) || !node->constant); i++)
            note_read(needed, node->in[i], is_view(node) ? needed[id] : volume(&node->in[i]->shape));
    }
    return needed;
}

void trim_constants(Graph *g) {
    if (!g->is_swept) sweep(g);
    Pool *pool = pool_child(g->pool);
    const int64_t *needed = count_needed(pool, g);
    bool *is_trimmed = NEW(pool, bool, g->n_nodes), *has_slack = NEW(pool, bool, g->n_nodes);
    EACH_NODE (node, g) {
        has_slack[node->id] = is_view(node) ? has_slack[node->in[0]->id] && node->prim != PRIM_BROADCAST
                                            : node->constant && needed[node->id] < volume(&node->shape);
        is_trimmed[node->id] = node->prim == PRIM_SLICE && has_slack[node->id] && needed[node->id] &&
                               needed[node->id] == volume(&node->shape);
        has_slack[node->id] &= !is_trimmed[node->id];
    }
    rewrite(g, copy_slice, is_trimmed);
    pool_free(pool);
}

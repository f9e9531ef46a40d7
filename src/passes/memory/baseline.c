/* What a conventional planner would need. It has views, concatenation in place and in-place pairs, but no chains. */
#include "passes/memory/place.h"
#include "passes/passes.h"

/* By the id of a node that is no view. A part has its concatenation's buffer. */
static Buffer **whole_tensors(Pool *pool, const Plan *plan) {
    const Graph *g = plan->graph;
    Buffer **buffers = NEW(pool, Buffer *, g->n_nodes);
    for (int id = g->n_nodes - 1; id >= 0; id--) {
        const Node *node = g->nodes[id];
        if (is_view(node)) continue;
        if (!buffers[id]) {
            buffers[id] = NEW(pool, Buffer, 1);
            buffers[id]->size = node->constant || node->prim == PRIM_INPUT ? 0 : node_bytes(node);
        }
        buffers[id]->first = -1;
        for (int i = 0; node->prim == PRIM_CONCAT && i < node->n_in; i++)
            buffers[viewed(node->in[i])->id] = buffers[id];
    }
    for (int i = 0; i < g->n_outputs; i++) buffers[viewed(g->outputs[i].value)->id]->size = 0;
    EACH_NODE (node, g) {
        if (!is_step(node)) continue;
        if (buffers[node->id]->first < 0) buffers[node->id]->first = node->id;
        buffers[node->id]->last = node->id;
        for (int i = 0; i < node->n_in; i++) buffers[viewed(node->in[i])->id]->last = node->id;
    }
    return buffers;
}

/* An operand that is overwritten gives up its place just as the result needs one. */
static void pair_in_place(const Node *step, Buffer **buffers) {
    for (int i = 0; i < step->n_in; i++) {
        Buffer *operand = buffers[viewed(step->in[i])->id];
        if (step->offer->overwrites >> i & 1 && operand->last == step->id && operand->first < step->id &&
            operand->size == buffers[step->id]->size) {
            operand->last--;
            return;
        }
    }
}

int64_t whole_tensor_arena(Pool *parent, const Plan *plan, snug_planner planner) {
    Pool *pool = pool_child(parent);
    Buffer **buffers = whole_tensors(pool, plan), **list = NULL;
    int count = 0;
    EACH_NODE (node, plan->graph) {
        if (!is_step(node) || node->constant || !volume(&node->shape)) continue;
        Box all = whole_box(&node->shape);
        Buffer scratch = {.size = round_up(node->offer->cost(node, &all).scratch, SNUG_ALIGNMENT) * plan->main.threads,
                          .first = node->id,
                          .last = node->id};
        if (scratch.size) APPEND(pool, list, count, pool_copy(pool, &scratch, 1, sizeof scratch));
        if (buffers[node->id]->first == node->id) APPEND(pool, list, count, buffers[node->id]);
        pair_in_place(node, buffers);
    }
    int64_t bytes = place_buffers(pool, list, count, planner);
    pool_free(pool);
    return bytes;
}

/* A map need not wait in memory for a late reader, if what it is made from is still there by then. */
#include "passes/passes.h"

typedef struct {
    int last_use;      /* the id of the last node that reads it, through any view */
    int last_step;     /* the number of the latest step so far that read it; 0 for none */
    uint32_t late_for; /* bit i: input i is to be computed again */
} Reads;

static bool can_be_made_for(const Node *map, const Node *reader, const Reads *reads) {
    for (int i = 0; i < map->n_in; i++) {
        const Node *source = viewed(map->in[i]);
        if (!source->constant && source->prim != PRIM_INPUT && reads[source->id].last_use < reader->id) return false;
    }
    return !map->constant;
}

static Value read_fresh_maps(Graph *g, Value node, void *context) {
    const Reads *reads = context;
    for (int i = 0; reads[node->id].late_for >> i; i++) {
        if (!(reads[node->id].late_for >> i & 1)) continue;
        node->in[i] = add_node(g, *node->in[i]);
        node->in[i]->name = NULL;
    }
    return KEEP;
}

bool recompute_maps(Graph *g) {
    Reads *reads = NEW(g->pool, Reads, g->n_nodes);
    for (int id = g->n_nodes - 1; id >= 0; id--) {
        const Node *node = g->nodes[id];
        for (int i = 0; i < node->n_in; i++) {
            int *last_use = &reads[node->in[i]->id].last_use;
            *last_use = (int)max64(*last_use, is_view(node) ? reads[id].last_use : id);
        }
    }
    int steps = 0;
    bool found = false;
    EACH_NODE (node, g) {
        if (!is_step(node) || node->constant) continue;
        steps++;
        for (int i = 0; i < node->n_in; i++) {
            int *last_step = &reads[node->in[i]->id].last_step;
            if (*last_step && *last_step < steps - 1 && node->in[i]->prim == PRIM_MAP &&
                can_be_made_for(node->in[i], node, reads)) {
                reads[node->id].late_for |= 1U << i;
                found = true;
            }
            *last_step = steps;
        }
    }
    if (found) rewrite(g, read_fresh_maps, reads);
    return found;
}

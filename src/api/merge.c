/* Steps that read one weight, as those of a recurrent layer do, each ask for a pack or a copy of it. One serves all. */
#include "api/identity.h"
#include "base/hash.h"

typedef struct {
    uint64_t identity;
    Value node;
    UT_hash_handle hh;
} Known;

typedef struct {
    Pool *pool;
    const uint64_t *identities;
    Known *known;
} Merging;

static Value first_alike(Graph *g, Value node, void *context) {
    (void)g;
    Merging *m = context;
    if (!node->constant || !is_step(node) || node->is_part) return KEEP;
    Pool *pool = m->pool;
    Known *first;
    HASH_FIND(hh, m->known, &m->identities[node->id], sizeof(uint64_t), first);
    if (first) return first->node->uses ? first->node : KEEP;
    first = pool_copy(pool, &(Known){m->identities[node->id], node}, 1, sizeof *first);
    HASH_ADD(hh, m->known, identity, sizeof(uint64_t), first);
    return KEEP;
}

static bool has_shared_weights(const Graph *g) {
    enum { FEWEST_ELEMENTS = 16 };
    EACH_NODE (node, g)
        if (node->constant && node->uses > 1 && volume(&node->shape) >= FEWEST_ELEMENTS) return true;
    return false;
}

void merge_constants(Graph *g) {
    if (!has_shared_weights(g)) return;
    Pool *pool = pool_child(g->pool);
    rewrite(g, first_alike, &(Merging){pool, identify_constants(pool, g, NULL, 0)});
    pool_free(pool);
}

/* The programs of one graph share the constants that they have in common, such as its packed weights.
 *
 * A program computes those that no living program has into a store of its own, and lists that for later ones. A store
 * never changes once it is listed, and goes with the last program that reads it. */
#include <stdlib.h>
#include <utlist.h>

#include "api/identity.h"
#include "api/program.h"

typedef struct {
    uint64_t identity;
    char *bytes;
    UT_hash_handle hh;
} Stored;

typedef struct Store {
    Pool *pool;
    uint64_t graph; /* its serial number */
    snug_allocator allocator;
    Stored *constants;
    int64_t uses; /* by buffers */
    struct Store *prev, *next;
} Store;

/* Nothing that can fail is done under the lock, which is also held across a fork. */
static Store *stores;
static pthread_mutex_t stores_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_stores(void) { pthread_mutex_lock(&stores_lock); }
static void unlock_stores(void) { pthread_mutex_unlock(&stores_lock); }
__attribute__((constructor)) static void guard_stores(void) {
    pthread_atfork(lock_stores, unlock_stores, unlock_stores);
}

/* The store that each buffer of a program lies in, or NULL. */
typedef struct {
    Store **stores;
    int count;
} Holdings;

static void let_go(Store **held) {
    Store *store = *held;
    if (!store) return;
    *held = NULL;
    lock_stores();
    bool is_last = !--store->uses;
    if (is_last) DL_DELETE(stores, store);
    unlock_stores();
    if (is_last) pool_free(store->pool);
}

static void let_all_go(void *object) {
    const Holdings *holdings = object;
    for (int i = 0; i < holdings->count; i++) let_go(&holdings->stores[i]);
}

typedef struct {
    Pool *scratch;
    snug_program *program;
    const Plan *plan;
    const Model *model;
    const uint64_t *identities; /* by node id */
    Store **held;               /* by buffer */
} Sharing;

static bool is_missing(const Sharing *s, int buffer) {
    return s->plan->buffers[buffer].class == BUFFER_PERSISTENT && !s->held[buffer];
}

static uint64_t identity_of(const Sharing *s, int buffer) { return s->identities[s->plan->buffers[buffer].holds->id]; }

static void borrow_constants(const Sharing *s) {
    lock_stores();
    for (Store *store = stores; store; store = store->next) {
        if (store->graph != s->model->serial ||
            memcmp(&store->allocator, &s->program->options.allocator, sizeof store->allocator) != 0)
            continue;
        for (int i = 0; i < s->plan->n_buffers; i++) {
            if (!is_missing(s, i)) continue;
            uint64_t identity = identity_of(s, i);
            Stored *found;
            HASH_FIND(hh, store->constants, &identity, sizeof identity, found);
            if (!found) continue;
            s->program->addresses[i] = found->bytes;
            (s->held[i] = store)->uses++;
        }
    }
    unlock_stores();
}

/* Marks the nodes that the missing buffers need. One that would be computed in a borrowed buffer, on the way to what
 * that holds in the end, makes it missing too; this then returns false. */
static bool mark_needed(const Sharing *s, bool *needed) {
    bool is_settled = true;
    for (int id = s->plan->graph->n_nodes - 1; id >= 0; id--) {
        const Node *node = s->plan->graph->nodes[id];
        int buffer = s->plan->places[id].buffer;
        needed[id] |= is_missing(s, buffer);
        if (needed[id] && s->held[buffer] && !is_view(node)) {
            needed[id] = node != s->plan->buffers[buffer].holds;
            if (needed[id]) let_go(&s->held[buffer]), is_settled = false;
        }
        for (int i = 0; needed[id] && i < node->n_in; i++) needed[node->in[i]->id] = true;
    }
    return is_settled;
}

/* Each stage of the constant block has one step. */
static Block missing_stages(const Sharing *s) {
    bool *needed = NEW(s->scratch, bool, s->plan->graph->n_nodes);
    while (!mark_needed(s, needed)) continue;
    const Block *all = &s->plan->constants;
    Block some = {.threads = all->threads};
    for (const Stage *stage = all->stages; stage < all->stages + all->n_stages; stage++)
        if (needed[stage->steps[0]->id]) APPEND(s->scratch, some.stages, some.n_stages, *stage);
    some.arena_bytes = some.n_stages ? all->arena_bytes : 0;
    return some;
}

static int compare_offsets(const void *a, const void *b) {
    int64_t x = (*(const Buffer *const *)a)->offset, y = (*(const Buffer *const *)b)->offset;
    return (x > y) - (x < y);
}

/* Gives the missing buffers their addresses, in the plan's order, in a store that is not listed yet. */
static Store *open_store(const Sharing *s) {
    const Buffer **missing = NEW(s->scratch, const Buffer *, s->plan->n_buffers);
    int64_t count = 0, bytes = 0;
    for (int i = 0; i < s->plan->n_buffers; i++) {
        if (!is_missing(s, i)) continue;
        missing[count++] = &s->plan->buffers[i];
        bytes += round_up(s->plan->buffers[i].size, SNUG_ALIGNMENT);
    }
    s->program->shared_bytes = s->plan->persistent_bytes - bytes;
    qsort(missing, count, sizeof(const Buffer *), compare_offsets);

    Pool *pool = pool_child(s->scratch);
    Store *store = pool_copy(pool, &(Store){pool, s->model->serial, s->program->options.allocator}, 1, sizeof *store);
    char *block = allocate_block(pool, &store->allocator, bytes);
    Stored *entries = NEW(pool, Stored, count);
    for (int64_t i = 0, offset = 0; i < count; offset += round_up(missing[i++]->size, SNUG_ALIGNMENT)) {
        int buffer = (int)(missing[i] - s->plan->buffers);
        entries[i] = (Stored){identity_of(s, buffer), missing[i]->size ? block + offset : NULL};
        s->program->addresses[buffer] = entries[i].bytes;
        HASH_ADD(hh, store->constants, identity, sizeof(uint64_t), &entries[i]);
    }
    return store;
}

static void list_store(const Sharing *s, Store *store) {
    for (int i = 0; i < s->plan->n_buffers; i++)
        if (is_missing(s, i)) (s->held[i] = store)->uses++;
    if (!store->uses) return;
    pool_detach(store->pool);
    lock_stores();
    DL_APPEND(stores, store);
    unlock_stores();
}

void share_constants(snug_program *program, const Model *model) {
    enum { WORTH_A_TEAM = 8 << 20 }; /* bytes: for fewer, waking threads may take longer than the work */
    const Plan *plan = program->plan;
    Holdings *holdings = NEW(program->pool, Holdings, 1);
    *holdings = (Holdings){NEW(program->pool, Store *, plan->n_buffers), plan->n_buffers};
    pool_defer(program->pool, let_all_go, holdings);

    Pool *scratch = pool_child(program->pool);
    uint64_t seed = mix_text(0, detect_cpu(scratch, program->options.isa, 1)->kernels->name);
    Sharing s = {scratch,         program, plan, model, identify_constants(scratch, plan->graph, model, seed),
                 holdings->stores};
    borrow_constants(&s);
    Block stages = missing_stages(&s);
    Store *store = open_store(&s);
    if (program->shared_bytes && plan->persistent_bytes - program->shared_bytes < WORTH_A_TEAM) stages.threads = 1;
    run_constants(scratch, program, &stages, NULL, model);
    list_store(&s, store);
    pool_free(scratch);
}

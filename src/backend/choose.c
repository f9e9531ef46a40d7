#include "backend/choose.h"

#include <math.h>
#include <stdlib.h>

#include "backend/tuning_keys.h"
#include "graph/builders.h"

extern const Solver map_solver, reduce_solver, pool_solver, norm_solver, norm_gradient_solver, gather_solver,
    resample_solver, scatter_solver, winners_solver, matmul_solver, strassen_solver, attention_solver,
    narrow_matmul_solver, implicit_gemm_solver, first_layer_solver, planar_solver, depthwise_solver, winograd_solver,
    small_group_solver, im2col_solver, narrow_solver, gradient_gemm_solver, gradient_winograd_solver, int8_conv_solver,
    int8_depthwise_solver, int8_pool_solver, int8_matmul_solver, bf16_conv_solver, bf16_matmul_solver, indices_solver,
    plain_matmul_solver, leaders_solver, cumsum_solver, argsort_solver, reference_solver;

const Solver *const solvers[] = {
    &map_solver,
    &reduce_solver,
    &pool_solver,
    &norm_solver,
    &norm_gradient_solver,
    &gather_solver,
    &resample_solver,
    &scatter_solver,
    &winners_solver,
    &matmul_solver,
    &strassen_solver,
    &attention_solver,
    &narrow_matmul_solver,
    &implicit_gemm_solver,
    &first_layer_solver,
    &planar_solver,
    &depthwise_solver,
    &winograd_solver,
    &small_group_solver,
    &im2col_solver,
    &narrow_solver,
    &gradient_gemm_solver,
    &gradient_winograd_solver,
    &int8_conv_solver,
    &int8_depthwise_solver,
    &int8_pool_solver,
    &int8_matmul_solver,
    &bf16_conv_solver,
    &bf16_matmul_solver,
    &indices_solver,
    &plain_matmul_solver,
    &leaders_solver,
    &cumsum_solver,
    &argsort_solver,
    &reference_solver,
    NULL,
};

bool next_candidate(Candidate *c) {
    if (c->solver && ++c->variant < c->solver->variants) return true;
    *c = (Candidate){(c->on_gpu ? gpu_solvers : solvers)[c->solvers_seen], 0, c->solvers_seen + 1, c->on_gpu};
    return c->solver;
}

bool is_named(Candidate c, const char *name) {
    size_t size = strcspn(name, ":");
    return strlen(c.solver->name) == size && !memcmp(c.solver->name, name, size) &&
           (!name[size] || strtol(name + size + 1, NULL, 10) == c.variant);
}

bool is_offer_of(const Offer *offer, Candidate c) {
    return offer->name == c.solver->name && offer->variant == c.variant;
}

void check_solver_name(Pool *pool, const char *name, bool on_gpu) {
    const char *known = "";
    for (Candidate c = {.on_gpu = on_gpu}; next_candidate(&c);) {
        if (is_named(c, name)) return;
        if (!c.variant) known = pool_printf(pool, "%s%s%s", known, *known ? ", " : "", c.solver->name);
    }
    fail(pool, SNUG_INVALID, "there is no solver '%s'; the solvers are %s", name, known);
}

static bool has_empty_part(const Node *node) {
    for (int i = 0; i < node->n_in; i++)
        if (!volume(&node->in[i]->shape)) return true;
    return !volume(&node->shape);
}

static bool needs_copy(const Node *node, const Proposal *proposal, int input) {
    return proposal->dense_inputs >> input & 1 && !has_dense_rows(node->in[input]);
}

static bool needs_result_copy(const Node *node, const Proposal *proposal) {
    return node->prim == PRIM_CONV && !proposal->takes_any_result && !is_dense(&node->shape, &node->strides);
}

typedef struct {
    Proposal proposal;
    double seconds;  /* by the cost model */
    double measured; /* by the tuning database, or 0 */
    double price;
    Candidate candidate;
} Bid;

/* What a step needs in the thinnest band that its grain allows: scratch, and its windows' share of the rows. */
static int64_t least_room(const Node *node) {
    Box band = whole_box(&node->shape);
    for (int axis = 0; axis < 2 && axis < band.rank - 1; axis++)
        band.axis[axis].hi = min64(band.axis[axis].hi, node->offer->grain.dim[axis]);
    int64_t bytes = node->offer->cost(node, &band).scratch;
    if (node->prim != PRIM_CONV) return bytes;
    Box read = needed_box(node, 0, &band);
    return bytes + bytes_of(SNUG_F32, box_volume(&band) + box_volume(&read)) / 2;
}

/* The step's time with what it brings along: copies, packing, and fetching its weights from memory. */
static void appraise(Node node, Bid *bid, const Preferences *preferences, int choice) {
    static const double seconds_per_byte[THRIFTIEST + 1] = {0, 1e-10, 4e-10, 2e-9, 1e-8, 5e-8};
    double scratch_price =
        seconds_per_byte[choice < preferences->n_thrifts ? preferences->thrifts[choice] : preferences->scratch_thrift];
    const Proposal *proposal = &bid->proposal;
    const Machine *machine = &preferences->cpu->machine;
    node.offer = &proposal->offer;
    Box all = whole_box(&node.shape);
    Cost cost = node.offer->cost(&node, &all);
    if (bid->candidate.on_gpu) {
        bid->seconds = cost.seconds;
        bid->price = (double)cost.scratch * scratch_price;
        return;
    }
    /* Scratch pushes as much out of the cache, and back in. */
    double eviction = 2 / machine->shared_bandwidth;
    double seconds = cost.seconds, price = 0;
    if (scratch_price > 0) price += (double)least_room(&node) * scratch_price;
    for (int i = 0; i < node.n_core; i++)
        if (needs_copy(&node, proposal, i)) seconds += 2 * (double)node_bytes(node.in[i]) / machine->shared_bandwidth;
    if (needs_result_copy(&node, proposal)) seconds += 2 * (double)node_bytes(&node) / machine->shared_bandwidth;
    if (proposal->pack_sums) {
        Box slabs = whole_box(&proposal->packed);
        Cost summing = proposal->pack.cost(&(Node){.offer = &proposal->pack}, &slabs);
        seconds += summing.seconds;
        price += (double)(summing.scratch + bytes_of(SNUG_F32, box_volume(&slabs))) * scratch_price;
    } else if (node.prim == PRIM_MATMUL || (node.prim == PRIM_CONV && node.conv.direction != CONV_BACKWARD_WEIGHTS)) {
        double weights =
            (double)(proposal->pack.run ? bytes_of(SNUG_F32, volume(&proposal->packed)) : node_bytes(node.in[1]));
        double fetching = weights * (1 - proposal->unread_weights) / preferences->weight_bandwidth;
        seconds = overlapped(seconds, fetching);
        bool packs_in_arena = proposal->pack.run && !node.in[1]->constant;
        if (packs_in_arena) seconds += fetching;
        price += weights * (packs_in_arena ? scratch_price : seconds_per_byte[preferences->weight_thrift]);
    }
    bid->seconds = seconds + (double)cost.scratch * eviction;
    bid->price = price;
}

static bool is_padded_wildly(const Node *node, const Proposal *proposal) {
    enum { GIGABYTE_OF_FLOATS = 1 << 28 };
    if (node->prim != PRIM_CONV || !proposal->pack.run) return false;
    double growth = (double)volume(&proposal->packed) / (double)volume(&node->in[1]->shape);
    return growth > 8 && growth * (double)volume(&viewed(node->in[1])->shape) > GIGABYTE_OF_FLOATS; /* with all parts */
}

const char *ask_solver(Pool *pool, const Node *node, const Preferences *preferences, Candidate candidate,
                       double to_beat, Proposal *proposal) {
    *proposal = (Proposal){.offer = {candidate.solver->name, candidate.variant}};
    if (candidate.solver != &reference_solver &&
        (candidate.solver->prim != node->prim || (has_empty_part(node) && !candidate.on_gpu)))
        return "is empty, or another primitive";
    Problem problem = {
        pool,   preferences->cpu, node, candidate.variant, preferences->exact, candidate.solver, preferences->gpu,
        to_beat};
    const char *why_not = candidate.solver->propose(&problem, proposal);
    return why_not || !is_padded_wildly(node, proposal) ? why_not : "would have its weights padded to gigabytes";
}

/* Each later layer may magnify an error. A small layer has only microseconds to gain by it, unless tuning asks. */
static bool may_be_rough(const Node *conv, const Preferences *preferences, bool is_tuned) {
    enum { MOST_LAYERS_AFTER = 24, FEWEST_PRODUCTS = 1 << 23 };
    const Node *y = conv->conv.direction == CONV_FORWARD ? conv : conv->in[0];
    double products = (double)volume(&y->shape) / (double)last_extent(y) * (double)volume(&conv->in[1]->shape);
    return preferences->layers_after[conv->id] <= MOST_LAYERS_AFTER && (is_tuned || products >= FEWEST_PRODUCTS);
}

/* Timings count only if the cost model's own choice has one: they may all be of slower solvers than a new one. */
static Proposal best_proposal(Pool *pool, const Node *node, const Preferences *preferences, int choice,
                              const char *forced) {
    Bid modelled = {.seconds = INFINITY}, timed = {.measured = INFINITY};
    Pool *bids = pool_child(pool); /* the losers' states would outweigh the graph */
    for (Candidate c = {.on_gpu = preferences->gpu && !node->constant}; next_candidate(&c);) {
        if (c.solver->prim != node->prim && c.solver != &reference_solver) continue;
        double measured = node->problem && c.solver->prim == node->prim
                              ? stored_seconds(preferences->tuning, node->problem, candidate_key(bids, c))
                              : 0;
        if (forced ? !is_named(c, forced)
                   : (c.solver == &reference_solver && modelled.proposal.offer.name) ||
                         (c.solver->on_request && !measured))
            continue;
        Bid bid = {.measured = measured, .candidate = c};
        double to_beat = measured || forced ? INFINITY : modelled.seconds + modelled.price;
        if (ask_solver(bids, node, preferences, c, to_beat, &bid.proposal)) continue;
        if (bid.proposal.is_rough && !forced && !may_be_rough(node, preferences, measured)) continue;
        appraise(*node, &bid, preferences, choice);
        if (bid.seconds + bid.price < modelled.seconds + modelled.price && (forced || !c.solver->on_request))
            modelled = bid;
        if (measured && measured + bid.price < timed.measured + timed.price) timed = bid;
    }
    pool_free(bids);
    Bid best = modelled.measured ? timed : modelled;
    Proposal proposal = {0};
    if (best.proposal.offer.name) ask_solver(pool, node, preferences, best.candidate, INFINITY, &proposal);
    return proposal;
}

static void add_pack(Graph *g, Value node, const Proposal *proposal) {
    int count = proposal->pack_sums ? 2 : 1;
    Value pack = add_node(
        g, (Node){PRIM_PACK, SNUG_F32, proposal->packed, .in = node->in + 2 - count, .n_in = count, .n_core = count,
                  .pack = {proposal->packed_channels}, .name = proposal->pack_sums ? NULL : viewed(node->in[1])->name,
                  .offer = pool_copy(g->pool, &proposal->pack, 1, sizeof(Offer)), .problem = node->problem});
    node->in[2 - count] = node->in[1] = pack;
}

static Value stored_in_order(Graph *g, Value x, const Shape *order) {
    Value stored = copy(g, transpose(g, x, *order));
    stored->name = viewed(x)->name;
    return transpose(g, stored, inverse_order(order));
}

/* The step gets dense strides, and a copy of it those of the port. */
static Value copy_result(Graph *g, const Node *node) {
    Value dense = add_node(g, *node), result = copy(g, dense);
    result->strides = node->strides;
    result->problem = node->problem;
    dense->name = NULL;
    return result;
}

static Value choose(Graph *g, Value node, void *context) {
    const Preferences *preferences = context;
    if (!is_step(node) || node->offer) return KEEP;
    if (preferences->tuning && is_tunable(node->prim, preferences->gpu))
        node->problem = problem_key(g->pool, node, preferences->tuning_machine);
    Choices *made = &g->choices, repeated = preferences->repeated;
    const char *forced = made->count < repeated.count ? repeated.names[made->count] : preferences->forced;
    Proposal proposal = forced ? best_proposal(g->pool, node, preferences, made->count, forced) : (Proposal){0};
    if (!proposal.offer.name) proposal = best_proposal(g->pool, node, preferences, made->count, NULL);
    proposal.offer.choice = made->count;
    APPEND(g->pool, made->names, made->count,
           pool_printf(g->pool, "%s:%d", proposal.offer.name, proposal.offer.variant));
    node->offer = pool_copy(g->pool, &proposal.offer, 1, sizeof(Offer));
    for (int i = 0; i < node->n_core; i++) {
        if (!needs_copy(node, &proposal, i)) continue;
        node->in[i] = copy(g, node->in[i]);
        node->in[i]->problem = node->problem;
    }
    if (proposal.weight_order.rank) node->in[WEIGHTS] = stored_in_order(g, node->in[WEIGHTS], &proposal.weight_order);
    proposal.pack.choice = proposal.offer.choice;
    if (proposal.pack.run) add_pack(g, node, &proposal);
    return needs_result_copy(node, &proposal) ? copy_result(g, node) : KEEP;
}

/* The most convolutions on any path from each node to an output. */
static const int *count_layers_after(const Graph *g) {
    int *layers = NEW(g->pool, int, g->n_nodes);
    for (int id = g->n_nodes - 1; id >= 0; id--) {
        const Node *node = g->nodes[id];
        for (int i = 0; i < node->n_in; i++)
            layers[node->in[i]->id] = (int)max64(layers[node->in[i]->id], layers[id] + (node->prim == PRIM_CONV));
    }
    return layers;
}

/* A small network's weights stay in cache from run to run, with room for packs that are larger. */
static double weight_bandwidth(const Graph *g, const Machine *machine) {
    int64_t room = machine->shared_cache / 2;
    EACH_NODE (node, g)
        if (room >= 0 && (node->prim == PRIM_CONV || node->prim == PRIM_MATMUL) && node->in[1]->constant)
            room -= node_bytes(node->in[1]);
    return room >= 0 ? machine->shared_bandwidth : machine->memory_bandwidth;
}

void choose_solvers(Graph *g, const Preferences *preferences) {
    if (preferences->forced) check_solver_name(g->pool, preferences->forced, preferences->gpu);
    sweep(g);
    Preferences own = *preferences;
    own.layers_after = count_layers_after(g);
    own.weight_bandwidth = weight_bandwidth(g, &own.cpu->machine);
    rewrite(g, choose, &own);
}

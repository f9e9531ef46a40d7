#include "backend/choose.h"

#include <math.h>
#include <stdlib.h>

#include "backend/solver.h"
#include "graph/builders.h"

extern const Solver map_solver, reduce_solver, pool_solver, norm_solver, gather_solver, matmul_solver,
    implicit_gemm_solver, first_layer_solver, depthwise_solver, winograd_solver, reference_solver;

const Solver *const solvers[] = {
    &map_solver,           &reduce_solver,      &pool_solver,      &norm_solver,     &gather_solver,    &matmul_solver,
    &implicit_gemm_solver, &first_layer_solver, &depthwise_solver, &winograd_solver, &reference_solver, NULL,
};

static bool is_named(const Solver *solver, int variant, const char *name) {
    size_t size = strcspn(name, ":");
    return strlen(solver->name) == size && !memcmp(solver->name, name, size) &&
           (!name[size] || strtol(name + size + 1, NULL, 10) == variant);
}

static void check_name(Pool *pool, const char *name) {
    const char *known = "";
    for (const Solver *const *solver = solvers; *solver; solver++) {
        for (int variant = 0; variant < (*solver)->variants; variant++)
            if (is_named(*solver, variant, name)) return;
        known = pool_printf(pool, "%s%s%s", known, *known ? ", " : "", (*solver)->name);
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

/* The step's time with what it brings along: copies, packing, and fetching its weights from memory. */
static double score(Node node, const Proposal *proposal, const Preferences *preferences) {
    const Machine *machine = &preferences->cpu->machine;
    node.offer = &proposal->offer;
    Box all = whole_box(&node.shape);
    Cost cost = node.offer->cost(&node, &all);
    double seconds = cost.seconds, price = (double)cost.scratch * preferences->scratch_price;
    for (int i = 0; i < node.n_core; i++)
        if (needs_copy(&node, proposal, i)) seconds += 2 * (double)node_bytes(node.in[i]) / machine->shared_bandwidth;
    if (node.prim == PRIM_CONV || node.prim == PRIM_MATMUL) {
        double weights =
            (double)(proposal->pack.run ? bytes_of(SNUG_F32, volume(&proposal->packed)) : node_bytes(node.in[1]));
        double fetching = weights / machine->memory_bandwidth;
        seconds = hypot(seconds, fetching);
        if (proposal->pack.run && !node.in[1]->constant) seconds += fetching;
        price += weights * preferences->weight_price;
    }
    return seconds + price;
}

static Proposal best_proposal(Pool *pool, const Node *node, const Preferences *preferences) {
    Proposal best = {0};
    double least = INFINITY;
    bool found_forced = false;
    for (const Solver *const *at = solvers; *at; at++) {
        const Solver *solver = *at;
        if (solver != &reference_solver && (solver->prim != node->prim || has_empty_part(node))) continue;
        for (int variant = 0; variant < solver->variants; variant++) {
            bool forced = preferences->forced && is_named(solver, variant, preferences->forced);
            if (!forced && (found_forced || (solver == &reference_solver && best.offer.run))) continue;
            Proposal proposal = {.offer = {solver->name, variant}};
            if (solver->propose(&(Problem){pool, preferences->cpu, node, variant, preferences->exact}, &proposal))
                continue;
            double seconds = score(*node, &proposal, preferences);
            if (forced == found_forced && seconds >= least) continue;
            best = proposal;
            least = seconds;
            found_forced = forced;
        }
    }
    return best;
}

static Value choose(Graph *g, Value node, void *preferences) {
    if (!is_step(node) || node->offer) return KEEP;
    Proposal proposal = best_proposal(g->pool, node, preferences);
    node->offer = pool_copy(g->pool, &proposal.offer, 1, sizeof(Offer));
    for (int i = 0; i < node->n_core; i++)
        if (needs_copy(node, &proposal, i)) node->in[i] = copy(g, node->in[i]);
    if (proposal.pack.run)
        node->in[1] =
            add_node(g, (Node){PRIM_PACK, SNUG_F32, proposal.packed, .in = &node->in[1], .n_in = 1, .n_core = 1,
                               .pack = {proposal.packed_channels}, .name = viewed(node->in[1])->name,
                               .offer = pool_copy(g->pool, &proposal.pack, 1, sizeof(Offer))});
    return KEEP;
}

void choose_solvers(Graph *g, const Preferences *preferences) {
    if (preferences->forced) check_name(g->pool, preferences->forced);
    rewrite(g, choose, (void *)preferences);
}

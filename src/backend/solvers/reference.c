/* The solver of last resort, which accepts every step. */
#include "graph/reference.h"
#include "backend/solver.h"

static Cost cost(const Node *node, const Box *box) {
    enum { CYCLES_PER_TERM = 40 };
    if (!box_volume(box)) return (Cost){0};
    double terms = (double)box_volume(box) * (1 + node->expr.count);
    for (int i = 0; i < node->n_core; i++) {
        Box needed = needed_box(node, i, box);
        terms += (double)box_volume(&needed) * (i == 1 && node->prim <= PRIM_CONV ? (double)rows_of(box) : 1);
    }
    return (Cost){CYCLE * CYCLES_PER_TERM * terms};
}

static bool run(const Job *job) { return reference_fill(job->node, job->in, job->out, job->box); }

static const char *propose(const Problem *problem, Proposal *proposal) {
    set_offer(proposal, reference_grain(problem->node), cost, run, NULL);
    return NULL;
}

const Solver reference_solver = {"reference", PRIM_COUNT, .variants = 1, .propose = propose};

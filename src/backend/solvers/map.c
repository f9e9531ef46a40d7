/* A map is an epilogue with nothing before it. */
#include <stdatomic.h>
#include <stdlib.h>

#include "backend/elementwise.h"

/* A copy from or into part of a tensor goes row by row, however short those are, unless it transposes. */
static bool copies_by_rows(const Node *node) {
    if (node->n_in != 1 || node->expr.count != 1 || !node->shape.rank || !has_dense_rows(node)) return false;
    const Shape *source = &node->in[0]->strides;
    return source->dim[source->rank - 1] <= 1 &&
           !(is_dense(&node->shape, &node->strides) && is_dense(&node->shape, source));
}

static Cost cost(const Node *node, const Box *box) {
    const Epilogue *epilogue = state_of(node);
    Workspace workspace = {0};
    take_registers(epilogue, &workspace);
    enum { PER_ROW = 8 };
    double starting = copies_by_rows(node) ? CYCLE * PER_ROW * (double)rows_of(box) : 0;
    return (Cost){starting + tail_seconds(epilogue, box), workspace.bytes};
}

static bool run(const Job *job) {
    run_tail(state_of(job->node), job, job->box, job->scratch);
    if (job->node->is_final) atomic_thread_fence(memory_order_seq_cst); /* for any stores that went past the caches */
    return true;
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    enum { CYCLES_TO_GATHER = 6 };
    const Node *node = problem->node;
    Epilogue *epilogue = NEW(problem->pool, Epilogue, 1);
    const char *why_not = plan_epilogue(problem, false, epilogue);
    for (int i = 0; i < node->n_in; i++)
        if (node->shape.rank && llabs(node->in[i]->strides.dim[node->shape.rank - 1]) > 1)
            epilogue->cycles += CYCLES_TO_GATHER;
    set_offer(proposal, row_grain(node, problem->cpu->kernels->lanes), cost, run, epilogue);
    proposal->offer.overwrites = UINT32_MAX;
    return why_not;
}

const Solver map_solver = {"map", PRIM_MAP, .variants = 1, .propose = propose};

/* The gradients of a softmax and of a layer norm. */
#include "backend/elementwise.h"
#include "backend/walk.h"

static Cost cost(const Node *node, const Box *box) {
    enum { PER_ROW = 50, PER_VECTOR = 5 };
    const Epilogue *epilogue = state_of(node);
    Workspace workspace = {0};
    take_registers(epilogue, &workspace);
    int64_t per_row = PER_ROW + PER_VECTOR * ceil_div(last_extent(node), epilogue->kernels->lanes);
    return (Cost){CYCLE * (double)(rows_of(box) * per_row) + tail_seconds(epilogue, box), workspace.bytes};
}

static void fill_run(const Job *job, const Runs *runs) {
    Matrix in[NORM_GAMMA + 1] = {0};
    for (int i = 0; i < job->node->n_core; i++) in[i] = rows_in(&job->in[i], runs);
    const Epilogue *epilogue = state_of(job->node);
    epilogue->kernels->norm_gradient(&(NormGradient){rows_in(job->out, runs), in[NORM_DY], in[NORM_X], in[NORM_CENTRE],
                                                     in[NORM_SCALE], in[NORM_GAMMA], runs->rows,
                                                     last_extent(job->node)});
}

/* An epilogue follows block by block, while those are in cache. */
static bool run(const Job *job) {
    enum { BLOCK_ELEMENTS = 1 << 14 };
    const Epilogue *epilogue = state_of(job->node);
    Blocks blocks = first_block(job->box, epilogue->tail ? BLOCK_ELEMENTS / last_extent(job->node) : INT64_MAX);
    do {
        Runs runs = first_run(&blocks.block, job->in, job->node->n_in + 1);
        do fill_run(job, &runs);
        while (next_run(&runs));
        run_tail(epilogue, job, &blocks.block, job->scratch);
    } while (next_block(&blocks));
    return true;
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    Epilogue *epilogue = NEW(problem->pool, Epilogue, 1);
    set_offer(proposal, row_grain(problem->node, last_extent(problem->node)), cost, run, epilogue);
    proposal->offer.overwrites = 1U << NORM_DY | 1U << NORM_X;
    proposal->dense_inputs = (1U << problem->node->n_core) - 1;
    return plan_epilogue(problem, false, epilogue);
}

const Solver norm_gradient_solver = {"norm_gradient", PRIM_NORM_GRADIENT, .variants = 1, .propose = propose};

/* Constant weights that all rows share are packed once. Any other right operand is packed a part at a time.
 * Variant 1 skips zeros. */
#include "backend/solvers/sparse.h"

typedef struct {
    Epilogue epilogue;
    Panels panels;
    bool is_packed, is_shared;
} Matmul;

typedef struct {
    float *spare;
    void *registers;
} Scratch;

static Scratch scratch_for(const Matmul *m, Workspace *workspace) {
    float *spare = m->is_packed ? NULL : TAKE(workspace, float, spare_floats(&m->panels));
    return (Scratch){spare, take_registers(&m->epilogue, workspace)};
}

static int64_t rows_per_block(const Matmul *m, const Box *box) {
    enum { ROWS_PER_PACKING = 512 };
    int64_t rows = m->is_packed ? block_rows(&m->panels) : ROWS_PER_PACKING;
    return m->is_shared ? rows : min64(rows, length(box->axis[box->rank - 2]));
}

static Cost cost(const Node *node, const Box *box) {
    const Matmul *m = state_of(node);
    Workspace workspace = {0};
    scratch_for(m, &workspace);
    double seconds = multiply_seconds(node, box, &m->panels, 1) + tail_seconds(&m->epilogue, box);
    double vectors = (double)m->panels.depth * (double)ceil_div(length(columns_of(box)), m->panels.kernels->lanes);
    if (!m->is_packed) seconds += CYCLE * 4 * vectors * (double)ceil_div(rows_of(box), rows_per_block(m, box));
    return (Cost){seconds, workspace.bytes};
}

static bool run(const Job *job) {
    enum { FEWEST_FINISHED = 4096 }; /* elements at a time, for which small matrices are taken together */
    const Matmul *m = state_of(job->node);
    Scratch scratch = scratch_for(m, &(Workspace){job->scratch});
    int64_t rows = rows_per_block(m, job->box);
    Blocks batches = first_block(job->box, max64(rows, FEWEST_FINISHED / length(columns_of(job->box))));
    do {
        Blocks blocks = first_block(&batches.block, rows);
        do
            multiply_block(job, &blocks.block, &m->panels, &m->epilogue, &(LeftOperand){job->in, .taps = 1},
                           scratch.spare);
        while (next_block(&blocks));
        run_tail(&m->epilogue, job, &batches.block, scratch.registers);
    } while (next_block(&batches));
    return true;
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    const Node *node = problem->node, *b = node->in[1];
    const Kernels *kernels = problem->cpu->kernels;
    if (b->dtype != SNUG_F32) return "is not in f32";
    int last = node->shape.rank - 1;
    Matmul *m = NEW(problem->pool, Matmul, 1);
    m->panels = (Panels){kernels,
                         .groups = 1,
                         .taps = 1,
                         .depth = last_extent(node->in[0]),
                         .columns = last_extent(node),
                         .depth_axis = last - 1,
                         .column_axis = last,
                         .width = panel_width(kernels, last_extent(node))};
    m->is_shared = volume(&b->shape) == m->panels.depth * m->panels.columns;
    m->is_packed = m->is_shared && b->constant;
    if (problem->variant) {
        const char *why_not =
            m->is_packed ? offer_sparse_pack(problem, &m->panels, proposal) : "has no constant weights";
        if (why_not) return why_not;
        proposal->dense_inputs = 1;
    } else if (m->is_packed) {
        offer_pack(&m->panels, m->panels.width, proposal);
    }
    set_offer(proposal, row_grain(node, kernels->lanes), cost, run, m);
    const char *why_not = plan_epilogue(problem, true, &m->epilogue);
    proposal->offer.overwrites = overwritable_addend(&m->epilogue);
    return why_not;
}

const Solver matmul_solver = {"gemm", PRIM_MATMUL, .variants = 2, .propose = propose};

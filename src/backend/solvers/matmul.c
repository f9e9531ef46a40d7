/* Constant weights that all rows share are packed once. Any other right operand is packed a part at a time.
 * Variant 1 skips zeros, and `strassen` saves an eighth of the products. */
#include "backend/solvers/sparse.h"
#include "backend/solvers/strassen.h"

typedef struct {
    Epilogue epilogue;
    Panels panels;
    bool is_packed, is_shared;
} Matmul;

typedef struct {
    float *spare, *sums;
    bool *notes;
    void *registers;
} Scratch;

static int64_t rows_per_block(const Matmul *m, const Box *box) {
    enum { ROWS_PER_PACKING = 512 };
    int64_t rows = m->is_packed ? block_rows(&m->panels) : ROWS_PER_PACKING;
    return m->is_shared ? rows : min64(rows, length(box->axis[box->rank - 2]));
}

/* Blocks keep to the grain. */
static Blocks first_rows(const Node *node, const Box *box, int64_t rows) {
    Blocks blocks = first_block(box, rows);
    Span *span = &blocks.block.axis[blocks.axis];
    blocks.step = round_up(blocks.step, node->offer->grain.dim[blocks.axis]);
    span->hi = min64(span->lo + blocks.step, box->axis[blocks.axis].hi);
    return blocks;
}

static Scratch scratch_for(const Node *node, const Box *box, Workspace *workspace) {
    const Matmul *m = state_of(node);
    int64_t rows = min64(rows_per_block(m, box), rows_of(box)), depth = last_extent(node->in[0]);
    int64_t notes = count_notes(&m->panels, rows, depth);
    Scratch scratch = {m->is_packed ? NULL : TAKE(workspace, float, spare_floats(&m->panels))};
    if (notes && depth > depth_per_call(&m->panels)) scratch.sums = TAKE(workspace, float, rows * m->panels.width);
    scratch.notes = notes ? TAKE(workspace, bool, notes) : NULL;
    scratch.registers = take_registers(&m->epilogue, workspace);
    return scratch;
}

static Cost cost(const Node *node, const Box *box) {
    const Matmul *m = state_of(node);
    Workspace workspace = {0};
    scratch_for(node, box, &workspace);
    double share = (double)last_extent(node->in[0]) / (double)m->panels.depth;
    double seconds = multiply_seconds(node, box, &m->panels, share) + tail_seconds(&m->epilogue, box);
    double vectors = (double)m->panels.depth * (double)ceil_div(length(columns_of(box)), m->panels.kernels->lanes);
    if (!m->is_packed) seconds += CYCLE * 4 * vectors * (double)ceil_div(rows_of(box), rows_per_block(m, box));
    return (Cost){seconds, workspace.bytes};
}

static bool run(const Job *job) {
    enum { FEWEST_FINISHED = 4096 }; /* elements at a time, for which small matrices are taken together */
    const Matmul *m = state_of(job->node);
    Scratch scratch = scratch_for(job->node, job->box, &(Workspace){job->scratch});
    int64_t rows = rows_per_block(m, job->box), first = job->node->piece.depth;
    LeftOperand left = {job->in,
                        .taps = 1,
                        .notes = scratch.notes,
                        .sums = scratch.sums,
                        .first_column = job->node->piece.column,
                        .depth = {first, first + last_extent(job->node->in[0])}};
    Blocks batches = first_rows(job->node, job->box, max64(rows, FEWEST_FINISHED / length(columns_of(job->box))));
    do {
        Blocks blocks = first_rows(job->node, &batches.block, rows);
        do multiply_block(job, &blocks.block, &m->panels, &m->epilogue, &left, scratch.spare);
        while (next_block(&blocks));
        run_tail(&m->epilogue, job, &batches.block, scratch.registers);
    } while (next_block(&batches));
    return true;
}

/* Rows are paired along their last long axis. */
static int pair_axis(const Node *node) {
    Box rows = whole_box(&node->shape);
    rows.rank--;
    return innermost_long_axis(&rows);
}

/* Only an epilogue that adds and does nothing else can come before the last of the terms. */
static void allow_pieces(Pool *pool, Offer *offer) {
    Matmul later = *(const Matmul *)offer->state;
    if (!later.is_packed) return;
    offer->depth_cut = depth_per_call(&later.panels);
    if (later.epilogue.tail || later.epilogue.lo > -INFINITY || later.epilogue.hi < INFINITY) return;
    later.epilogue.bias = -1;
    later.epilogue.addend = 2;
    Offer *continuation = pool_copy(pool, offer, 1, sizeof *offer);
    continuation->state = pool_copy(pool, &later, 1, sizeof later);
    continuation->overwrites = overwritable_addend(&later.epilogue);
    offer->continuation = continuation;
}

typedef const char *OfferPack(const Problem *problem, Panels *panels, Proposal *proposal);

/* `offer_own_pack` is that of a special kernel, or NULL. */
static const char *offer_matmul(const Problem *problem, OfferPack *offer_own_pack, Proposal *proposal) {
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
    if (offer_own_pack) {
        const char *why_not = m->is_packed ? offer_own_pack(problem, &m->panels, proposal) : "has no constant weights";
        if (why_not) return why_not;
        proposal->dense_inputs = 1;
    } else if (m->is_packed && suits_strassen(problem, &m->panels)) {
        /* The same pack, so that a shape of few rows shares it with the others. */
        offer_strassen_pack(problem, &m->panels, proposal);
        m->panels.kernel = NULL;
    } else if (m->is_packed) {
        offer_pack(&m->panels, m->panels.width, proposal);
    }
    set_offer(proposal, row_grain(node, kernels->lanes), cost, run, m);
    if (offer_own_pack == offer_strassen_pack) {
        proposal->offer.grain.dim[pair_axis(node)] = 2;
        proposal->offer.grain.dim[last] = m->panels.width;
    }
    const char *why_not = plan_epilogue(problem, true, &m->epilogue);
    proposal->offer.overwrites = overwritable_addend(&m->epilogue);
    allow_pieces(problem->pool, &proposal->offer);
    return why_not;
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    return offer_matmul(problem, problem->variant ? offer_sparse_pack : NULL, proposal);
}

/* Each run of rows is a call, and so is the row that an odd line leaves single. */
static bool has_short_runs(const Node *node) {
    enum { SHORT_RUN = 32 };
    Tensor tensors[MAX_OPERANDS] = {{.strides = node->strides.dim}};
    int count = 1;
    for (int i = 0; i < node->n_in; i++)
        if (i != WEIGHTS && volume(&node->in[i]->shape) > last_extent(node->in[i]))
            tensors[count++] = (Tensor){.strides = node->in[i]->strides.dim};
    Box all = whole_box(&node->shape);
    int64_t line = node->shape.dim[pair_axis(node)];
    return (line % 2 ? line : first_run(&all, tensors, count).rows) < min64(SHORT_RUN, rows_of(&all));
}

static const char *propose_strassen(const Problem *problem, Proposal *proposal) {
    enum { FEWEST_ROWS = 4 }; /* two pairs, below which matching them costs more than it saves */
    const Node *node = problem->node;
    if (volume(&node->shape) / FEWEST_ROWS < last_extent(node)) return "has too few rows";
    if (has_short_runs(node)) return "has its rows in short runs";
    return offer_matmul(problem, offer_strassen_pack, proposal);
}

const Solver matmul_solver = {"gemm", PRIM_MATMUL, .variants = 2, .propose = propose};
const Solver strassen_solver = {"strassen", PRIM_MATMUL, .variants = 1, .propose = propose_strassen};

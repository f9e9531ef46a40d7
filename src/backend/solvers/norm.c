/* Row normalisations. */
#include "backend/elementwise.h"
#include "backend/walk.h"

enum { BLOCK_ELEMENTS = 4096, SHORTEST_ROW = 16 };

static int64_t rows_per_block(const Node *node) {
    return max64(BLOCK_ELEMENTS / max64(last_extent(node), SHORTEST_ROW), 1);
}

typedef struct {
    void *registers;
    float *rows; /* on their way through the epilogue, or NULL if it runs in place */
    int64_t pitch;
} Scratch;

/* In place, a load from a ragged row would wait for the store to the row before. */
static Scratch scratch_for(const Node *node, Workspace *workspace) {
    const Epilogue *epilogue = state_of(node);
    Scratch scratch = {take_registers(epilogue, workspace),
                       .pitch = round_up(last_extent(node), epilogue->kernels->lanes)};
    bool is_ragged = scratch.pitch != last_extent(node) && rows_per_block(node) > 1;
    if (dtypes[node->dtype].bits < 32 || (epilogue->tail && is_ragged))
        scratch.rows = TAKE(workspace, float, rows_per_block(node) * scratch.pitch);
    return scratch;
}

static Cost cost(const Node *node, const Box *box) {
    enum { PER_ROW = 80, PER_VECTOR = 4, PER_EXPONENTIAL = 6 };
    const Epilogue *epilogue = state_of(node);
    Workspace workspace = {0};
    scratch_for(node, &workspace);
    int64_t vectors = ceil_div(last_extent(node), epilogue->kernels->lanes);
    int64_t per_row = PER_ROW + vectors * (PER_VECTOR + (node->norm.kind <= NORM_LOG_SOFTMAX ? PER_EXPONENTIAL : 0));
    return (Cost){CYCLE * (double)(rows_of(box) * per_row) + tail_seconds(epilogue, box), workspace.bytes};
}

static void normalise(const Kernels *kernels, const Node *node, const Matrix *to, const Matrix *from, int64_t rows) {
    NormKind kind = node->norm.kind;
    if (kind == NORM_LAYER || kind == NORM_RMS) {
        kernels->standardise(to, from, rows, last_extent(node), kind == NORM_LAYER, node->norm.epsilon);
        return;
    }
    for (int64_t row = 0; row < rows; row++) {
        float *x = (float *)from->data + row * from->row_stride, *y = (float *)to->data + row * to->row_stride;
        if (gives_zeros(node->norm.guard, kernels->softmax(x, y, last_extent(node), kind == NORM_LOG_SOFTMAX)))
            memset(y, 0, last_extent(node) * sizeof *y);
    }
}

static bool run(const Job *job) {
    const Epilogue *epilogue = state_of(job->node);
    Scratch scratch = scratch_for(job->node, &(Workspace){job->scratch});
    Blocks blocks = first_block(job->box, rows_per_block(job->node));
    do {
        int64_t strides[MAX_RANK];
        Tensor out =
            scratch.rows ? lay_out_box(&blocks.block, scratch.rows, SNUG_F32, scratch.pitch, strides) : *job->out;
        Runs runs = first_run(&blocks.block, (Tensor[]){*job->in, out}, 2);
        do {
            normalise(epilogue->kernels, job->node,
                      &(Matrix){floats_at(&out, offset_at(&out, &runs.at)), out.strides[runs.axis]},
                      &(Matrix){floats_at(job->in, offset_at(job->in, &runs.at)), job->in->strides[runs.axis]},
                      runs.rows);
        } while (next_run(&runs));
        if (scratch.rows)
            run_tail_from(epilogue, job, &out, &blocks.block, scratch.registers);
        else
            run_tail(epilogue, job, &blocks.block, scratch.registers);
    } while (next_block(&blocks));
    return true;
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    if (problem->node->in[0]->dtype != SNUG_F32) return "is not in f32";
    Epilogue *epilogue = NEW(problem->pool, Epilogue, 1);
    set_offer(proposal, row_grain(problem->node, last_extent(problem->node)), cost, run, epilogue);
    proposal->offer.overwrites = proposal->dense_inputs = 1;
    return plan_epilogue(problem, false, epilogue);
}

const Solver norm_solver = {"norm", PRIM_NORM, .variants = 1, .propose = propose};

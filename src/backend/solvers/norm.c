/* Row normalisations. */
#include "backend/elementwise.h"
#include "backend/walk.h"

enum { BLOCK_ELEMENTS = 4096, SHORTEST_ROW = 16 };

static int64_t rows_per_block(const Node *node) {
    return max64(BLOCK_ELEMENTS / max64(last_extent(node), SHORTEST_ROW), 1);
}

/* The kernel does the start of an epilogue: a scale and a shift for each column, and a rounding to the type of x. */
typedef struct {
    Epilogue epilogue;
    int gamma, beta; /* inputs, or -1 */
} Norm;

static bool is_softmax(const Node *node) { return node->norm.kind <= NORM_LOG_SOFTMAX; }

typedef struct {
    void *registers;
    float *rows; /* on their way to the result, or NULL if they are made there */
    int64_t pitch;
} Scratch;

/* In place, a load from a ragged row would wait for the store to the row before. */
static Scratch scratch_for(const Node *node, Workspace *workspace) {
    const Epilogue *epilogue = &((const Norm *)state_of(node))->epilogue;
    Scratch scratch = {take_registers(epilogue, workspace),
                       .pitch = round_up(last_extent(node), epilogue->kernels->lanes)};
    bool is_ragged = scratch.pitch != last_extent(node) && rows_per_block(node) > 1;
    bool is_narrow = dtypes[node->dtype].bits < 32;
    if (epilogue->tail ? is_narrow || is_ragged : is_narrow && is_softmax(node))
        scratch.rows = TAKE(workspace, float, rows_per_block(node) * scratch.pitch);
    return scratch;
}

static Cost cost(const Node *node, const Box *box) {
    enum { PER_ROW = 80, PER_VECTOR = 4, PER_EXPONENTIAL = 6 };
    const Epilogue *epilogue = &((const Norm *)state_of(node))->epilogue;
    Workspace workspace = {0};
    scratch_for(node, &workspace);
    int64_t vectors = ceil_div(last_extent(node), epilogue->kernels->lanes);
    int64_t per_row = PER_ROW + vectors * (PER_VECTOR + (is_softmax(node) ? PER_EXPONENTIAL : 0));
    return (Cost){CYCLE * (double)(rows_of(box) * per_row) + tail_seconds(epilogue, box), workspace.bytes};
}

static const float *parameter(const Job *job, int input) {
    return input < 0 ? NULL : floats_at(&job->in[input], job->in[input].offset);
}

static void normalise(const Job *job, const Tensor *out, const Tensor *room, const Runs *runs) {
    const Node *node = job->node;
    const Norm *norm = state_of(node);
    float largest[BLOCK_ELEMENTS / SHORTEST_ROW];
    Normalising n = {rows_in(job->in, runs),
                     rows_in(out, runs),
                     runs->rows,
                     last_extent(node),
                     .centres = node->norm.kind == NORM_LAYER,
                     .epsilon = node->norm.epsilon,
                     .gamma = parameter(job, norm->gamma),
                     .beta = parameter(job, norm->beta),
                     .is_logarithm = node->norm.kind == NORM_LOG_SOFTMAX,
                     .room = rows_in(room, runs),
                     .largest = largest};
    (is_softmax(node) ? norm->epilogue.kernels->softmax : norm->epilogue.kernels->standardise)(&n);
    for (int64_t row = 0; is_softmax(node) && row < n.rows; row++)
        if (gives_zeros(node->norm.guard, largest[row]))
            memset((char *)n.y.data + row * n.y.row_stride * (dtypes[out->dtype].bits / 8), 0,
                   bytes_of(out->dtype, n.count));
}

static bool run(const Job *job) {
    const Epilogue *epilogue = &((const Norm *)state_of(job->node))->epilogue;
    Scratch scratch = scratch_for(job->node, &(Workspace){job->scratch});
    Blocks blocks = first_block(job->box, rows_per_block(job->node));
    do {
        int64_t strides[MAX_RANK];
        Tensor room =
            scratch.rows ? lay_out_box(&blocks.block, scratch.rows, SNUG_F32, scratch.pitch, strides) : *job->out;
        room.dtype = SNUG_F32;
        Tensor out = epilogue->tail ? room : *job->out;
        Runs runs = first_run(&blocks.block, (Tensor[]){*job->in, out, room}, 3);
        do normalise(job, &out, &room, &runs);
        while (next_run(&runs));
        if (epilogue->tail) run_tail_from(epilogue, job, &room, &blocks.block, scratch.registers);
    } while (next_block(&blocks));
    return true;
}

/* If the next thing to be done is an `op` with a value for each column, goes past it and returns that input. */
static int take_parameter(const Node *node, Opcode op, int *done) {
    const Instr *instr = sole_reader(&node->expr, *done);
    if (!instr || instr->op != op || is_softmax(node)) return -1;
    const Instr *operand = &node->expr.instrs[instr->arg[instr->arg[0] == *done]];
    if (operand->op != OP_LOAD) return -1;
    const Node *x = node->in[operand->imm.i];
    if (volume(&x->shape) != last_extent(node) || last_extent(x) != last_extent(node) || !has_dense_rows(x)) return -1;
    *done = (int)(instr - node->expr.instrs);
    return (int)operand->imm.i;
}

static void shorten_epilogue(const Problem *problem, Norm *norm) {
    const Node *node = problem->node;
    const Instr *last = &node->expr.instrs[node->expr.count - 1];
    int done = 0;
    while (node->expr.instrs[done].op != OP_RESULT) done++;
    norm->gamma = take_parameter(node, OP_MUL, &done);
    norm->beta = take_parameter(node, OP_ADD, &done);
    bool only_rounds = last->op == OP_CAST && last->arg[0] == done && last->dtype == node->in[0]->dtype;
    norm->epilogue.cycles = 0;
    norm->epilogue.tail =
        only_rounds || done == node->expr.count - 1 ? NULL : compile_map(problem, done, &norm->epilogue.cycles);
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    Dtype dtype = problem->node->in[0]->dtype;
    if (dtype != SNUG_F32 && !is_half_float(dtype)) return "is not in f32, f16 or bf16";
    Norm *norm = NEW(problem->pool, Norm, 1);
    norm->gamma = norm->beta = -1;
    set_offer(proposal, row_grain(problem->node, last_extent(problem->node)), cost, run, norm);
    proposal->offer.overwrites = proposal->dense_inputs = 1;
    const char *why_not = plan_epilogue(problem, false, &norm->epilogue);
    if (norm->epilogue.tail) shorten_epilogue(problem, norm);
    return why_not;
}

const Solver norm_solver = {"norm", PRIM_NORM, .variants = 1, .propose = propose};

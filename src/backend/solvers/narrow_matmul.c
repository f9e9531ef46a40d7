/* A matmul whose weights are 16, 8 or 4 bits wide. A part of a panel at a time is widened into the first-level cache.
 * Constant weights are packed into panels of their own type; others are read where they lie. That also suits a
 * large f32 matrix that changes and has few rows to multiply. */
#include "backend/solvers/narrow_panels.h"
#include "backend/walk.h"

enum { ROWS_PER_WIDENING = 512, FEW_ROWS = 16 };

typedef struct {
    Epilogue epilogue;
    Dtype dtype;
    int64_t depth, columns, depth_step, width;
    int64_t panel_floats; /* 0 if the weights are not packed */
    bool goes_across;     /* along a few rows of the weights at a time, which is how they lie in memory */
} Narrow;

static bool run_pack(const Job *job) {
    const Narrow *s = state_of(job->node);
    const int64_t *strides = job->in->strides + job->node->in[0]->shape.rank - 2;
    for (int64_t i = job->box->axis[0].lo; i < job->box->axis[0].hi; i++) {
        uint8_t *panel = (uint8_t *)floats_at(job->out, job->out->offset + i * s->panel_floats);
        memset(panel, 0, s->panel_floats * sizeof(float));
        for (int64_t k = 0, column = i * s->width; k < s->depth; k++)
            pack_narrow_row(s->dtype, panel + bytes_of(s->dtype, k * s->width), job->in->data,
                            job->in->offset + k * strides[0] + column * strides[1], strides[1],
                            min64(s->width, s->columns - column));
    }
    return true;
}

typedef struct {
    float *panel;
    void *registers;
} Scratch;

static Scratch scratch_for(const Narrow *s, Workspace *workspace) {
    float *panel = TAKE(workspace, float, s->depth_step * s->width);
    return (Scratch){panel, take_registers(&s->epilogue, workspace)};
}

static Cost cost(const Node *node, const Box *box) {
    const Narrow *s = state_of(node);
    const Kernels *kernels = s->epilogue.kernels;
    Workspace workspace = {0};
    scratch_for(s, &workspace);
    int64_t columns = length(columns_of(box)), blocks = ceil_div(rows_of(box), ROWS_PER_WIDENING);
    double widening = 2 * (double)(s->depth * ceil_div(columns, kernels->lanes) * blocks);
    double multiplying = gemm_cycles(kernels, rows_of(box), columns, s->width, s->depth_step) *
                         (double)ceil_div(s->depth, s->depth_step);
    return (Cost){CYCLE * (widening + multiplying) + tail_seconds(&s->epilogue, box), workspace.bytes};
}

static void locate_part(const Job *job, NarrowPart *part) {
    const Narrow *s = state_of(job->node);
    const Tensor *w = &job->in[WEIGHTS];
    const char *base = w->data;
    int64_t first = w->offset + part->row * part->row_stride + part->column;
    if (s->panel_floats) {
        base = (const char *)floats_at(w, w->offset + part->column / s->width * s->panel_floats);
        first = part->row * s->width;
    }
    part->weights = base + first * dtypes[s->dtype].bits / 8;
    part->rows = min64(s->depth_step, s->depth - part->row);
    part->columns = min64(s->width, s->columns - part->column);
}

/* What all the parts have in common. */
static NarrowPart describe_parts(const Job *job, float *panel) {
    enum { ALONG_A_ROW = 256 }; /* bytes to fetch ahead */
    const Narrow *s = state_of(job->node);
    int last = job->box->rank - 1;
    NarrowPart part = {
        .dtype = s->dtype, .panel = panel, .width = s->width, .block_rows = s->depth, .block_columns = s->columns};
    part.row_stride = s->panel_floats ? s->width : job->in[WEIGHTS].strides[last - 1];
    part.ahead = s->goes_across ? ALONG_A_ROW : bytes_of(s->dtype, s->depth_step * part.row_stride);
    if (job->node->n_core == SCALES) return part;
    part.scales = floats_at(&job->in[SCALES], job->in[SCALES].offset);
    part.zeros = floats_at(&job->in[ZEROS], job->in[ZEROS].offset);
    part.parameter_stride = last_extent(job->node->in[SCALES]);
    part.block_rows /= job->node->in[SCALES]->shape.dim[last - 1];
    part.block_columns /= part.parameter_stride;
    return part;
}

static void multiply_part(const Job *job, Runs *runs, NarrowPart *part, Gemm *gemm) {
    const Narrow *s = state_of(job->node);
    int64_t *column = &runs->at.dim[runs->at.rank - 1];
    locate_part(job, part);
    /* Copying f32 would only keep the loads from following each other. */
    bool lies_ready = s->dtype == SNUG_F32 && part->columns == s->width;
    if (!lies_ready) s->epilogue.kernels->widen_weights(part);
    gemm->b = lies_ready ? part->weights : part->panel;
    gemm->b_step = lies_ready ? part->row_stride : s->width;
    gemm->n = part->columns;
    gemm->depth = part->rows;
    do {
        *column = part->row;
        gemm->a = floats_at(job->in, offset_at(job->in, &runs->at));
        *column = part->column;
        gemm->c = floats_at(job->out, offset_at(job->out, &runs->at));
        gemm->finish =
            part->row ? (Finish){NULL, gemm->c, gemm->c_row} : finish_at(&s->epilogue, job, &runs->at, runs->axis);
        bool is_last = part->row + part->rows == s->depth;
        gemm->finish.lo = is_last ? s->epilogue.lo : -INFINITY;
        gemm->finish.hi = is_last ? s->epilogue.hi : INFINITY;
        s->epilogue.kernels->gemm(gemm);
    } while (next_run(runs));
}

static void fill_block(const Job *job, const Box *block, float *panel) {
    const Narrow *s = state_of(job->node);
    Tensor stepped[] = {*job->out, *job->in, s->epilogue.addend < 0 ? *job->out : job->in[s->epilogue.addend]};
    Runs runs = first_long_run(block, stepped, COUNT(stepped));
    NarrowPart part = describe_parts(job, panel);
    Gemm gemm = {.m = runs.rows,
                 .taps = 1,
                 .a_row = job->in->strides[runs.axis],
                 .a_step = job->in->strides[block->rank - 1],
                 .c_row = job->out->strides[runs.axis]};
    Span all = columns_of(block);
    for (int64_t lo = all.lo, step = s->goes_across ? length(all) : s->width; lo < all.hi; lo += step)
        for (part.row = 0; part.row < s->depth; part.row += s->depth_step)
            for (part.column = lo; part.column < min64(lo + step, all.hi); part.column += s->width)
                multiply_part(job, &runs, &part, &gemm);
}

static bool run(const Job *job) {
    const Narrow *s = state_of(job->node);
    Scratch scratch = scratch_for(s, &(Workspace){job->scratch});
    Blocks blocks = first_block(job->box, ROWS_PER_WIDENING);
    do {
        fill_block(job, &blocks.block, scratch.panel);
        run_tail(&s->epilogue, job, &blocks.block, scratch.registers);
    } while (next_block(&blocks));
    return true;
}

static Cost pack_cost(const Node *node, const Box *box) {
    (void)node;
    return (Cost){CYCLE * 4 * (double)box_volume(box)};
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    enum { DEPTH_ACROSS = 32, DEPTH_DOWN = 96 };
    const Node *node = problem->node, *w = node->in[WEIGHTS];
    int64_t matrix = last_extent(node->in[0]) * last_extent(node);
    bool goes_across = !w->constant && volume(&node->shape) <= FEW_ROWS * last_extent(node);
    bool streams = w->dtype == SNUG_F32 && goes_across && volume(&w->shape) == matrix && has_dense_rows(w) &&
                   node_bytes(w) > problem->cpu->machine.private_cache;
    if (!has_narrow_weights(node) && !streams) return "has weights that are neither narrow nor streamed";
    Narrow *s = NEW(problem->pool, Narrow, 1);
    *s = (Narrow){.dtype = w->dtype, .depth = last_extent(node->in[0]), .columns = last_extent(node)};
    s->width = panel_width(problem->cpu->kernels, s->columns);
    s->goes_across = goes_across;
    s->depth_step = min64(s->goes_across ? DEPTH_ACROSS : DEPTH_DOWN, s->depth);
    set_offer(proposal, row_grain(node, s->width), cost, run, s);
    if (w->constant) {
        s->panel_floats = ceil_div(bytes_of(s->dtype, s->depth * s->width), sizeof(float));
        proposal->packed = SHAPE(ceil_div(s->columns, s->width), s->panel_floats);
        proposal->packed_channels = s->width;
        proposal->pack =
            (Offer){"pack", .grain = SHAPE(1, s->panel_floats), .cost = pack_cost, .run = run_pack, .state = s};
    }
    proposal->dense_inputs = w->constant ? 0 : 1 << WEIGHTS;
    const char *why_not = plan_epilogue(problem, true, &s->epilogue);
    proposal->offer.overwrites = overwritable_addend(&s->epilogue);
    return why_not;
}

const Solver narrow_matmul_solver = {"narrow_gemm", PRIM_MATMUL, .variants = 1, .propose = propose};

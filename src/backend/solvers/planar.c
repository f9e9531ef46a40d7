/* A 1x1 convolution from channels first to channels first is the weights times a matrix of [channel][pixel]. So vectors
 * run along the pixels, and nothing is transposed. */
#include "backend/solvers/geometry.h"

typedef struct {
    Epilogue epilogue;
    Panels weights; /* one panel, which is [result channel][depth] */
    Panels pixels;  /* packed on the way */
} Planar;

typedef struct {
    float *spare;
    void *registers;
} Scratch;

static Scratch scratch_for(const Planar *s, Workspace *workspace) {
    float *spare = TAKE(workspace, float, spare_floats(&s->pixels));
    return (Scratch){spare, take_registers(&s->epilogue, workspace)};
}

/* A block lies in one image, where its pixels follow each other. */
static Blocks first_pixels(const Box *box) {
    enum { BLOCK_PIXELS = 2048 };
    return first_block(box, min64(BLOCK_PIXELS, rows_of(box) / length(box->axis[BATCH])));
}

static Cost cost(const Node *node, const Box *box) {
    enum { CYCLES_TO_PACK = 4 };
    const Planar *s = state_of(node);
    const Panels *p = &s->pixels;
    Workspace workspace = {0};
    scratch_for(s, &workspace);
    Box block = first_pixels(box).block;
    int64_t pixels = rows_of(&block);
    double cycles = gemm_cycles(p->kernels, length(columns_of(box)), pixels, p->width, p->depth) +
                    (double)(CYCLES_TO_PACK * p->depth * ceil_div(pixels, p->kernels->lanes));
    return (Cost){CYCLE * cycles * (double)rows_of(box) / (double)pixels + tail_seconds(&s->epilogue, box),
                  workspace.bytes};
}

/* Fills the block by a matmul's job for each line of pixels that follow each other. */
static void multiply_lines(const Planar *s, const Job *job, const Box *block, float *spare) {
    const Tensor *x = job->in, *y = job->out;
    int last = block->rank - 1;
    Runs lines = first_run(block, (Tensor[]){*x, *y}, 2);
    Box product = {2, {columns_of(block), {0, lines.rows}}};
    Tensor weights = {job->in[1].data, job->in[1].offset, (int64_t[]){s->pixels.depth, 1}};
    do {
        Shape at = lines.at;
        at.dim[last] = 0;
        Tensor matrices[] = {weights,
                             {x->data, offset_at(x, &at), (int64_t[]){x->strides[last], x->strides[lines.axis]}},
                             {y->data, offset_at(y, &at), (int64_t[]){y->strides[last], 1}}};
        multiply_block(&(Job){job->node, &product, matrices, &matrices[2]}, &product, &s->pixels, &s->epilogue,
                       &(LeftOperand){&weights, .taps = 1}, spare);
    } while (next_run(&lines));
}

static bool run(const Job *job) {
    const Planar *s = state_of(job->node);
    Scratch scratch = scratch_for(s, &(Workspace){job->scratch});
    Blocks blocks = first_pixels(job->box);
    do {
        multiply_lines(s, job, &blocks.block, scratch.spare);
        run_tail(&s->epilogue, job, &blocks.block, scratch.registers);
    } while (next_block(&blocks));
    return true;
}

/* Whether each channel of an image is dense. */
static bool has_planes(const Node *x) {
    int spatial = x->shape.rank - 2;
    Shape plane = shape_from(spatial, x->shape.dim + 1), strides = shape_from(spatial, x->strides.dim + 1);
    return is_dense(&plane, &strides);
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    const Node *node = problem->node;
    Geometry geometry;
    const char *why_not = find_geometry(problem, &geometry);
    if (why_not) return why_not;
    if (node->conv.groups > 1 || !is_pointwise(node, node->conv.taps)) return "is not a plain 1x1 convolution";
    if (has_dense_rows(node) || !has_planes(node) || !has_planes(node->in[0]))
        return "is not channels first on both sides";
    const Panels *p = &geometry.panels;
    int64_t pixels = volume(&node->shape) / node->shape.dim[BATCH] / p->columns;
    Planar *s = NEW(problem->pool, Planar, 1);
    s->weights = (Panels){p->kernels, 1, 1, p->columns, p->depth, p->column_axis, p->depth_axis};
    s->pixels = (Panels){p->kernels, 1, 1, p->depth, pixels, 0, 1, .width = panel_width(p->kernels, pixels)};
    offer_pack(&s->weights, p->depth, proposal);
    proposal->packed_channels = 0;
    /* Boxes have whole lines, unless one line is all there is. */
    Shape grain = row_grain(node, 1);
    int across = grain.rank - 2;
    while (across > 1 && node->shape.dim[across] == 1) across--;
    grain.dim[across] = node->shape.dim[across] < pixels ? node->shape.dim[across] : s->pixels.width;
    set_offer(proposal, grain, cost, run, s);
    proposal->takes_any_result = true;
    return plan_epilogue(problem, false, &s->epilogue);
}

const Solver planar_solver = {"planar", PRIM_CONV, .variants = 1, .propose = propose};

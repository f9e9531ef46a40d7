/* Groups too small to fill a vector, depthwise ones included, in all three directions. A vector holds several groups,
 * and each of its lanes picks its own group's input channels out of another. */
#include "backend/solvers/weight_gradient.h"

/* `depth` and `columns` count the channels of a group that are read and written. */
static const char *check_groups(const Problem *problem, int64_t depth, int64_t columns) {
    if (problem->node->conv.groups == 1) return "is not grouped";
    return 2 * max64(depth, columns) > problem->cpu->kernels->lanes ? "has groups of over half a vector" : NULL;
}

static int64_t groups_per_vector(const Kernels *kernels, int64_t depth, int64_t columns) {
    return kernels->lanes / max64(depth, columns);
}

/* ---- Forward and backward data ---- */

enum { BLOCK_PIXELS = 64 };

typedef struct {
    Epilogue epilogue;
    Geometry geometry;
    int64_t groups, width; /* of a vector; its columns */
} SmallGroup;

/* A panel is one vector's [tap][depth][lane]. */
static bool run_pack(const Job *job) {
    const SmallGroup *s = state_of(job->node);
    const Panels *p = &s->geometry.panels;
    const Node *source = job->node->in[0];
    const int64_t *strides = job->in->strides;
    int64_t lanes = p->kernels->lanes, group_stride = last_extent(source) / p->groups * strides[source->shape.rank - 1];
    for (int64_t panel = job->box->axis[0].lo; panel < job->box->axis[0].hi; panel++) {
        float *to = floats_at(job->out, job->out->offset + panel * p->size);
        memset(to, 0, p->size * sizeof *to);
        for (int64_t row = 0; row < p->taps * p->depth; row++, to += lanes) {
            int64_t offset = tap_offset(p, source, job->in, row / p->depth) + row % p->depth * strides[p->depth_axis] +
                             panel * s->groups * group_stride;
            p->kernels->copy(
                &(Matrix){to, p->columns, 1},
                &(Matrix){floats_at(job->in, job->in->offset + offset), group_stride, strides[p->column_axis]},
                min64(s->groups, p->groups - panel * s->groups), p->columns);
        }
    }
    return true;
}

typedef struct {
    const float **rows;
    void *registers;
} Scratch;

static Scratch scratch_for(const SmallGroup *s, Workspace *workspace) {
    const float **rows = TAKE(workspace, const float *, s->geometry.panels.taps *BLOCK_PIXELS);
    return (Scratch){rows, take_registers(&s->epilogue, workspace)};
}

static Cost cost(const Node *node, const Box *box) {
    const SmallGroup *s = state_of(node);
    const Panels *p = &s->geometry.panels;
    Workspace workspace = {0};
    scratch_for(s, &workspace);
    double taps = (double)p->taps / (double)s->geometry.n_classes,
           vectors = (double)ceil_div(length(columns_of(box)), s->width);
    double per_pixel = 2 * taps + vectors * (3 + taps * (0.8 + 0.6 * (double)p->depth));
    return (Cost){CYCLE * per_pixel * (double)rows_of(box) + tail_seconds(&s->epilogue, box), workspace.bytes};
}

static void fill_block(const SmallGroup *s, const Job *job, const PixelClass *class, const Box *block,
                       const float **rows) {
    const Panels *p = &s->geometry.panels;
    Span columns = columns_of(block);
    const float *panel = floats_at(&job->in[1], job->in[1].offset + columns.lo / s->width * p->size);
    GroupGemm gemm = {{.n = length(columns),
                       .taps = class->n_taps,
                       .depth = p->depth,
                       .rows = rows,
                       .a_tap = rows_of(block),
                       .a_row = columns.lo / p->columns * p->depth,
                       .b = panel + class->first_tap * p->depth * p->kernels->lanes,
                       .b_step = p->size},
                      p->columns,
                      s->groups};
    Runs runs =
        first_run(block, (Tensor[]){*job->out, s->epilogue.addend < 0 ? *job->out : job->in[s->epilogue.addend]}, 2);
    do {
        gemm.gemm.m = runs.rows;
        gemm.gemm.c = floats_at(job->out, offset_at(job->out, &runs.at));
        gemm.gemm.c_row = job->out->strides[runs.axis];
        gemm.gemm.finish = finish_at(&s->epilogue, job, &runs.at, runs.axis);
        p->kernels->group_gemm(&gemm);
        gemm.gemm.rows += runs.rows;
    } while (next_run(&runs));
}

static void fill_class(const Job *job, const PixelClass *class) {
    const SmallGroup *s = state_of(job->node);
    Scratch scratch = scratch_for(s, &(Workspace){job->scratch});
    Windows windows = class_windows(&s->geometry, class);
    Blocks blocks = first_block(job->box, BLOCK_PIXELS);
    do {
        point_block(&windows, job->in, s->geometry.zeros, &blocks.block, scratch.rows);
        fill_block(s, job, class, &blocks.block, scratch.rows);
        run_tail(&s->epilogue, job, &blocks.block, scratch.registers);
    } while (next_block(&blocks));
}

static bool run(const Job *job) {
    const SmallGroup *s = state_of(job->node);
    return fill_classes_in_bands(&s->geometry, job, fill_class);
}

/* ---- Backward weights: what has to be staged is taken a few vectors of channels at a time ---- */

enum { STAGED_VECTORS = 8, GRADIENT_PIXELS = 128, GRADIENT_FLOATS = 32 << 10, MOST_STAGED_PIXELS = 1 << 14 };

typedef struct {
    const float **rows;
    float *x, *dy;
} GradientScratch;

static int64_t vector_columns(const WeightGradient *s) { return s->method.grain.dim[FILTER_OUT]; }

static int64_t columns_per_pass(const WeightGradient *s) {
    return s->stages_x ? STAGED_VECTORS * vector_columns(s) : s->filter.dim[FILTER_OUT];
}

static Blocks first_pixels(const WeightGradient *s, const Box *pixels) {
    return first_block(pixels, clamp64(GRADIENT_FLOATS / columns_per_pass(s), GRADIENT_PIXELS / 2, GRADIENT_PIXELS));
}

static GradientScratch gradient_scratch(const WeightGradient *s, const Box *pixels, Workspace *workspace) {
    Box block = first_pixels(s, pixels).block;
    int64_t lanes = s->windows.kernels->lanes;
    GradientScratch scratch = {TAKE(workspace, const float *, taps_in(s) * rows_of(&block))};
    scratch.x = TAKE(workspace, float, s->stages_x ? most_read(&s->windows, &block) * STAGED_VECTORS *lanes : 0);
    scratch.dy = TAKE(workspace, float, rows_of(&block) * lanes);
    return scratch;
}

static Cost gradient_cost(const WeightGradient *s, const Box *filter, const Box *pixels) {
    Workspace workspace = {0};
    gradient_scratch(s, pixels, &workspace);
    int64_t columns = length(columns_of(filter));
    double per_pixel = (double)(2 * taps_in(s) * ceil_div(columns, columns_per_pass(s))) +
                       (double)ceil_div(columns, vector_columns(s)) * (4 + 1.2 * (double)rows_of(filter));
    return (Cost){CYCLE * per_pixel * (double)rows_of(pixels), workspace.bytes};
}

/* A block of pixels on its way through some columns. */
typedef struct {
    const WeightGradient *s;
    const Summation *summation;
    GradientScratch scratch;
    Box block;
    bool adds;
    Lookahead lookahead;
} Pass;

/* Points the GEMM at one vector of dy, which is staged unless its pixels are evenly spaced f32. */
static void find_gradients(const Pass *pass, Span columns, Gemm *gemm) {
    const Tensor *dy = &pass->summation->dy;
    Box box = pass->block;
    box.axis[CHANNEL] = columns;
    Runs runs = first_run(&box, dy, 1);
    bool stages = pass->s->stages_dy || runs.rows < gemm->m;
    int64_t strides[IMAGE_RANK];
    if (stages) stage_box(pass->s->windows.kernels, dy, &box, pass->scratch.dy, length(columns), strides);
    gemm->b = stages ? pass->scratch.dy : floats_at(dy, offset_at(dy, &runs.at));
    gemm->b_step = stages ? length(columns) : dy->strides[runs.axis];
}

static void sum_groups(Pass *pass, Span out) {
    const WeightGradient *s = pass->s;
    const Kernels *kernels = s->windows.kernels;
    const Tensor *dw = &pass->summation->dw;
    int64_t depth = s->filter.dim[FILTER_IN], pixels = rows_of(&pass->block), strides[IMAGE_RANK];
    Span in = {out.lo / s->group_columns * depth, out.hi / s->group_columns * depth};
    Box read = read_box(&s->windows, &pass->block, in);
    Tensor x = pass->summation->x;
    if (s->stages_x) x = stage_box(kernels, &x, &read, pass->scratch.x, length(in), strides);
    x.offset += in.lo;
    point_block(&s->windows, &x, s->method.state, &pass->block, pass->scratch.rows);
    Runs terms = first_run(&pass->summation->filter, dw, 1);
    GroupGemm g = {
        {.m = pixels, .depth = depth, .rows = pass->scratch.rows, .a_tap = pixels, .c_row = dw->strides[terms.axis]},
        s->group_columns,
        vector_columns(s) / s->group_columns};
    for (int64_t column = out.lo; column < out.hi; column += g.gemm.n, g.gemm.a_row += g.groups * depth) {
        g.gemm.n = min64(vector_columns(s), out.hi - column);
        g.gemm.upcoming_bytes = 0;
        take_portion(&pass->lookahead, &g.gemm);
        find_gradients(pass, (Span){column, column + g.gemm.n}, &g.gemm);
        for (int64_t first = 0, more = true; more; more = next_run(&terms), first += terms.rows) {
            terms.at.dim[FILTER_OUT] = column;
            g.gemm.c = floats_at(dw, offset_at(dw, &terms.at));
            g.gemm.finish.addend = pass->adds ? g.gemm.c : NULL;
            kernels->group_gradient(&g, first, terms.rows);
        }
    }
}

static void sum(const WeightGradient *s, const Summation *summation) {
    Span all = columns_of(&summation->filter);
    Blocks blocks = first_pixels(s, &summation->pixels);
    Pass pass = {s, summation, gradient_scratch(s, &summation->pixels, &(Workspace){summation->scratch})};
    for (bool more = true; more; pass.adds = true) {
        pass.block = blocks.block;
        more = next_block(&blocks);
        pass.lookahead = look_ahead(s, summation, blocks.block, !more, ceil_div(length(all), vector_columns(s)));
        for (int64_t lo = all.lo; lo < all.hi; lo += columns_per_pass(s))
            sum_groups(&pass, (Span){lo, min64(lo + columns_per_pass(s), all.hi)});
    }
}

static const char *propose_gradient(const Problem *problem, Proposal *proposal) {
    WeightGradient *s = NEW(problem->pool, WeightGradient, 1);
    const char *why_not = describe_gradient(problem, s);
    if (why_not || (why_not = check_groups(problem, s->filter.dim[FILTER_IN], s->group_columns))) return why_not;
    if (s->is_integer) return "is not in f32";
    Box all = whole_box(&s->pixels), block = first_block(&all, GRADIENT_PIXELS).block;
    if (s->stages_x && most_read(&s->windows, &block) > MOST_STAGED_PIXELS) return "has taps too far apart";
    const Kernels *kernels = s->windows.kernels;
    const float *zeros = NEW(problem->pool, float, last_extent(problem->node->in[0]));
    s->method = (GradientMethod){sum, gradient_cost, s->filter, true, zeros};
    s->method.grain.dim[FILTER_OUT] =
        groups_per_vector(kernels, s->filter.dim[FILTER_IN], s->group_columns) * s->group_columns;
    return offer_gradient(problem, s, proposal);
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    if (problem->node->conv.groups == 1) return "is not grouped";
    if (problem->node->conv.direction == CONV_BACKWARD_WEIGHTS) return propose_gradient(problem, proposal);
    SmallGroup *s = NEW(problem->pool, SmallGroup, 1);
    Panels *p = &s->geometry.panels;
    const char *why_not = find_geometry(problem, &s->geometry);
    if (why_not || (why_not = check_groups(problem, p->depth, p->columns))) return why_not;
    s->groups = groups_per_vector(p->kernels, p->depth, p->columns);
    s->width = s->groups * p->columns;
    offer_pack(p, p->kernels->lanes, proposal);
    proposal->packed.dim[0] = ceil_div(p->groups, s->groups);
    proposal->packed_channels = s->width;
    replace_pack(p, p->size, run_pack, s, proposal);
    set_offer(proposal, row_grain(problem->node, s->width), cost, run, s);
    proposal->dense_inputs = 1;
    why_not = plan_epilogue(problem, true, &s->epilogue);
    proposal->offer.overwrites = overwritable_addend(&s->epilogue);
    return why_not;
}

const Solver small_group_solver = {"small_group", PRIM_CONV, .variants = 1, .propose = propose};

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
    return fill_classes(&s->geometry, job, fill_class);
}

/* ---- Backward weights: a few vectors of channels at a time, which bounds what is staged ---- */

enum { BLOCK_VECTORS = 8, GRADIENT_PIXELS = 128, MOST_STAGED_PIXELS = 1 << 14 };

typedef struct {
    const float **rows;
    float *x, *dy;
} GradientScratch;

static int64_t block_groups(const WeightGradient *s) {
    return BLOCK_VECTORS * s->method.grain.dim[FILTER_OUT] / s->group_columns;
}
static int64_t all_taps(const WeightGradient *s) {
    return s->filter.dim[FILTER_DEPTH] * s->filter.dim[FILTER_HEIGHT] * s->filter.dim[FILTER_WIDTH];
}

static GradientScratch gradient_scratch(const WeightGradient *s, const Box *pixels, Workspace *workspace) {
    Box block = first_block(pixels, GRADIENT_PIXELS).block;
    int64_t lanes = s->windows.kernels->lanes;
    GradientScratch scratch = {TAKE(workspace, const float *, all_taps(s) * rows_of(&block))};
    scratch.x = TAKE(workspace, float, s->stages_x ? most_read(&s->windows, &block) * BLOCK_VECTORS *lanes : 0);
    scratch.dy = TAKE(workspace, float, rows_of(&block) * BLOCK_VECTORS * lanes);
    return scratch;
}

static Cost gradient_cost(const WeightGradient *s, const Box *filter, const Box *pixels) {
    Workspace workspace = {0};
    gradient_scratch(s, pixels, &workspace);
    int64_t vectors = ceil_div(length(columns_of(filter)), s->method.grain.dim[FILTER_OUT]);
    double per_pixel = (double)(2 * all_taps(s) * ceil_div(vectors, BLOCK_VECTORS)) +
                       (double)vectors * (4 + 1.2 * (double)rows_of(filter));
    return (Cost){CYCLE * per_pixel * (double)rows_of(pixels), workspace.bytes};
}

static void sum_groups(const WeightGradient *s, const Summation *summation, Box block, Span groups, bool adds) {
    const Kernels *kernels = s->windows.kernels;
    GradientScratch scratch = gradient_scratch(s, &summation->pixels, &(Workspace){summation->scratch});
    int64_t depth = s->filter.dim[FILTER_IN], x_strides[IMAGE_RANK], dy_strides[IMAGE_RANK];
    Span in = {groups.lo * depth, groups.hi * depth},
         out = block.axis[CHANNEL] = (Span){groups.lo * s->group_columns, groups.hi * s->group_columns};
    Box read = read_box(&s->windows, &block, in);
    Tensor x = s->stages_x ? stage_box(kernels, &summation->x, &read, scratch.x, length(in), x_strides) : summation->x;
    stage_box(kernels, &summation->dy, &block, scratch.dy, length(out), dy_strides);
    x.offset += in.lo;
    point_block(&s->windows, &x, s->method.state, &block, scratch.rows);
    Runs rows = first_run(&summation->filter, &summation->dw, 1);

    for (int64_t first = 0, more = true; more; more = next_run(&rows), first += rows.rows) {
        rows.at.dim[FILTER_OUT] = out.lo;
        float *dw = floats_at(&summation->dw, offset_at(&summation->dw, &rows.at));
        kernels->group_gradient(&(GroupGemm){{.m = rows_of(&block),
                                              .n = length(out),
                                              .depth = depth,
                                              .rows = scratch.rows,
                                              .a_tap = rows_of(&block),
                                              .b = scratch.dy,
                                              .b_step = length(out),
                                              .c = dw,
                                              .c_row = summation->dw.strides[rows.axis],
                                              .finish = {.addend = adds ? dw : NULL}},
                                             s->group_columns,
                                             block_groups(s) / BLOCK_VECTORS},
                                first, rows.rows);
    }
}

static void sum(const WeightGradient *s, const Summation *summation) {
    Span columns = columns_of(&summation->filter), all = {columns.lo / s->group_columns, columns.hi / s->group_columns};
    Blocks blocks = first_block(&summation->pixels, GRADIENT_PIXELS);
    for (bool adds = false, more = true; more; more = next_block(&blocks), adds = true)
        for (int64_t lo = all.lo; lo < all.hi; lo += block_groups(s))
            sum_groups(s, summation, blocks.block, (Span){lo, min64(lo + block_groups(s), all.hi)}, adds);
}

static const char *propose_gradient(const Problem *problem, Proposal *proposal) {
    WeightGradient *s = NEW(problem->pool, WeightGradient, 1);
    const char *why_not = describe_gradient(problem, s);
    if (why_not || (why_not = check_groups(problem, s->filter.dim[FILTER_IN], s->group_columns))) return why_not;
    if (s->is_integer) return "is not in f32";
    Box all = whole_box(&s->pixels), block = first_block(&all, GRADIENT_PIXELS).block;
    if (s->stages_x && most_read(&s->windows, &block) > MOST_STAGED_PIXELS) return "has taps too far apart";
    const Kernels *kernels = s->windows.kernels;
    s->method = (GradientMethod){sum, gradient_cost, s->filter, true,
                                 NEW(problem->pool, float, BLOCK_VECTORS * kernels->lanes)};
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

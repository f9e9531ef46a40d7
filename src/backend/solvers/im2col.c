/* Convolution by explicit matrices, a cache-sized block at a time. Forward, a row of taps is gathered for each pixel
 * (im2col) and multiplied by the weights. Backward, dy times the weights gives such rows, which are added to where they
 * would have come from (col2im).
 *
 * "im2col" multiplies with OpenBLAS. Its rounding depends on the shape of a call, so the result is cut into fixed
 * cells. "narrow" uses the microkernel, for a result with too few channels to fill a vector. Backward, all its taps
 * together do; forward, at least its weights are not padded. It also suits a dy much smaller than dx, which is mostly
 * padding to the other solvers. */
#include <math.h>

#include "backend/blas.h"
#include "backend/solvers/weight_gradient.h"

enum {
    CELL_PIXELS = 256,
    CELL_COLUMNS = 256,
    BLOCK_FLOATS = 96 << 10,
    NARROW_BLOCK_FLOATS = 6 << 10,
    LONGEST_ROW = 768
};

typedef struct {
    Epilogue epilogue;
    Windows windows; /* on the forward input */
    Panels panels;   /* a dense matrix per group: [tap][c][k] forward, and [k][tap][c] backward */
    Box filter;      /* of one group, with one column */
    Shape grain;     /* lifted */
    Shape operand;   /* the first, lifted */
    bool is_forward, uses_blas, is_pointwise;
    int64_t row_floats, pitch, block_pixels; /* of the unfolded rows */
} Im2col;

static bool run_pack(const Job *job) {
    const Im2col *s = state_of(job->node);
    for (int64_t group = job->box->axis[0].lo; group < job->box->axis[0].hi; group++) {
        float *matrix = floats_at(job->out, job->out->offset + group * s->panels.size);
        memset(matrix, 0, s->panels.size * sizeof *matrix);
        pack_panel(&s->panels, job->node->in[0], job->in, group, s->is_forward ? 1 : s->panels.taps, matrix);
    }
    return true;
}

typedef struct {
    float *rows, *sums;
    void *registers;
} Scratch;

static Scratch scratch_for(const Im2col *s, Workspace *workspace) {
    float *rows = TAKE(workspace, float, s->is_pointwise ? 0 : s->block_pixels * s->pitch);
    float *sums =
        TAKE(workspace, float,
             s->is_forward && !s->is_pointwise ? s->block_pixels * min64(s->panels.columns, CELL_COLUMNS) : 0);
    return (Scratch){rows, sums, take_registers(&s->epilogue, workspace)};
}

/* The pixels of dy that reach a box of dx. */
static Box reaching(const Im2col *s, Box box) {
    for (int axis = DEPTH; axis <= WIDTH; axis++) {
        Taps taps = s->windows.taps[axis];
        int64_t lo = max64(ceil_div(box.axis[axis].lo - tap_position(taps, 0, taps.size - 1), taps.stride), 0);
        box.axis[axis] = (Span){
            lo, max64(min64(floor_div(box.axis[axis].hi - 1 + taps.pad, taps.stride) + 1, s->operand.dim[axis]), lo)};
    }
    return box;
}

static Cost cost(const Node *node, const Box *box) {
    const Im2col *s = state_of(node);
    const Panels *p = &s->panels;
    Workspace workspace = {0};
    scratch_for(s, &workspace);
    Box pixels = s->is_forward ? lifted_box(box) : reaching(s, lifted_box(box));
    int64_t columns = s->is_forward ? p->columns : p->taps * p->columns,
            depth = s->is_forward ? p->taps * p->depth : p->depth;
    double per_pixel = gemm_cycles(p->kernels, s->block_pixels, columns, panel_width(p->kernels, columns), depth) /
                       (double)s->block_pixels;
    per_pixel += (s->is_forward ? 1 : 2) * unfold_cycles(&s->windows, p->taps, length(s->filter.axis[FILTER_IN]));
    double groups = (double)length(columns_of(box)) / (double)p->columns;
    return (Cost){CYCLE * per_pixel * groups * (double)rows_of(&pixels) + tail_seconds(&s->epilogue, box),
                  workspace.bytes};
}

static void multiply(const Im2col *s, Gemm gemm) {
    const Kernels *kernels = s->panels.kernels;
    int64_t columns = gemm.n, width = s->uses_blas ? CELL_COLUMNS : panel_width(kernels, columns);
    gemm.taps = 1;
    gemm.finish.lo = -INFINITY;
    gemm.finish.hi = INFINITY;
    for (; columns > 0; columns -= width, gemm.b += width, gemm.c += width) {
        gemm.n = min64(width, columns);
        if (gemm.finish.addend) gemm.finish.addend = gemm.c;
        (s->uses_blas ? blas_gemm : kernels->gemm)(&gemm);
    }
}

static const float *weights_of(const Im2col *s, const Job *job, int64_t group) {
    return floats_at(&job->in[1], job->in[1].offset + group * s->panels.size);
}

/* One tap with no stride or padding: the first operand is the matrix already. */
static void fill_pointwise(const Im2col *s, const Job *job, const Box *cell, int64_t group) {
    const Tensor *a = job->in, *out = job->out;
    Runs runs = first_run(cell, (Tensor[]){*a, *out}, 2);
    do {
        Shape at = runs.at;
        at.dim[CHANNEL] = group * s->panels.depth;
        multiply(s, (Gemm){.m = runs.rows,
                           .n = length(columns_of(cell)),
                           .depth = s->panels.depth,
                           .a = floats_at(a, offset_at(a, &at)),
                           .a_row = a->strides[runs.axis],
                           .a_step = s->panels.depth > 1 ? a->strides[CHANNEL] : 1,
                           .b = weights_of(s, job, group) + columns_of(cell).lo % s->panels.columns,
                           .b_step = s->panels.columns,
                           .c = floats_at(out, offset_at(out, &runs.at)),
                           .c_row = out->strides[runs.axis]});
    } while (next_run(&runs));
}

static void add_sums(const Im2col *s, const Job *job, const Box *block, Matrix sums) {
    Runs runs = first_run(block, job->out, 1);
    do {
        Matrix out = {floats_at(job->out, offset_at(job->out, &runs.at)), job->out->strides[runs.axis], 1};
        s->panels.kernels->accumulate(&out, &sums, runs.rows, sums.row_stride);
        sums.data = (float *)sums.data + runs.rows * sums.row_stride;
    } while (next_run(&runs));
}

/* A filter may have millions of taps, so the parts are added in two levels, which keeps the rounding errors small. */
static void gather_block(const Im2col *s, const Job *job, const Box *block, int64_t group, const Scratch *scratch) {
    enum { PARTS_PER_SUM = 512 };
    Tensor x = job->in[0];
    x.offset += group * s->panels.depth * x.strides[CHANNEL];
    Gemm gemm = {.m = rows_of(block),
                 .n = length(columns_of(block)),
                 .a = scratch->rows,
                 .a_row = s->pitch,
                 .a_step = 1,
                 .b = weights_of(s, job, group) + columns_of(block).lo % s->panels.columns,
                 .b_step = s->panels.columns,
                 .c = scratch->sums};
    gemm.c_row = gemm.finish.addend_stride = gemm.n;
    Blocks parts = first_block(&s->filter, s->row_floats);
    for (int64_t done = 0, more = true; more; gemm.b += gemm.depth * gemm.b_step) {
        unfold(&s->windows, &x, block, &parts.block, (Matrix){scratch->rows, s->pitch, 1, SNUG_F32});
        gemm.depth = rows_of(&parts.block);
        gemm.finish.addend = done++ % PARTS_PER_SUM ? gemm.c : NULL;
        multiply(s, gemm);
        more = next_block(&parts);
        if (!more || done % PARTS_PER_SUM == 0) add_sums(s, job, block, (Matrix){scratch->sums, gemm.n, 1});
    }
}

static void scatter_block(const Im2col *s, const Job *job, const Windows *within, const Box *block, int64_t group,
                          float *rows) {
    const Tensor *dy = job->in;
    Tensor dx = *job->out;
    dx.offset += group * s->panels.columns;
    Gemm gemm = {.depth = s->panels.depth,
                 .a_step = s->panels.depth > 1 ? dy->strides[CHANNEL] : 1,
                 .b = weights_of(s, job, group),
                 .b_step = s->panels.taps * s->panels.columns,
                 .c_row = s->pitch};
    Blocks parts = first_block(&s->filter, s->row_floats);
    do {
        gemm.n = rows_of(&parts.block);
        gemm.c = rows;
        Runs runs = first_run(block, dy, 1);
        do {
            Shape at = runs.at;
            at.dim[CHANNEL] = group * s->panels.depth;
            gemm.m = runs.rows;
            gemm.a = floats_at(dy, offset_at(dy, &at));
            gemm.a_row = dy->strides[runs.axis];
            /* With dense channels, the next block follows in memory. */
            gemm.upcoming = gemm.a + gemm.m * gemm.a_row;
            gemm.upcoming_bytes = gemm.a_row == gemm.depth ? bytes_of(SNUG_F32, gemm.m * gemm.depth) : 0;
            multiply(s, gemm);
            gemm.c += gemm.m * s->pitch;
        } while (next_run(&runs));
        fold_back(within, &dx, block, &parts.block, (Matrix){rows, s->pitch, 1, SNUG_F32});
        gemm.b += gemm.n;
    } while (next_block(&parts));
}

static void fill_unfolded(const Im2col *s, const Job *job, const Box *cell, int64_t group, const Scratch *scratch) {
    clear_box(job->out, cell);
    Windows within = s->windows;
    within.input = *cell;
    Box pixels = s->is_forward ? *cell : reaching(s, *cell);
    if (!box_volume(&pixels)) return;
    Blocks blocks = first_block(&pixels, s->block_pixels);
    do {
        if (s->is_forward)
            gather_block(s, job, &blocks.block, group, scratch);
        else
            scatter_block(s, job, &within, &blocks.block, group, scratch->rows);
    } while (next_block(&blocks));
}

static void fill_cell(const Im2col *s, const Job *job, Box cell, const Scratch *scratch) {
    Span all = columns_of(job->box), *columns = &cell.axis[CHANNEL];
    for (*columns = all; columns->lo < all.hi; columns->lo = columns->hi) {
        int64_t group = columns->lo / s->panels.columns;
        columns->hi = min64((group + 1) * s->panels.columns, s->is_forward ? columns->lo + CELL_COLUMNS : all.hi);
        columns->hi = min64(columns->hi, all.hi);
        if (s->is_pointwise)
            fill_pointwise(s, job, &cell, group);
        else
            fill_unfolded(s, job, &cell, group, scratch);
    }
}

static bool run(const Job *given) {
    ImageJob lifted;
    lift_job(given, &lifted);
    const Job *job = &lifted.job;
    const Im2col *s = state_of(job->node);
    Scratch scratch = scratch_for(s, &(Workspace){job->scratch});
    Box cells = {.rank = CHANNEL}, cell = *job->box;
    for (int axis = 0; axis < CHANNEL; axis++)
        cells.axis[axis].hi = s->uses_blas ? ceil_div(length(cell.axis[axis]), s->grain.dim[axis]) : 1;
    Shape index = box_start(&cells);
    do {
        for (int axis = 0; axis < CHANNEL && s->uses_blas; axis++) {
            int64_t lo = job->box->axis[axis].lo + index.dim[axis] * s->grain.dim[axis];
            cell.axis[axis] = (Span){lo, min64(lo + s->grain.dim[axis], job->box->axis[axis].hi)};
        }
        fill_cell(s, job, cell, &scratch);
        run_tail(&s->epilogue, job, &cell, scratch.registers);
    } while (next_index(&cells, &index));
    return true;
}

/* ---- The offers ---- */

/* Backward, the order of the additions depends on where a line ends; and rows of dy that reach two cells are multiplied
 * for both, which cells of several filter heights keep rare. */
static Shape cell_shape(const Im2col *s, const Shape *result) {
    enum { FILTERS_PER_CELL = 4 };
    Box all = whole_box(result), cell = first_block(&all, s->uses_blas ? s->block_pixels : 1).block;
    Shape shape = {IMAGE_RANK};
    bool scatters = !s->is_forward && !s->is_pointwise;
    for (int axis = 0; axis < CHANNEL; axis++) {
        Taps taps = s->windows.taps[axis];
        shape.dim[axis] = cell.axis[axis].hi;
        if (scatters && s->uses_blas && taps.size > 1)
            shape.dim[axis] = max64(shape.dim[axis], FILTERS_PER_CELL * taps.size * taps.dilation);
        if (scatters && axis == WIDTH) shape.dim[axis] = result->dim[axis];
    }
    shape.dim[CHANNEL] = scatters || s->panels.groups > 1 ? s->panels.columns : CELL_COLUMNS;
    return shape;
}

static const char *propose_matrices(const Problem *problem, Proposal *proposal, bool uses_blas) {
    const Node *node = problem->node;
    Geometry geometry = geometry_of(problem);
    Im2col *s = NEW(problem->pool, Im2col, 1);
    *s = (Im2col){.windows = windows_of(problem),
                  .panels = geometry.panels,
                  .operand = geometry.input,
                  .is_forward = node->conv.direction == CONV_FORWARD,
                  .uses_blas = uses_blas};
    Shape result = lifted_shape(&node->shape);
    if (!s->is_forward) s->windows.input = whole_box(&result);
    s->filter = filter_of(s->windows.taps, s->is_forward ? s->panels.depth : s->panels.columns);
    s->is_pointwise = is_pointwise(node, node->conv.taps);
    s->row_floats = min64(rows_of(&s->filter), LONGEST_ROW);
    s->pitch = odd_pitch(s->row_floats);
    s->block_pixels =
        clamp64((uses_blas ? BLOCK_FLOATS : NARROW_BLOCK_FLOATS) / s->pitch, CELL_PIXELS / 2, 2 * CELL_PIXELS);
    s->grain = cell_shape(s, &result);

    s->panels.tap_order = NULL;
    offer_pack(&s->panels, s->panels.columns, proposal);
    /* The microkernel reads whole vectors. */
    replace_pack(&s->panels, s->panels.size + s->panels.kernels->lanes, run_pack, s, proposal);
    Shape grain = {node->shape.rank, {s->grain.dim[BATCH]}};
    for (int axis = 1; axis < grain.rank; axis++) grain.dim[axis] = s->grain.dim[IMAGE_RANK - grain.rank + axis];
    set_offer(proposal, grain, cost, run, s);
    proposal->dense_inputs = uses_blas;
    return plan_epilogue(problem, false, &s->epilogue);
}

static const char *propose_im2col(const Problem *problem, Proposal *proposal) {
    const Node *node = problem->node;
    if (core_dtype(node) != SNUG_F32 || multiplies_quads(node) || has_narrow_weights(node)) return "is not in f32";
    bool of_weights = node->conv.direction == CONV_BACKWARD_WEIGHTS;
    const Node *weights = of_weights ? node : node->in[1];
    if (volume(&weights->shape) > INT32_MAX) return "is too large for the 32-bit sizes of BLAS";
    const char *why_not = load_blas();
    if (why_not) return why_not;
    return of_weights ? propose_gradient_by(blas_gemm, CELL_COLUMNS, problem, proposal)
                      : propose_matrices(problem, proposal, true);
}

static const char *propose_narrow(const Problem *problem, Proposal *proposal) {
    enum { FORWARD_CHANNELS = 4, BACKWARD_CHANNELS = 16 };
    const Node *node = problem->node;
    if (core_dtype(node) != SNUG_F32 || multiplies_quads(node) || has_narrow_weights(node)) return "is not in f32";
    if (node->conv.direction == CONV_BACKWARD_WEIGHTS) return "is a weight gradient";
    int64_t channels = last_extent(node) / node->conv.groups;
    if (node->conv.direction == CONV_FORWARD ? channels > FORWARD_CHANNELS
                                             : channels > BACKWARD_CHANNELS && covered_share(node) > 0.5)
        return "has too many channels in its result";
    return propose_matrices(problem, proposal, false);
}

const Solver im2col_solver = {"im2col", PRIM_CONV, .variants = 1, .propose = propose_im2col, .on_request = true};
const Solver narrow_solver = {"narrow", PRIM_CONV, .variants = 1, .propose = propose_narrow};

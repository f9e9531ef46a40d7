/* The weight gradient as one implicit GEMM ("v4r4r2"): dw[tap, c][k] is the sum over pixels of x[pixel + tap][c] times
 * dy[pixel][k]. A block of pixels at a time, dy is packed into panels and the taps are gathered in cache. Vectors run
 * along k, so nothing depends on how many pixels an image has.
 *
 * 8-bit integers go the same way: the sum over one block stays below 2^24, where f32 is exact. */
#include <math.h>

#include "backend/solvers/weight_gradient.h"

enum { BLOCK_PIXELS = 256, BLOCK_ROWS = 192, BLOCK_COLUMNS = 256 };

static int64_t block_channels(const WeightGradient *s) {
    int64_t channels = s->filter.dim[FILTER_IN];
    return min64(channels, round_up(ceil_div(channels, ceil_div(channels, BLOCK_ROWS)), 48));
}

typedef struct {
    float *panels; /* [panel][pixel][width] */
    float *staged; /* of x, or NULL */
    float *rows;   /* [pixel][pitch] */
    float *sums;   /* of integers */
    int64_t pitch;
} Scratch;

/* Staging transposes x once for all taps, and in long runs. Taps far apart would make it copy what none of them reads.
 */
static int64_t staged_pixels(const WeightGradient *s, const Box *block) {
    enum { MOST_PIXELS = 8 * BLOCK_PIXELS };
    int64_t pixels = most_read(&s->windows, block);
    return s->stages_x && pixels <= MOST_PIXELS ? pixels : 0;
}

static Scratch scratch_for(const WeightGradient *s, const Box *filter, const Box *block, Workspace *workspace) {
    int64_t pixels = rows_of(block), width = s->width, staged = staged_pixels(s, block);
    int64_t rows = min64(rows_of(filter), BLOCK_ROWS);
    Scratch scratch = {.pitch = odd_pitch(rows)};
    scratch.panels = TAKE(workspace, float, pixels *round_up(min64(length(columns_of(filter)), BLOCK_COLUMNS), width));
    scratch.staged = staged ? TAKE(workspace, float, staged *block_channels(s)) : NULL;
    scratch.rows = TAKE(workspace, float, pixels *scratch.pitch);
    scratch.sums = TAKE(workspace, float, s->is_integer ? rows *width : 0);
    return scratch;
}

Cost direct_cost(const WeightGradient *s, const Box *filter, const Box *pixels) {
    const Kernels *kernels = s->windows.kernels;
    Box block = first_block(pixels, BLOCK_PIXELS).block;
    Workspace workspace = {0};
    scratch_for(s, filter, &block, &workspace);
    int64_t depth = rows_of(&block), rows = rows_of(filter), columns = length(columns_of(filter)),
            channels = length(filter->axis[FILTER_IN]);
    double copying = (double)ceil_div(columns, BLOCK_COLUMNS) * unfold_cycles(&s->windows, rows / channels, channels) +
                     4 * (double)ceil_div(columns, kernels->lanes);
    double per_block =
        gemm_cycles(kernels, rows, columns, panel_width(kernels, columns), depth) + copying * (double)depth;
    return (Cost){CYCLE * per_block * (double)rows_of(pixels) / (double)depth, workspace.bytes};
}

/* One block of pixels, and the columns whose panels are packed. */
typedef struct {
    const WeightGradient *s;
    const Summation *summation;
    Scratch scratch;
    const Box *pixels;
    Span columns;
    bool is_first;
    Lookahead lookahead;
} Pass;

static void multiply_integers(const Pass *pass, Gemm gemm) {
    uint32_t *dw = (uint32_t *)gemm.c;
    int64_t dw_row = gemm.c_row;
    gemm.c = pass->scratch.sums;
    gemm.c_row = gemm.n;
    gemm.finish.addend = NULL;
    pass->s->windows.kernels->gemm(&gemm);
    for (int64_t i = 0; i < gemm.m; i++, dw += dw_row)
        for (int64_t j = 0; j < gemm.n; j++) dw[j] = (pass->is_first ? 0 : dw[j]) + (int32_t)gemm.c[i * gemm.n + j];
}

/* `part` is a box of the filter whose rows are gathered. */
static void multiply_part(Pass *pass, const Box *part) {
    const Tensor *dw = &pass->summation->dw;
    int64_t width = pass->s->width;
    Runs runs = first_run(part, dw, 1);
    Gemm gemm = {.m = runs.rows,
                 .taps = 1,
                 .depth = rows_of(pass->pixels),
                 .a = pass->scratch.rows,
                 .a_row = 1,
                 .a_step = pass->scratch.pitch,
                 .b_step = width,
                 .c_row = dw->strides[runs.axis],
                 .finish = {.addend_stride = dw->strides[runs.axis], .lo = -INFINITY, .hi = INFINITY}};
    do {
        Shape at = runs.at;
        for (at.dim[FILTER_OUT] = pass->columns.lo, gemm.b = pass->scratch.panels;
             at.dim[FILTER_OUT] < pass->columns.hi; at.dim[FILTER_OUT] += width) {
            gemm.n = min64(width, pass->columns.hi - at.dim[FILTER_OUT]);
            gemm.c = floats_at(dw, offset_at(dw, &at));
            gemm.finish.addend = pass->is_first ? NULL : gemm.c;
            fetch_share(&pass->lookahead, &gemm);
            pass->s->is_integer ? multiply_integers(pass, gemm) : pass->s->multiply(&gemm);
            gemm.b += gemm.depth * width;
        }
        gemm.a += gemm.m;
    } while (next_run(&runs));
}

static void sum_channels(Pass *pass, Span channels) {
    const Windows *windows = &pass->s->windows;
    int64_t first = pass->summation->first_channel, strides[IMAGE_RANK];
    Tensor x = pass->summation->x;
    if (pass->scratch.staged) {
        Box read = read_box(windows, pass->pixels, (Span){first + channels.lo, first + channels.hi});
        x = stage_box(windows->kernels, &x, &read, pass->scratch.staged, length(channels), strides);
    }
    x.offset += first * x.strides[CHANNEL];
    Box filter = pass->summation->filter;
    filter.axis[FILTER_IN] = channels;
    Blocks parts = first_block(&filter, BLOCK_ROWS);
    do {
        unfold(windows, &x, pass->pixels, &parts.block, (Matrix){pass->scratch.rows, pass->scratch.pitch, 1, SNUG_F32});
        multiply_part(pass, &parts.block);
    } while (next_block(&parts));
}

static void sum_block(Pass *pass) {
    const Box *filter = &pass->summation->filter;
    int64_t width = pass->s->width, strides[IMAGE_RANK];
    Box panel = *pass->pixels;
    for (int64_t column = pass->columns.lo; column < pass->columns.hi; column += width) {
        panel.axis[CHANNEL] = (Span){column, min64(column + width, pass->columns.hi)};
        stage_box(pass->s->windows.kernels, &pass->summation->dy, &panel,
                  pass->scratch.panels + (column - pass->columns.lo) * rows_of(&panel), width, strides);
    }
    Span all = filter->axis[FILTER_IN];
    for (int64_t lo = all.lo, step = block_channels(pass->s); lo < all.hi; lo += step)
        sum_channels(pass, (Span){lo, min64(lo + step, all.hi)});
}

void sum_directly(const WeightGradient *s, const Summation *summation) {
    Span all = columns_of(&summation->filter);
    int64_t width = s->width, step = round_down(BLOCK_COLUMNS, width);
    for (int64_t lo = all.lo; lo < all.hi; lo += step) {
        Blocks blocks = first_block(&summation->pixels, BLOCK_PIXELS);
        Box pixels = blocks.block;
        Pass pass = {s,
                     summation,
                     scratch_for(s, &summation->filter, &pixels, &(Workspace){summation->scratch}),
                     &pixels,
                     {lo, min64(lo + step, all.hi)},
                     true};
        int64_t gemms = ceil_div(rows_of(&summation->filter), BLOCK_ROWS) * ceil_div(length(pass.columns), width);
        for (bool more = true; more; pixels = blocks.block, pass.is_first = false) {
            more = next_block(&blocks);
            pass.lookahead = look_ahead(s, summation, more ? &blocks.block : NULL, gemms);
            sum_block(&pass);
        }
    }
}

const char *propose_gradient_by(void (*multiply)(const Gemm *gemm), int64_t width, const Problem *problem,
                                Proposal *proposal) {
    WeightGradient *s = NEW(problem->pool, WeightGradient, 1);
    const char *why_not = describe_gradient(problem, s);
    if (why_not) return why_not;
    s->method = (GradientMethod){sum_directly, direct_cost, SHAPE(1, 1, 1, s->windows.kernels->lanes, s->width)};
    if (multiply) {
        s->multiply = multiply;
        s->method.grain = s->filter;
        s->method.grain.dim[FILTER_IN] = block_channels(s);
        s->method.grain.dim[FILTER_OUT] = s->width = min64(width, s->group_columns);
    }
    return offer_gradient(problem, s, proposal);
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    return propose_gradient_by(NULL, 0, problem, proposal);
}

const Solver gradient_gemm_solver = {"gradient_gemm", PRIM_CONV, .variants = 1, .propose = propose};

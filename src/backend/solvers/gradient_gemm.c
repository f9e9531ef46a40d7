/* The weight gradient as one implicit GEMM ("v4r4r2"): dw[tap, c][k] is the sum over pixels of x[pixel + tap][c] times
 * dy[pixel][k]. It goes a block of pixels at a time, copying in cache only what it cannot read where it is. Vectors
 * run along k, so nothing depends on how many pixels an image has.
 *
 * 8-bit integers go the same way: the sum over one block stays below 2^24, where f32 is exact. */
#include <math.h>

#include "backend/solvers/weight_gradient.h"

enum { BLOCK_PIXELS = 512, EXACT_PIXELS = 256, BLOCK_ROWS = 192, BLOCK_COLUMNS = 256 };

static Blocks first_pixels(const WeightGradient *s, const Box *pixels) {
    return first_block(pixels, s->is_integer ? EXACT_PIXELS : BLOCK_PIXELS);
}

static int64_t block_channels(const WeightGradient *s) {
    int64_t channels = s->filter.dim[FILTER_IN];
    return min64(channels, round_up(ceil_div(channels, ceil_div(channels, BLOCK_ROWS)), 48));
}

/* ---- How the GEMM gets its operands. Every way sums in the same order. ---- */

typedef struct {
    bool points;     /* the GEMM reads x through a pointer per line and row; otherwise the taps are unfolded */
    float *panels;   /* [panel][pixel][width], unless dy can be read where it is */
    float *staged;   /* of x, or NULL */
    float *unfolded; /* [pixel][pitch] */
    const float **pointers;
    float *sums; /* of integers */
    int64_t pitch;
} Scratch;

static bool has_padding(const WeightGradient *s) {
    Box all = whole_box(&s->pixels), padded = padded_box(&s->windows, &all, (Span){0, 1});
    for (int axis = DEPTH; axis <= WIDTH; axis++)
        if (!contains(s->windows.input.axis[axis], padded.axis[axis])) return true;
    return false;
}

/* Dilations may be so large that the volume itself would overflow. */
static bool has_volume_within(const Box *box, int64_t most) {
    for (int axis = 0; axis < box->rank; axis++) most /= length(box->axis[axis]);
    return most > 0;
}

static Scratch scratch_for(const WeightGradient *s, const Box *filter, const Box *block, Workspace *workspace) {
    enum { FEW_CHANNELS = 16, LONG_LINE = 14, MOST_STAGED = 160 << 10 };
    int64_t pixels = rows_of(block), line = length(block->axis[WIDTH]), rows = min64(rows_of(filter), BLOCK_ROWS),
            channels = block_channels(s);
    Box padded = padded_box(&s->windows, block, (Span){0, channels});
    bool may_point = s->multiply == s->windows.kernels->gemm && line >= LONG_LINE;
    bool in_place = may_point && !s->stages_x && !has_padding(s);
    /* Staging transposes once for all taps. But taps far apart would have it copy what none of them reads. */
    bool may_stage = !in_place && has_volume_within(&padded, MOST_STAGED);
    Scratch scratch = {in_place || (may_point && may_stage && channels <= FEW_CHANNELS), .pitch = odd_pitch(rows)};
    int64_t columns = round_up(min64(length(columns_of(filter)), BLOCK_COLUMNS), s->width);
    scratch.panels = TAKE(workspace, float, pixels *columns);
    scratch.staged = may_stage && (scratch.points || s->stages_x) ? TAKE(workspace, float, box_volume(&padded)) : NULL;
    scratch.unfolded = TAKE(workspace, float, scratch.points ? 0 : pixels *scratch.pitch);
    scratch.pointers = TAKE(workspace, const float *, scratch.points ? pixels / line *rows : 0);
    scratch.sums = TAKE(workspace, float, s->is_integer ? rows * s->width : 0);
    return scratch;
}

Cost direct_cost(const WeightGradient *s, const Box *filter, const Box *pixels) {
    const Kernels *kernels = s->windows.kernels;
    Box block = first_pixels(s, pixels).block;
    Workspace workspace = {0};
    bool points = scratch_for(s, filter, &block, &workspace).points;
    int64_t depth = rows_of(&block), rows = rows_of(filter), columns = length(columns_of(filter)),
            channels = length(filter->axis[FILTER_IN]);
    double gathering =
        points ? (double)ceil_div(channels, kernels->lanes) : unfold_cycles(&s->windows, rows / channels, channels);
    double copying =
        (double)ceil_div(columns, BLOCK_COLUMNS) * gathering + 4 * (double)ceil_div(columns, kernels->lanes);
    double per_block =
        gemm_cycles(kernels, rows, columns, panel_width(kernels, columns), depth) + copying * (double)depth;
    return (Cost){CYCLE * per_block * (double)rows_of(pixels) / (double)depth, workspace.bytes};
}

/* One block of pixels, and some columns. */
typedef struct {
    const WeightGradient *s;
    const Summation *summation;
    Scratch scratch;
    const Box *pixels;
    Span columns;
    bool is_first;
    Lookahead lookahead;
    const float *dy; /* the first panel */
    int64_t dy_step, panel_step;
} Pass;

/* A narrow panel can stay in the nearest cache for all the filter's rows, but only if it is dense. */
static bool is_worth_packing(const Pass *pass) {
    enum { NARROW = 16, MANY_ROWS = 64 };
    return pass->s->width <= NARROW && pass->dy_step > NARROW && rows_of(&pass->summation->filter) >= MANY_ROWS;
}

static void find_panels(Pass *pass) {
    const WeightGradient *s = pass->s;
    const Tensor *dy = &pass->summation->dy;
    Box panel = *pass->pixels;
    panel.axis[CHANNEL] = pass->columns;
    Runs runs = first_run(&panel, dy, 1);
    pass->dy = floats_at(dy, offset_at(dy, &runs.at));
    pass->dy_step = dy->strides[runs.axis];
    pass->panel_step = s->width;
    if (!s->stages_dy && runs.rows == rows_of(&panel) && length(pass->columns) % s->windows.kernels->lanes == 0 &&
        pass->dy_step >= length(pass->columns) && !is_worth_packing(pass))
        return;
    pass->dy = pass->scratch.panels;
    pass->dy_step = s->width;
    pass->panel_step = rows_of(&panel) * s->width;
    float *room = pass->scratch.panels;
    for (int64_t column = pass->columns.lo, strides[IMAGE_RANK]; column < pass->columns.hi;
         column += s->width, room += pass->panel_step) {
        panel.axis[CHANNEL] = (Span){column, min64(column + s->width, pass->columns.hi)};
        stage_box(s->windows.kernels, dy, &panel, room, s->width, strides);
    }
}

/* The rows of a part of the filter, as the left operand. */
static Gemm point_at_taps(const Pass *pass, const Tensor *x, const Box *part) {
    const Taps *taps = pass->s->windows.taps;
    int64_t pixel_strides[IMAGE_RANK] = {x->strides[BATCH]},
            tap_strides[FILTER_OUT] = {[FILTER_IN] = x->strides[CHANNEL]}, rows = rows_of(part);
    Tensor pixels = {x->data, x->offset, pixel_strides};
    for (int axis = DEPTH; axis <= WIDTH; axis++) {
        pixel_strides[axis] = x->strides[axis] * taps[axis].stride;
        tap_strides[axis - DEPTH] = x->strides[axis] * taps[axis].dilation;
        pixels.offset -= x->strides[axis] * taps[axis].pad;
    }
    Runs lines = first_run(pass->pixels, &pixels, 1);
    const float **first = pass->scratch.pointers, **next = first;
    int64_t start = offset_at(&pixels, &lines.at);
    Shape tap = box_start(part);
    tap.rank = FILTER_IN;
    do {
        const float *pixel = floats_at(x, offset_at(&(Tensor){NULL, start, tap_strides}, &tap));
        for (int64_t c = part->axis[FILTER_IN].lo; c < part->axis[FILTER_IN].hi; c++)
            *next++ = pixel + c * tap_strides[FILTER_IN];
    } while (next_index(part, &tap));
    for (; next_run(&lines); next += rows)
        for (int64_t i = 0, shift = offset_at(&pixels, &lines.at) - start; i < rows; i++) next[i] = first[i] + shift;
    return (Gemm){.taps = (next - first) / rows,
                  .depth = lines.rows,
                  .rows = first,
                  .a_tap = rows,
                  .a_step = pixel_strides[lines.axis]};
}

static Gemm unfold_taps(const Pass *pass, const Tensor *x, const Box *part) {
    unfold(&pass->s->windows, x, pass->pixels, part,
           (Matrix){pass->scratch.unfolded, pass->scratch.pitch, 1, SNUG_F32});
    return (Gemm){.taps = 1,
                  .depth = rows_of(pass->pixels),
                  .a = pass->scratch.unfolded,
                  .a_row = 1,
                  .a_step = pass->scratch.pitch};
}

/* ---- The sums ---- */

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

static void multiply_part(Pass *pass, const Box *part, Gemm gemm) {
    const WeightGradient *s = pass->s;
    const Tensor *dw = &pass->summation->dw;
    Runs runs = first_run(part, dw, 1);
    gemm.m = runs.rows;
    gemm.b_step = pass->dy_step;
    gemm.c_row = dw->strides[runs.axis];
    do {
        Shape at = runs.at;
        gemm.b = pass->dy;
        for (int64_t column = pass->columns.lo; column < pass->columns.hi;
             column += s->width, gemm.b += pass->panel_step) {
            at.dim[FILTER_OUT] = column;
            gemm.n = min64(s->width, pass->columns.hi - column);
            gemm.c = floats_at(dw, offset_at(dw, &at));
            gemm.finish = (Finish){NULL, pass->is_first ? NULL : gemm.c, gemm.c_row, -INFINITY, INFINITY};
            take_portion(&pass->lookahead, &gemm);
            s->is_integer ? multiply_integers(pass, gemm) : s->multiply(&gemm);
        }
        if (gemm.rows) gemm.rows += gemm.m;
        if (gemm.a) gemm.a += gemm.m;
    } while (next_run(&runs));
}

static void sum_channels(Pass *pass, Span channels) {
    int64_t first = pass->summation->first_channel, strides[IMAGE_RANK];
    Tensor x = pass->summation->x;
    if (pass->scratch.staged)
        x = stage_padded(&pass->s->windows, &x, pass->pixels, (Span){first + channels.lo, first + channels.hi},
                         pass->scratch.staged, strides);
    x.offset += first * x.strides[CHANNEL];
    Box filter = pass->summation->filter;
    filter.axis[FILTER_IN] = channels;
    Blocks parts = first_block(&filter, BLOCK_ROWS);
    do multiply_part(pass, &parts.block, (pass->scratch.points ? point_at_taps : unfold_taps)(pass, &x, &parts.block));
    while (next_block(&parts));
}

static void sum_block(Pass *pass) {
    find_panels(pass);
    Span all = pass->summation->filter.axis[FILTER_IN];
    for (int64_t lo = all.lo, step = block_channels(pass->s); lo < all.hi; lo += step)
        sum_channels(pass, (Span){lo, min64(lo + step, all.hi)});
}

void sum_directly(const WeightGradient *s, const Summation *summation) {
    Span all = columns_of(&summation->filter);
    int64_t width = s->width, step = round_down(BLOCK_COLUMNS, width);
    for (int64_t lo = all.lo; lo < all.hi; lo += step) {
        Blocks blocks = first_pixels(s, &summation->pixels);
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
            pass.lookahead = look_ahead(s, summation, blocks.block, !more, gemms);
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

#include <math.h>

#include "backend/solvers/lookahead.h"
#include "backend/solvers/winograd.h"

/* Stored weights come from cache, so a block is small enough to keep its tiles there. Others cost once per block. */
Blocks first_tiles(const Winograd *s, const Box *tiles) {
    static const int most[] = {[WEIGHTS_STORED] = 18, [WEIGHTS_IN_SCRATCH] = 64, [WEIGHTS_IN_REGISTERS] = FUSED_TILES};
    return first_block(tiles, most[s->weights]);
}

static int64_t count_panels(const Winograd *s, const Box *block) {
    return ceil_div(block->axis[CHANNEL].hi, panels_of(s)->width) - block->axis[CHANNEL].lo / panels_of(s)->width;
}

WinogradScratch winograd_scratch(const Winograd *s, const Box *block, Workspace *workspace) {
    enum { SUMS_THAT_STAY_IN_CACHE = 96 << 10 };
    int64_t width = panels_of(s)->width, tiles = s->weights == WEIGHTS_IN_REGISTERS ? FUSED_TILES : rows_of(block);
    int64_t slices = s->sources * s->slices, panels = count_panels(s, block);
    bool holds_panels = (panels - 1) * width < (slices - 1) * s->slice &&
                        (panels == 1 || s->points * tiles * panels * width <= SUMS_THAT_STAY_IN_CACHE);
    WinogradScratch scratch = {.held_slices = holds_panels ? 1 : slices,
                               .held_panels = holds_panels ? panels : 1,
                               .input_stride = odd_pitch(tiles * s->slice),
                               .weight_stride = odd_pitch(s->slice * width),
                               .sum_stride = odd_pitch(tiles * width)};
    scratch.inputs = TAKE(workspace, float, (scratch.held_slices * s->points * scratch.input_stride));
    scratch.weights =
        TAKE(workspace, float, s->weights == WEIGHTS_IN_SCRATCH ? (s->points * scratch.weight_stride) : 0);
    scratch.sums = TAKE(workspace, float, (scratch.held_panels * s->points * scratch.sum_stride));
    scratch.registers = take_registers(&s->epilogue, workspace);
    return scratch;
}

/* A block of tiles on its way through the three stages. */
typedef struct {
    const Winograd *s;
    const Job *job;
    const Box *block;
    WinogradScratch scratch;
    Lookahead lookahead;
} Pass;

static float *inputs_of(const Pass *pass, int64_t slice) {
    return pass->scratch.inputs + slice % pass->scratch.held_slices * pass->s->points * pass->scratch.input_stride;
}

static float *sums_of(const Pass *pass, int64_t held) {
    return pass->scratch.sums + held * pass->s->points * pass->scratch.sum_stride;
}

/* Those of the block. */
static Span panel_columns(const Pass *pass, int64_t panel) {
    int64_t width = panels_of(pass->s)->width;
    return (Span){max64(panel * width, pass->block->axis[CHANNEL].lo),
                  min64((panel + 1) * width, pass->block->axis[CHANNEL].hi)};
}

/* From the first of those columns on. */
static const float *panel_at(const Pass *pass, int64_t panel) {
    const Panels *p = panels_of(pass->s);
    const Tensor *pack = &pass->job->in[1];
    return floats_at(pack,
                     pack->offset + panel * (p->size - p->width) + pass->s->offset + panel_columns(pass, panel).lo);
}

/* Transforms as many slices as are held, from `first` on. */
static void transform_inputs(const Pass *pass, int64_t first) {
    const Winograd *s = pass->s;
    int64_t stride = pass->scratch.input_stride, first_source = first / s->slices,
            first_channel = first % s->slices * s->slice;
    Shape tile = box_start(pass->block);
    tile.rank = CHANNEL;
    float *row = inputs_of(pass, first);
    do {
        for (int64_t held = 0, source = first_source; held < pass->scratch.held_slices; source++) {
            Patch patch = input_patch(&s->tiling, pass->job->in, &tile, &s->tiling.pieces[source]);
            patch.first += first_channel;
            for (int64_t left = panels_of(s)->depth - first_channel; left > 0 && held < pass->scratch.held_slices;
                 left -= s->slice) {
                s->form->transform_input(&patch, min64(left, s->slice), row + held++ * s->points * stride, stride);
                patch.first += s->slice;
            }
        }
        row += s->slice;
    } while (next_index(pass->block, &tile));
}

/* Adds one slice's products to a panel's sums. `next` is the part of the pack that is wanted after this one. */
static void multiply_slice(Pass *pass, int64_t panel, int64_t slice, float *sums, const float *next) {
    const Winograd *s = pass->s;
    const Panels *p = panels_of(s);
    const WinogradScratch *scratch = &pass->scratch;
    const float *filter = panel_at(pass, panel) + filter_slice(s, slice), *inputs = inputs_of(pass, slice);
    Gemm gemm = {.m = rows_of(pass->block),
                 .n = round_up(length(panel_columns(pass, panel)), p->kernels->lanes),
                 .taps = 1,
                 .depth = slice_depth(s, slice),
                 .a = inputs,
                 .a_row = s->slice,
                 .a_step = 1,
                 .b = filter,
                 .b_step = p->width,
                 .c = sums,
                 .c_row = p->width,
                 .finish = {NULL, slice ? sums : NULL, p->width, -INFINITY, INFINITY},
                 .upcoming = next};
    if (s->weights == WEIGHTS_IN_REGISTERS) {
        p->kernels->winograd_fused(&gemm, scratch->input_stride, scratch->sum_stride);
        return;
    }
    int64_t stride = gemm.depth * p->width, fetched = stride;
    if (s->weights == WEIGHTS_STORED) {
        gemm.b = panel_at(pass, panel) + stored_slice(s, slice);
    } else {
        fetched = stride * s->taps / s->points;
        s->form->transform_weights(filter, gemm.depth, p->width, gemm.n, scratch->weights,
                                   stride = scratch->weight_stride);
        gemm.b = scratch->weights;
    }
    for (int64_t point = 0; point < s->points; point++) {
        bool is_followed = s->weights == WEIGHTS_STORED && point + 1 < s->points;
        gemm.upcoming = is_followed ? gemm.b + stride : next + (s->weights == WEIGHTS_STORED ? 0 : point * fetched);
        gemm.upcoming_bytes = fetched * (int64_t)sizeof(float);
        take_portion(&pass->lookahead, &gemm);
        p->kernels->gemm(&gemm);
        gemm.a += scratch->input_stride;
        gemm.b += stride;
        gemm.c += scratch->sum_stride;
        if (slice) gemm.finish.addend = gemm.c;
    }
}

static void transform_outputs(const Pass *pass, int64_t panel, float *sums) {
    const Winograd *s = pass->s;
    const Tensor *out = pass->job->out;
    Span columns = panel_columns(pass, panel);
    Shape tile = box_start(pass->block), at = tile;
    tile.rank = CHANNEL;
    at.dim[CHANNEL] = columns.lo;
    do {
        for (int axis = 0; axis < CHANNEL; axis++) at.dim[axis] = tile.dim[axis] * s->tiling.tile[axis];
        Patch y = {floats_at(out, offset_at(out, &at)), out->strides[HEIGHT], out->strides[WIDTH]};
        for (int axis = HEIGHT; axis <= WIDTH; axis++) y.hi[axis - HEIGHT] = pixels_in_tile(&s->tiling, &tile, axis);
        Finish finish = finish_at(&s->epilogue, pass->job, &at, WIDTH);
        uint32_t failed = s->form->transform_output(sums, pass->scratch.sum_stride, length(columns), &y, &finish);
        if (failed) repair_tile(s, pass->job, &tile, panel_at(pass, panel), columns, failed, sums);
        sums += panels_of(s)->width;
    } while (next_index(pass->block, &tile));
}

static const float *weights_at(const Pass *pass, int64_t panel, int64_t slice) {
    return panel_at(pass, panel) + (pass->s->weights == WEIGHTS_STORED ? stored_slice : filter_slice)(pass->s, slice);
}

static void fill_block(Pass *pass) {
    const Winograd *s = pass->s;
    Span columns = pass->block->axis[CHANNEL];
    int64_t slices = s->sources * s->slices, held = pass->scratch.held_panels, width = panels_of(s)->width;
    for (int64_t first = columns.lo / width; first * width < columns.hi; first += held) {
        for (int64_t slice = 0; slice < slices; slice++) {
            if (first * width <= columns.lo && slice % pass->scratch.held_slices == 0) transform_inputs(pass, slice);
            for (int64_t i = 0; i < held; i++) {
                const float *next = i + 1 < held         ? weights_at(pass, first + i + 1, slice)
                                    : slice + 1 < slices ? weights_at(pass, first, slice + 1)
                                                         : weights_at(pass, first + held, 0);
                multiply_slice(pass, first + i, slice, sums_of(pass, i), next);
            }
        }
        for (int64_t i = 0; i < held; i++) transform_outputs(pass, first + i, sums_of(pass, i));
    }
}

/* The transforms are too short a part of the time to wait for memory in. So the GEMMs fetch the block's result and the
 * next block's input, unless the weights are large enough to need them. */
static Lookahead plan_fetching(const Winograd *s, const Job *job, Blocks blocks) {
    enum { LARGE_WEIGHTS = 1 << 20 };
    const Panels *p = panels_of(s);
    int64_t panels = count_panels(s, &blocks.block);
    if (s->weights != WEIGHTS_STORED || p->size * panels > LARGE_WEIGHTS) return (Lookahead){0};
    Box result = pixels_of(&s->tiling, &blocks.block), input = {.rank = IMAGE_RANK};
    if (next_block(&blocks)) {
        Box next = pixels_of(&s->tiling, &blocks.block);
        input = read_box(&s->tiling.windows, &next, (Span){0, p->depth});
    }
    return plan_lookahead(job->out, &result, job->in, &input, s->sources * s->slices * s->points * panels);
}

static void fill_class(const Job *job, const PixelClass *class) {
    const Winograd *s = state_of(job->node);
    s += class - s->geometry.classes;
    Box tiles = tiles_of(&s->tiling, job->box);
    Blocks blocks = first_tiles(s, &tiles);
    Pass pass = {s, job, &blocks.block, winograd_scratch(s, &blocks.block, &(Workspace){job->scratch})};
    do {
        pass.lookahead = plan_fetching(s, job, blocks);
        fill_block(&pass);
        Box pixels = pixels_of(&s->tiling, pass.block);
        run_tail(&s->epilogue, job, &pixels, pass.scratch.registers);
    } while (next_block(&blocks));
}

bool winograd_fill(const Job *job) {
    const Winograd *s = state_of(job->node);
    return fill_classes(&s->geometry, job, fill_class);
}

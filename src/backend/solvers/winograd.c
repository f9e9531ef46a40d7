/* Winograd convolution, fused: a block of tiles is transformed, multiplied point by point and transformed back while it
 * is in cache.
 *
 * Even variants store the transformed weights. Odd ones transform them on the way, a slice at a time, which is faster
 * where fetching four times the bytes would take longer than that, and needs no more memory than the filter. Both keep
 * the filter itself, to recompute any tile that is not finite: the transforms would smear an infinity over all of it.
 *
 * Taps on an axis that the form does not transform are "sources": further channels, read at another position. */
#include <math.h>

#include "backend/solvers/geometry.h"

enum { FORMS = 8 };

typedef struct {
    Epilogue epilogue;
    Geometry geometry;
    const WinogradForm *form;
    bool stores_transform;
    int64_t points, taps, sources; /* taps per source */
    int64_t slice, slices;         /* the channels that one GEMM sums, and how many such parts a source has */
    int64_t outputs[IMAGE_RANK];   /* per tile */
    Shape result;
} Winograd;

static const Panels *panels_of(const Winograd *s) { return &s->geometry.panels; }
static int64_t filter_floats(const Winograd *s) {
    return panels_of(s)->taps * panels_of(s)->depth * panels_of(s)->width;
}
static int64_t slice_depth(const Winograd *s, int64_t slice) {
    return min64(s->slice, panels_of(s)->depth - slice % s->slices * s->slice);
}
static int64_t slice_start(const Winograd *s, int64_t slice) {
    return slice / s->slices * panels_of(s)->depth + slice % s->slices * s->slice;
}

/* ---- Weights: a panel is the filter as [source][channel][tap][width], then perhaps [slice][point][channel][width]
 * ---- */

static const float *filter_slice(const Winograd *s, const float *panel, int64_t slice) {
    return panel + slice_start(s, slice) * s->taps * panels_of(s)->width;
}

static int64_t stored_slice(const Winograd *s, int64_t slice) {
    return filter_floats(s) + slice_start(s, slice) * s->points * panels_of(s)->width;
}

static bool run_pack(const Job *job) {
    const Winograd *s = state_of(job->node);
    const Panels *p = panels_of(s);
    for (int64_t i = job->box->axis[0].lo; i < job->box->axis[0].hi; i++) {
        float *panel = floats_at(job->out, job->out->offset + i * p->size);
        pack_panel(p, job->node->in[0], job->in, i, s->taps, panel);
        for (int64_t slice = 0; s->stores_transform && slice < s->sources * s->slices; slice++)
            s->form->transform_weights(filter_slice(s, panel, slice), slice_depth(s, slice), p->width,
                                       panel + stored_slice(s, slice), slice_depth(s, slice) * p->width);
    }
    return true;
}

/* ---- Tiles ---- */

static Box tiles_of(const Winograd *s, const Box *pixels) {
    Box tiles = *pixels;
    for (int axis = HEIGHT; axis <= WIDTH; axis++)
        tiles.axis[axis] =
            (Span){pixels->axis[axis].lo / s->outputs[axis], ceil_div(pixels->axis[axis].hi, s->outputs[axis])};
    return tiles;
}

static Box pixels_of(const Winograd *s, const Box *tiles) {
    Box pixels = *tiles;
    for (int axis = HEIGHT; axis <= WIDTH; axis++)
        pixels.axis[axis] = (Span){tiles->axis[axis].lo * s->outputs[axis],
                                   min64(tiles->axis[axis].hi * s->outputs[axis], s->result.dim[axis])};
    return pixels;
}

/* Small weights stay in cache, so a block is what keeps the tiles there. Large ones are paid for once per block. */
static Blocks first_tiles(const Winograd *s, const Box *tiles) {
    enum { SMALL_WEIGHTS = 80 << 10, FEW = 16, SOME = 32, MANY = 64 };
    int64_t weights = s->points * s->sources * panels_of(s)->depth * panels_of(s)->columns;
    return first_block(tiles, !s->stores_transform ? MANY : weights <= SMALL_WEIGHTS ? FEW : SOME);
}

/* Points lie an odd number of cache lines apart, so that a tile's do not compete for one set. */
static int64_t point_stride(int64_t floats) { return (ceil_div(floats, 16) | 1) * 16; }

typedef struct {
    float *inputs;  /* [slice][point][tile][channel] */
    float *weights; /* [point][channel][width], of one slice */
    float *sums;    /* [point][tile][width] */
    void *registers;
    int64_t input_stride, weight_stride, sum_stride;
} Scratch;

static Scratch scratch_for(const Winograd *s, int64_t tiles, Workspace *workspace) {
    int64_t width = panels_of(s)->width;
    Scratch scratch = {.input_stride = point_stride(tiles * s->slice),
                       .weight_stride = point_stride(s->slice * width),
                       .sum_stride = point_stride(tiles * width)};
    scratch.inputs = TAKE(workspace, float, s->sources * s->slices * s->points * scratch.input_stride);
    scratch.weights = TAKE(workspace, float, s->stores_transform ? 0 : s->points *scratch.weight_stride);
    scratch.sums = TAKE(workspace, float, s->points *scratch.sum_stride);
    scratch.registers = take_registers(&s->epilogue, workspace);
    return scratch;
}

static Cost cost(const Node *node, const Box *box) {
    const Winograd *s = state_of(node);
    const Panels *p = panels_of(s);
    Box pixels = lifted_box(box), tiles = tiles_of(s, &pixels), block = first_tiles(s, &tiles).block;
    int64_t count = rows_of(&block), columns = length(columns_of(box)), slices = s->sources * s->slices,
            lanes = p->kernels->lanes;
    Workspace workspace = {0};
    scratch_for(s, count, &workspace);
    double in = (double)(s->sources * ceil_div(p->depth, lanes)), out = (double)ceil_div(columns, lanes);
    double per_vector = 1 + 0.4 * sqrt((double)s->points);
    double per_point =
        (double)slices * gemm_cycles(p->kernels, count, columns, p->width, ceil_div(p->depth, s->slices)) +
        per_vector * (double)count * (in + out) + (s->stores_transform ? 0 : 2 * in * (double)lanes * out);
    double blocks = (double)rows_of(&tiles) / (double)count;
    return (Cost){CYCLE * blocks * (double)s->points * per_point + tail_seconds(&s->epilogue, box), workspace.bytes};
}

/* ---- The three stages ---- */

/* The input that a source of a tile reads: only what the tile's real outputs need. */
static Patch input_patch(const Winograd *s, const Tensor *x, const Shape *tile, int64_t source) {
    const Taps *taps = s->geometry.classes->taps;
    const Shape *input = &s->geometry.input;
    Patch patch = {.row_stride = x->strides[HEIGHT], .pixel_stride = x->strides[WIDTH]};
    int64_t start[IMAGE_RANK];
    bool exists = true;
    for (int axis = WIDTH; axis >= DEPTH; axis--) {
        int64_t first = tile->dim[axis] * s->outputs[axis], reach = 1, tap = 0;
        if (s->outputs[axis] > 1) {
            reach = min64(s->outputs[axis], s->result.dim[axis] - first) + taps[axis].size - 1;
        } else if (source) {
            tap = source % taps[axis].size;
            source /= taps[axis].size;
        }
        int64_t position = tap_position(taps[axis], first, tap);
        int64_t lo = clamp64(-position, 0, reach), hi = clamp64(input->dim[axis] - position, lo, reach);
        exists &= lo < hi;
        start[axis] = position + lo;
        if (axis == DEPTH) break;
        patch.lo[axis - HEIGHT] = (int)lo;
        patch.hi[axis - HEIGHT] = (int)hi;
    }
    if (!exists) return (Patch){x->data};
    patch.first = pixel_at(x, tile->dim[BATCH], start[DEPTH], start[HEIGHT], start[WIDTH]);
    return patch;
}

static void transform_inputs(const Winograd *s, const Tensor *x, const Box *block, const Scratch *scratch) {
    Shape tile = box_start(block);
    tile.rank = CHANNEL;
    float *first = scratch->inputs;
    do {
        float *to = first;
        for (int64_t source = 0; source < s->sources; source++) {
            Patch patch = input_patch(s, x, &tile, source);
            for (int64_t left = panels_of(s)->depth; left > 0;
                 left -= s->slice, to += s->points * scratch->input_stride) {
                s->form->transform_input(&patch, min64(left, s->slice), to, scratch->input_stride);
                patch.first += s->slice;
            }
        }
        first += s->slice;
    } while (next_index(block, &tile));
}

static void multiply_points(const Winograd *s, const float *panel, int64_t tiles, int64_t columns,
                            const Scratch *scratch) {
    const Panels *p = panels_of(s);
    for (int64_t slice = 0; slice < s->sources * s->slices; slice++) {
        Gemm gemm = {.m = tiles,
                     .n = round_up(columns, p->kernels->lanes),
                     .taps = 1,
                     .depth = slice_depth(s, slice),
                     .a_row = s->slice,
                     .a_step = 1,
                     .b_step = p->width,
                     .c_row = p->width,
                     .finish = {.addend_stride = p->width, .lo = -INFINITY, .hi = INFINITY}};
        const float *weights = scratch->weights, *filter = filter_slice(s, panel, slice),
                    *upcoming = filter + gemm.depth * s->taps * p->width;
        int64_t stride = scratch->weight_stride, fetched = gemm.depth * s->taps * p->width / s->points;
        if (s->stores_transform) {
            weights = panel + stored_slice(s, slice);
            fetched = stride = gemm.depth * p->width;
            upcoming = weights + stride;
        } else {
            s->form->transform_weights(filter, gemm.depth, p->width, scratch->weights, stride);
        }
        gemm.upcoming_bytes = fetched * (int64_t)sizeof(float);
        for (int64_t point = 0; point < s->points; point++) {
            gemm.a = scratch->inputs + (slice * s->points + point) * scratch->input_stride;
            gemm.b = weights + point * stride;
            gemm.c = scratch->sums + point * scratch->sum_stride;
            gemm.finish.addend = slice ? gemm.c : NULL;
            gemm.upcoming = upcoming + point * fetched;
            p->kernels->gemm(&gemm);
        }
    }
}

/* One pixel of a tile by the direct formula, for a vector of channels. `sums` holds the partial result. */
static void recompute_pixel(const Winograd *s, const Job *job, const Shape *tile, const Shape *at, const float *filter,
                            int64_t columns, float *sums) {
    static const float zero;
    const Panels *p = panels_of(s);
    int64_t across = s->form->axis[1].points - s->form->axis[1].outputs + 1;
    Gemm gemm = {.m = 1,
                 .n = columns,
                 .taps = 1,
                 .depth = p->depth,
                 .b_step = s->taps * p->width,
                 .c = sums,
                 .finish = {NULL, sums, 0, -INFINITY, INFINITY}};
    memset(sums, 0, columns * sizeof *sums);
    for (int64_t source = 0; source < s->sources; source++) {
        Patch x = input_patch(s, job->in, tile, source);
        for (int64_t tap = 0; tap < s->taps; tap++) {
            int64_t i = at->dim[HEIGHT] % s->outputs[HEIGHT] + tap / across - x.lo[0],
                    j = at->dim[WIDTH] % s->outputs[WIDTH] + tap % across - x.lo[1];
            gemm.a_step = is_inside(i, x.hi[0] - x.lo[0]) && is_inside(j, x.hi[1] - x.lo[1]);
            gemm.a = gemm.a_step ? x.first + i * x.row_stride + j * x.pixel_stride : &zero;
            gemm.b = filter + (source * p->depth * s->taps + tap) * p->width;
            p->kernels->gemm(&gemm);
        }
    }
    /* One times the sums is the sums, finished. */
    p->kernels->gemm(&(Gemm){.m = 1,
                             .n = columns,
                             .taps = 1,
                             .depth = 1,
                             .a = &(float){1},
                             .b_step = 1,
                             .b = sums,
                             .c = floats_at(job->out, offset_at(job->out, at)),
                             .finish = finish_at(&s->epilogue, job, at, WIDTH)});
}

static void recompute_tile(const Winograd *s, const Job *job, const Shape *tile, const float *panel, Span columns,
                           uint32_t vectors, float *sums) {
    int lanes = panels_of(s)->kernels->lanes;
    Box one = {.rank = IMAGE_RANK};
    for (int axis = 0; axis < CHANNEL; axis++) one.axis[axis] = (Span){tile->dim[axis], tile->dim[axis] + 1};
    Box pixels = pixels_of(s, &one);
    for (int64_t column = 0; vectors; vectors >>= 1, column += lanes) {
        pixels.axis[CHANNEL] = (Span){columns.lo + column, columns.lo + column + 1};
        Shape at = box_start(&pixels);
        for (bool more = vectors & 1; more; more = next_index(&pixels, &at))
            recompute_pixel(s, job, tile, &at, panel + column, min64(lanes, length(columns) - column), sums);
    }
}

static void transform_outputs(const Winograd *s, const Job *job, const Box *block, const float *panel, Span columns,
                              const Scratch *scratch) {
    const Tensor *out = job->out;
    Shape tile = box_start(block);
    tile.rank = CHANNEL;
    float *sums = scratch->sums;
    do {
        Shape at = SHAPE(tile.dim[BATCH], tile.dim[DEPTH], tile.dim[HEIGHT] * s->outputs[HEIGHT],
                         tile.dim[WIDTH] * s->outputs[WIDTH], columns.lo);
        Patch y = {floats_at(out, offset_at(out, &at)), out->strides[HEIGHT], out->strides[WIDTH]};
        for (int axis = HEIGHT; axis <= WIDTH; axis++)
            y.hi[axis - HEIGHT] = (int)min64(s->outputs[axis], s->result.dim[axis] - at.dim[axis]);
        Finish finish = finish_at(&s->epilogue, job, &at, WIDTH);
        uint32_t failed = s->form->transform_output(sums, scratch->sum_stride, length(columns), &y, &finish);
        if (failed) recompute_tile(s, job, &tile, panel, columns, failed, sums);
        sums += panels_of(s)->width;
    } while (next_index(block, &tile));
}

static bool run(const Job *given) {
    ImageJob lifted;
    lift_job(given, &lifted);
    const Job *job = &lifted.job;
    const Winograd *s = state_of(job->node);
    const Panels *p = panels_of(s);
    Box tiles = tiles_of(s, job->box);
    Blocks blocks = first_tiles(s, &tiles);
    const Box *block = &blocks.block;
    Scratch scratch = scratch_for(s, rows_of(block), &(Workspace){job->scratch});
    do {
        transform_inputs(s, job->in, block, &scratch);
        for (int64_t column = tiles.axis[CHANNEL].lo; column < tiles.axis[CHANNEL].hi; column += p->width) {
            const float *panel = floats_at(&job->in[1], job->in[1].offset + column / p->width * p->size);
            Span columns = {column, min64(column + p->width, p->columns)};
            multiply_points(s, panel, rows_of(block), length(columns), &scratch);
            transform_outputs(s, job, block, panel, columns, &scratch);
        }
        Box pixels = pixels_of(s, block);
        run_tail(&s->epilogue, job, &pixels, scratch.registers);
    } while (next_block(&blocks));
    return true;
}

/* ---- The offer ---- */

static bool suits(WinogradAxis axis, Taps taps) {
    return axis.points == 1 || (taps.size == axis.points - axis.outputs + 1 && taps.stride == 1 && taps.dilation == 1);
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    enum { STORED_SLICE = 128, TRANSFORMED_SLICE = 32 };
    const Node *node = problem->node;
    const Kernels *kernels = problem->cpu->kernels;
    const WinogradForm *form = &kernels->winograd_forms[problem->variant / 2];
    if (problem->exact) return "is ruled out by the exact math mode";
    if (node->conv.groups > 1) return "is grouped";
    if (node->conv.direction == CONV_BACKWARD_WEIGHTS ||
        volume(&node->in[1]->shape) == last_extent(node) * last_extent(node->in[0]))
        return "has no filter to transform";
    Geometry geometry;
    const char *why_not = find_geometry(problem, &geometry);
    if (why_not) return why_not;
    const Taps *taps = geometry.classes->taps;
    if (geometry.is_strided_backward || !suits(form->axis[0], taps[HEIGHT]) || !suits(form->axis[1], taps[WIDTH]) ||
        (form->axis[1].points == 1 && taps[WIDTH].size > 1))
        return "has a filter that the tile does not fit";

    Winograd *s = NEW(problem->pool, Winograd, 1);
    *s = (Winograd){.geometry = geometry,
                    .form = form,
                    .stores_transform = problem->variant % 2 == 0,
                    .points = 1,
                    .taps = 1,
                    .outputs = {1, 1, form->axis[0].outputs, form->axis[1].outputs, 1},
                    .result = lifted_shape(&node->shape)};
    for (int i = 0; i < 2; i++) {
        s->points *= form->axis[i].points;
        s->taps *= form->axis[i].points - form->axis[i].outputs + 1;
    }
    Panels *p = &s->geometry.panels;
    s->sources = p->taps / s->taps;
    s->slice = round_up(ceil_div(p->depth, ceil_div(p->depth, s->stores_transform ? STORED_SLICE : TRANSFORMED_SLICE)),
                        kernels->lanes);
    s->slices = ceil_div(p->depth, s->slice);
    offer_pack(p, panel_width(kernels, p->columns), proposal);
    if (s->stores_transform) p->size += s->sources * p->depth * s->points * p->width;
    proposal->packed.dim[1] = proposal->pack.grain.dim[1] = p->size;
    proposal->pack.run = run_pack;
    proposal->pack.state = s;

    Shape grain = row_grain(node, p->width);
    for (int axis = WIDTH, own = grain.rank - 2; axis >= HEIGHT && own > 0; axis--, own--)
        grain.dim[own] = s->outputs[axis];
    set_offer(proposal, grain, cost, run, s);
    proposal->dense_inputs = 1;
    why_not = plan_epilogue(problem, true, &s->epilogue);
    proposal->offer.overwrites = overwritable_addend(&s->epilogue);
    return why_not;
}

const Solver winograd_solver = {"winograd", PRIM_CONV, .variants = 2 * FORMS, .propose = propose};

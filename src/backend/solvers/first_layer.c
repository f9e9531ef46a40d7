/* With a few channels, a tap is too short to be a GEMM's depth. So a strip of the input is copied channels-last, from
 * any layout and with its padding; there a whole row of the filter reads consecutive floats. */
#include "backend/solvers/geometry.h"

enum { MAX_CHANNELS = 8, STRIP_PIXELS = 512, BLOCK_FLOATS = 32 << 10 };

typedef struct {
    Epilogue epilogue;
    Geometry geometry;
    Panels rows; /* the same pack, seen with a tap per filter row */
} FirstLayer;

static Span read_span(Taps taps, Span outputs) {
    return (Span){tap_position(taps, outputs.lo, 0), tap_position(taps, outputs.hi - 1, taps.size - 1) + 1};
}

/* A block has whole lines, or part of one, and lies in one image. */
static Blocks first_strip(const Box *box) {
    int64_t pixels = max64(STRIP_PIXELS, BLOCK_FLOATS / max64(length(columns_of(box)), 16));
    return first_block(box, min64(pixels, length(box->axis[HEIGHT]) * length(box->axis[WIDTH])));
}

typedef struct {
    float *strip; /* [row][tap along the depth][column][channel] */
    void *registers;
} Scratch;

static Scratch scratch_for(const FirstLayer *s, const Box *block, Workspace *workspace) {
    const Taps *taps = s->geometry.classes->taps;
    int64_t pixels =
        length(read_span(taps[HEIGHT], block->axis[HEIGHT])) * length(read_span(taps[WIDTH], block->axis[WIDTH]));
    float *strip = TAKE(workspace, float, pixels *taps[DEPTH].size * s->geometry.panels.depth);
    return (Scratch){strip, take_registers(&s->epilogue, workspace)};
}

static Cost cost(const Node *node, const Box *box) {
    const FirstLayer *s = state_of(node);
    Box lifted = lifted_box(box), block = first_strip(&lifted).block;
    Workspace workspace = {0};
    scratch_for(s, &block, &workspace);
    double copying = CYCLE * (double)ceil_div(rows_of(box), rows_of(&block)) * (double)workspace.bytes / 16;
    return (Cost){multiply_seconds(node, box, &s->rows, (double)s->rows.taps) + copying +
                      tail_seconds(&s->epilogue, box),
                  workspace.bytes};
}

/* `from` is the first of the pixels that are `inside` the input. */
static void copy_row(const FirstLayer *s, const Tensor *x, float *from, Span inside, Span across, float *row) {
    int64_t channels = s->geometry.input.dim[CHANNEL];
    float *to = row + (inside.lo - across.lo) * channels, *end = to + length(inside) * channels;
    memset(row, 0, (to - row) * sizeof *row);
    if (x->strides[WIDTH] == channels && (channels == 1 || x->strides[CHANNEL] == 1))
        memcpy(to, from, (end - to) * sizeof *to);
    else
        s->rows.kernels->copy(&(Matrix){to, channels, 1}, &(Matrix){from, x->strides[WIDTH], x->strides[CHANNEL]},
                              length(inside), channels);
    memset(end, 0, (across.hi - inside.hi) * channels * sizeof *end);
}

static void copy_strip(const FirstLayer *s, const Tensor *x, const Box *block, Span down, Span across, float *row) {
    const int64_t *input = s->geometry.input.dim;
    Taps deep = s->geometry.classes->taps[DEPTH];
    Span inside = {max64(across.lo, 0), min64(across.hi, input[WIDTH])};
    for (int64_t h = down.lo, pitch = length(across) * input[CHANNEL]; h < down.hi; h++) {
        for (int64_t tap = 0; tap < deep.size; tap++, row += pitch) {
            int64_t d = tap_position(deep, block->axis[DEPTH].lo, tap);
            if (length(inside) > 0 && is_inside(d, input[DEPTH]) && is_inside(h, input[HEIGHT]))
                copy_row(s, x, pixel_at(x, block->axis[BATCH].lo, d, h, inside.lo), inside, across, row);
            else
                memset(row, 0, pitch * sizeof *row);
        }
    }
}

static bool run(const Job *given) {
    ImageJob lifted;
    lift_job(given, &lifted);
    const Job *job = &lifted.job;
    const FirstLayer *s = state_of(job->node);
    const Taps *taps = s->geometry.classes->taps;
    Windows on_input = class_windows(&s->geometry, s->geometry.classes);
    Blocks blocks = first_strip(job->box);
    const Box *block = &blocks.block;
    Scratch scratch = scratch_for(s, block, &(Workspace){job->scratch});
    do {
        Span down = read_span(taps[HEIGHT], block->axis[HEIGHT]), across = read_span(taps[WIDTH], block->axis[WIDTH]);
        copy_strip(s, job->in, block, down, across, scratch.strip);
        int64_t channels = s->geometry.panels.depth, pitch = length(across) * channels;
        int64_t strides[IMAGE_RANK] = {
            [HEIGHT] = taps[HEIGHT].stride * taps[DEPTH].size * pitch, taps[WIDTH].stride * channels, 1};
        Tensor windows = {scratch.strip,
                          -block->axis[HEIGHT].lo * strides[HEIGHT] - block->axis[WIDTH].lo * strides[WIDTH], strides};
        Lookahead lookahead = fetch_next_input(&on_input, job->in, blocks, length(block->axis[HEIGHT]));
        LeftOperand left = {&windows, .tap_stride = taps[HEIGHT].dilation * pitch, .taps = s->rows.taps, &lookahead};
        multiply_block(job, block, &s->rows, &s->epilogue, &left, NULL);
        run_tail(&s->epilogue, job, block, scratch.registers);
    } while (next_block(&blocks));
    return true;
}

/* Puts the rows of a 3-D filter in the order in which the strip has them. */
static void order_rows(Pool *pool, Panels *panels, const Taps *taps) {
    int64_t *order = NEW(pool, int64_t, panels->taps), across = taps[WIDTH].size;
    for (int64_t i = 0; i < panels->taps; i++) {
        int64_t row = i / across;
        int64_t tap = (row % taps[DEPTH].size * taps[HEIGHT].size + row / taps[DEPTH].size) * across + i % across;
        order[i] = panels->tap_order ? panels->tap_order[tap] : tap;
    }
    panels->tap_order = order;
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    enum { MAX_SPREAD = 32 };
    if (last_extent(problem->node->in[0]) > MAX_CHANNELS) return "has more than 8 input channels";
    if (is_pointwise(problem->node, problem->node->conv.taps) && has_dense_rows(problem->node->in[0]))
        return "is a matrix product as it lies";
    FirstLayer *s = NEW(problem->pool, FirstLayer, 1);
    const char *why_not = find_geometry(problem, &s->geometry);
    if (why_not) return why_not;
    Panels *panels = &s->geometry.panels;
    const Taps *taps = s->geometry.classes->taps;
    if (panels->groups > 1 || s->geometry.is_strided_backward) return "is grouped, or a strided backward convolution";
    if (taps[WIDTH].dilation > 1 || (taps[DEPTH].size > 1 && taps[HEIGHT].dilation > 1) ||
        max64(max64(taps[HEIGHT].dilation, taps[HEIGHT].stride), taps[WIDTH].stride) > MAX_SPREAD)
        return "has taps too far apart";
    order_rows(problem->pool, panels, taps);
    offer_pack(panels, panel_width(panels->kernels, panels->columns), proposal);
    s->rows = *panels;
    s->rows.taps = taps[HEIGHT].size * taps[DEPTH].size;
    s->rows.depth *= taps[WIDTH].size;
    set_offer(proposal, row_grain(problem->node, panels->width), cost, run, s);
    why_not = plan_epilogue(problem, true, &s->epilogue);
    proposal->offer.overwrites = overwritable_addend(&s->epilogue);
    return why_not;
}

const Solver first_layer_solver = {"first_layer", PRIM_CONV, .variants = 1, .propose = propose};

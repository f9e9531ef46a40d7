/* Depthwise convolution of bytes. Four rows of the window are interleaved, so that a lane holds a channel of all four,
 * and one instruction multiplies them. */
#include "backend/solvers/byte_panels.h"

enum { STRETCH = 28 }; /* the most pixels of a line that are staged at once */

/* A strip has [four rows][column][channel of the panel][4 bytes], and a panel [four rows][tap][channel][4 bytes]. */
typedef struct {
    ByteProduct product;
    const Taps *taps;
    int64_t quad_rows, strip_columns;
    int64_t row_offsets[STRETCH], *tap_offsets;
} Depthwise;

static const Panels *panels_of(const Depthwise *s) { return &s->product.geometry.panels; }
static int64_t taps_of(const Depthwise *s) { return s->quad_rows * s->taps[WIDTH].size; }
static int64_t columns_read(Taps taps, int64_t pixels) {
    return tap_position(taps, pixels - 1, taps.size - 1) + taps.pad + 1;
}

static bool run_pack(const Job *job) {
    const Depthwise *s = state_of(job->node);
    const Panels *p = panels_of(s);
    int64_t across = s->taps[WIDTH].size, stride = job->in->strides[p->column_axis];
    for (int64_t i = job->box->axis[0].lo; i < job->box->axis[0].hi; i++) {
        uint32_t *panel = (uint32_t *)job->out->data + job->out->offset + i * p->size;
        int64_t pitch = panel_pitch(p, i * p->width);
        memset(panel, 0, p->size * sizeof *panel);
        for (int64_t tap = 0; tap < p->taps; tap++) {
            int64_t row = tap / across;
            uint8_t *to = (uint8_t *)(panel + (1 + row / QUAD * across + tap % across) * pitch) + row % QUAD;
            const uint8_t *from = (const uint8_t *)job->in->data + job->in->offset + i * p->width * stride +
                                  tap_offset(p, job->node->in[0], job->in, tap);
            for (int64_t j = 0; j < min64(p->width, p->columns - i * p->width); j++) to[QUAD * j] = from[j * stride];
        }
        set_column_terms(&s->product, panel, taps_of(s), pitch);
    }
    return true;
}

/* Returns the strip. */
static uint32_t *take_scratch(const Depthwise *s, const Box *box, Workspace *workspace, Sink *sink) {
    take_sink(&s->product, box, workspace, sink);
    return TAKE(workspace, uint32_t, s->quad_rows * s->strip_columns * panels_of(s)->width);
}

static Cost cost(const Node *node, const Box *box) {
    enum { PER_STRETCH = 100 };
    const Depthwise *s = state_of(node);
    const Panels *p = panels_of(s);
    Workspace workspace = {0};
    take_scratch(s, box, &workspace, &(Sink){0});
    int64_t width = length(box->axis[box->rank - 2]), columns = length(columns_of(box));
    double per_vector =
        2 * (double)(s->quad_rows * columns_read(s->taps[WIDTH], width)) + 0.7 * (double)(width * taps_of(s));
    double per_line = per_vector * (double)ceil_div(columns, p->kernels->lanes) +
                      (double)(PER_STRETCH * ceil_div(width, STRETCH) * ceil_div(columns, p->width));
    return (Cost){CYCLE * per_line * (double)rows_of(box) / (double)width + finishing_seconds(&s->product, box),
                  workspace.bytes};
}

/* Stages what `pixels` outputs from `at` on read of their `channels`. */
static void stage_strip(const Depthwise *s, const Tensor *x, const Shape *at, int64_t pixels, int64_t channels,
                        uint32_t *strip) {
    const Panels *p = panels_of(s);
    const int64_t *input = s->product.geometry.input.dim;
    int64_t first = tap_position(s->taps[WIDTH], at->dim[WIDTH], 0), count = columns_read(s->taps[WIDTH], pixels);
    int64_t lo = clamp64(-first, 0, count), hi = clamp64(input[WIDTH] - first, lo, count);
    int64_t corner =
        x->offset + at->dim[BATCH] * x->strides[BATCH] + (first + lo) * x->strides[WIDTH] + at->dim[CHANNEL];
    for (int64_t i = 0, j = 0; i < s->taps[DEPTH].size; strip += s->strip_columns * p->width) {
        BytePlanes planes = {.row_stride = x->strides[WIDTH], .flip = s->product.flip, .fill = s->product.fill};
        for (int plane = 0; plane < QUAD && i < s->taps[DEPTH].size; plane++) {
            int64_t d = tap_position(s->taps[DEPTH], at->dim[DEPTH], i),
                    h = tap_position(s->taps[HEIGHT], at->dim[HEIGHT], j);
            if (lo < hi && is_inside(d, input[DEPTH]) && is_inside(h, input[HEIGHT]))
                planes.planes[plane] =
                    (const char *)x->data + (corner + d * x->strides[DEPTH] + h * x->strides[HEIGHT]);
            if (++j == s->taps[HEIGHT].size) i++, j = 0;
        }
        if (lo) memset(strip, planes.fill, lo * p->width * sizeof *strip);
        p->kernels->interleave_bytes(&planes, strip + lo * p->width, p->width, hi - lo, channels);
        if (hi < count) memset(strip + hi * p->width, planes.fill, (count - hi) * p->width * sizeof *strip);
    }
}

/* The block has the channels of one panel. */
static void fill_block(const Job *job, const Box *block, uint32_t *strip, Sink *sink) {
    const Depthwise *s = state_of(job->node);
    const Panels *p = panels_of(s);
    Span channels = block->axis[CHANNEL], across = block->axis[WIDTH];
    ByteGemm gemm = {.n = length(channels),
                     .taps = taps_of(s),
                     .quads = 1,
                     .a = (const uint8_t *)strip,
                     .row_offsets = s->row_offsets,
                     .tap_offsets = s->tap_offsets,
                     .b = (const uint32_t *)job->in[1].data + job->in[1].offset + channels.lo / p->width * p->size};
    Shape line = box_start(block);
    line.rank = WIDTH;
    open_block(&s->product, job, block, sink);
    do {
        Shape at = line;
        for (at.rank = IMAGE_RANK; at.dim[WIDTH] < across.hi; at.dim[WIDTH] += gemm.m) {
            gemm.m = min64(STRETCH, across.hi - at.dim[WIDTH]);
            stage_strip(s, job->in, &at, gemm.m, gemm.n, strip);
            aim_gemm(sink, &at, WIDTH, &gemm);
            p->kernels->byte_lanes(&gemm);
        }
    } while (next_index(block, &line));
    close_block(&s->product, job, block, sink);
}

static bool run(const Job *given) {
    enum { BLOCK_PIXELS = 256 };
    ImageJob lifted;
    lift_job(given, &lifted);
    const Job *job = &lifted.job;
    const Depthwise *s = state_of(job->node);
    Sink sink = {rescaling_for(&s->product.epilogue, job)};
    uint32_t *strip = take_scratch(s, job->box, &(Workspace){job->scratch}, &sink);
    Blocks blocks = first_block(job->box, min64(s->product.sum_rows, BLOCK_PIXELS));
    do {
        Box part = blocks.block;
        for (Span all = part.axis[CHANNEL], *channels = &part.axis[CHANNEL]; channels->lo < all.hi;
             channels->lo = channels->hi) {
            channels->hi = min64(channels->lo + panels_of(s)->width, all.hi);
            fill_block(job, &part, strip, &sink);
        }
    } while (next_block(&blocks));
    return true;
}

static void list_offsets(Pool *pool, Depthwise *s) {
    Taps across = s->taps[WIDTH];
    int64_t column_bytes = QUAD * panels_of(s)->width;
    for (int i = 0; i < STRETCH; i++) s->row_offsets[i] = i * across.stride * column_bytes;
    s->tap_offsets = NEW(pool, int64_t, taps_of(s));
    for (int64_t tap = 0; tap < taps_of(s); tap++)
        s->tap_offsets[tap] =
            (tap / across.size * s->strip_columns + tap % across.size * across.dilation) * column_bytes;
}

static const char *propose(const Problem *problem, Proposal *proposal) {
    enum { WIDEST_STRIP = 1 << 14, MOST_VECTORS = 3 };
    const Node *node = problem->node;
    if (!multiplies_quads(node) || !is_int8(node->in[0]->dtype)) return "does not multiply bytes by signed bytes";
    if (node->conv.groups != last_extent(node) || node->conv.groups != last_extent(node->in[0]))
        return "is not depthwise";
    Depthwise *s = NEW(problem->pool, Depthwise, 1);
    s->product.geometry = geometry_of(problem);
    if (s->product.geometry.is_strided_backward) return "is a strided backward convolution";
    s->taps = s->product.geometry.classes->taps;
    s->quad_rows = ceil_div(s->taps[DEPTH].size * s->taps[HEIGHT].size, QUAD);
    s->strip_columns = columns_read(s->taps[WIDTH], min64(STRETCH, node->shape.dim[node->shape.rank - 2]));
    if (max64(s->strip_columns, s->taps[WIDTH].stride) > WIDEST_STRIP) return "has taps too far apart";
    /* To the pack, the groups are the columns of one filter. */
    Panels *p = &s->product.geometry.panels;
    p->columns = p->groups;
    p->groups = 1;
    p->column_axis = node->shape.rank - 1;
    offer_pack(p, min64(panel_width(p->kernels, p->columns), MOST_VECTORS * p->kernels->lanes), proposal);
    replace_pack(p, (1 + taps_of(s)) * p->width, run_pack, s, proposal);
    list_offsets(problem->pool, s);
    set_offer(proposal, row_grain(node, p->width), cost, run, s);
    proposal->dense_inputs = 1;
    return plan_byte_product(problem, taps_of(s), &s->product, proposal);
}

const Solver int8_depthwise_solver = {"int8_depthwise", PRIM_CONV, .variants = 1, .propose = propose};

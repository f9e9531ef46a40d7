#include "backend/solvers/geometry.h"

/* Tap k reaches pixel p from output (p + pad - k * dilation) / stride, if that is whole. */
Taps backward_taps(Taps forward, int64_t pixel, TapRange *range) {
    int64_t common = gcd(forward.stride, forward.dilation), k = forward.size - 1;
    while (k >= 0 && (pixel + forward.pad - k * forward.dilation) % forward.stride) k--;
    *range = (TapRange){k, forward.stride / common};
    if (k < 0) return (Taps){0, 1, 1, 0};
    return (Taps){k / range->step + 1, 1, forward.dilation / common,
                  (k * forward.dilation - pixel - forward.pad) / forward.stride};
}

/* Appends the class's taps to `order`. */
static PixelClass backward_class(const Taps *forward, const Shape *pixel, int64_t *order, int64_t *count) {
    PixelClass class = {.first_tap = *count};
    TapRange ranges[IMAGE_RANK];
    Box taps = {.rank = CHANNEL};
    for (int axis = 0; axis < CHANNEL; axis++) {
        class.first[axis] = pixel->dim[axis];
        class.taps[axis] = backward_taps(forward[axis], pixel->dim[axis], &ranges[axis]);
        taps.axis[axis].hi = class.taps[axis].size;
    }
    class.n_taps = box_volume(&taps);
    Shape tap = box_start(&taps);
    for (int64_t i = 0; i < class.n_taps; i++, next_index(&taps, &tap)) {
        int64_t place = 0;
        for (int axis = 0; axis < CHANNEL; axis++)
            place = place * forward[axis].size + ranges[axis].first - tap.dim[axis] * ranges[axis].step;
        order[(*count)++] = place;
    }
    return class;
}

static void find_backward_classes(const Problem *problem, const Taps *forward, Geometry *g) {
    Shape result = lifted_shape(&problem->node->shape);
    Box remainders = {.rank = CHANNEL};
    for (int axis = 0; axis < CHANNEL; axis++) {
        g->spacing[axis] = forward[axis].stride;
        g->is_strided_backward |= forward[axis].stride > 1;
        remainders.axis[axis].hi = min64(forward[axis].stride, result.dim[axis]);
    }
    g->n_classes = box_volume(&remainders);
    PixelClass *classes = NEW(problem->pool, PixelClass, g->n_classes);
    int64_t *order = NEW(problem->pool, int64_t, g->panels.taps), count = 0;
    Shape pixel = box_start(&remainders);
    for (int64_t i = 0; i < g->n_classes; i++, next_index(&remainders, &pixel))
        classes[i] = backward_class(forward, &pixel, order, &count);
    g->classes = classes;
    g->panels.tap_order = order;
}

Geometry geometry_of(const Problem *problem) {
    const Node *node = problem->node;
    const Conv *conv = &node->conv;
    bool forward = conv->direction == CONV_FORWARD;
    int last = node->shape.rank - 1;
    PixelClass whole = {0};
    lift_taps(conv->taps, node->shape.rank, whole.taps);
    whole.n_taps = whole.taps[DEPTH].size * whole.taps[HEIGHT].size * whole.taps[WIDTH].size;
    Geometry g = {
        .input = lifted_shape(&node->in[0]->shape),
        .spacing = {1, 1, 1, 1, 1},
        .n_classes = 1,
        .panels = {problem->cpu->kernels, .groups = conv->groups, .taps = whole.n_taps,
                   .depth = last_extent(node->in[0]) / conv->groups, .columns = last_extent(node) / conv->groups,
                   .depth_axis = forward ? last - 1 : last, .column_axis = forward ? last : last - 1},
        .zeros = NEW(problem->pool, float, last_extent(node->in[0])),
    };
    if (forward)
        g.classes = pool_copy(problem->pool, &whole, 1, sizeof whole);
    else
        find_backward_classes(problem, whole.taps, &g);
    return g;
}

static double pixels_in(const Node *x) { return (double)volume(&x->shape) / (double)last_extent(x); }

double covered_share(const Node *conv) {
    if (conv->conv.direction != CONV_BACKWARD_DATA) return 1;
    double share = pixels_in(conv->in[0]) / pixels_in(conv);
    for (int i = 0; i < conv->shape.rank - 2; i++) share *= (double)conv->conv.taps[i].stride;
    return share;
}

const char *find_geometry(const Problem *problem, Geometry *g) {
    return has_narrow_weights(problem->node) ? "has narrow weights" : find_float_geometry(problem, g);
}

const char *find_float_geometry(const Problem *problem, Geometry *g) {
    if (core_dtype(problem->node) != SNUG_F32 || multiplies_quads(problem->node)) return "is not in f32";
    if (problem->node->conv.direction == CONV_BACKWARD_WEIGHTS) return "is a weight gradient";
    if (covered_share(problem->node) < 1e-4) return "is nearly all padding";
    *g = geometry_of(problem);
    return NULL;
}

bool has_unreached_pixels(const Geometry *g) {
    for (int64_t c = 0; c < g->n_classes; c++)
        if (!g->classes[c].n_taps) return true;
    return false;
}

Box class_box(const Geometry *g, const PixelClass *class, Box box) {
    for (int axis = DEPTH; axis <= WIDTH; axis++)
        box.axis[axis] = (Span){ceil_div(box.axis[axis].lo - class->first[axis], g->spacing[axis]),
                                ceil_div(box.axis[axis].hi - class->first[axis], g->spacing[axis])};
    return box;
}

/* Makes the job's box, result and epilogue operands count the pixels of one class. */
static void select_class(const Geometry *g, const PixelClass *class, ImageJob *lifted) {
    if (!g->is_strided_backward) return;
    lifted->box = class_box(g, class, lifted->box);
    for (int axis = DEPTH; axis <= WIDTH; axis++) {
        int64_t first = class->first[axis], spacing = g->spacing[axis];
        for (int i = lifted->job.node->n_core; i <= lifted->job.node->n_in; i++) {
            lifted->tensors[i].offset += first * lifted->strides[i][axis];
            lifted->strides[i][axis] *= lifted->box.axis[axis].hi > 1 ? spacing : 1;
        }
    }
}

bool fill_classes(const Geometry *g, const Job *job, void (*fill)(const Job *job, const PixelClass *class)) {
    for (const PixelClass *class = g->classes; class < g->classes + g->n_classes; class ++) {
        ImageJob lifted;
        lift_job(job, &lifted);
        select_class(g, class, &lifted);
        if (box_volume(&lifted.box)) fill(&lifted.job, class);
    }
    return true;
}

bool fill_classes_in_bands(const Geometry *g, const Job *job, void (*fill)(const Job *job, const PixelClass *class)) {
    enum { BAND_FLOATS = 32 << 10, FEWEST_PIXELS = 1024 };
    Blocks bands = first_block(job->box, max64(BAND_FLOATS / length(columns_of(job->box)), FEWEST_PIXELS));
    Job band = *job;
    band.box = g->is_strided_backward ? &bands.block : job->box;
    do fill_classes(g, &band, fill);
    while (g->is_strided_backward && next_block(&bands));
    return true;
}

Windows windows_of(const Problem *problem) {
    Shape input = lifted_shape(&problem->node->in[0]->shape);
    Windows windows = {problem->cpu->kernels, .input = whole_box(&input)};
    lift_taps(problem->node->conv.taps, problem->node->shape.rank, windows.taps);
    return windows;
}

Windows class_windows(const Geometry *g, const PixelClass *class) {
    Windows windows = {g->panels.kernels, .input = whole_box(&g->input)};
    memcpy(windows.taps, class->taps, sizeof windows.taps);
    return windows;
}

/* Points one tap of a line of pixels at its input. `line` is column 0 of the input row, whose `width` is 0 if it is
 * padding. */
static void point_line(const float *line, int64_t width, const float *zeros, int64_t pixel_stride, int64_t column,
                       int64_t stride, int64_t count, const float **rows) {
    for (int64_t i = 0; i < count; i++, column += stride)
        rows[i] = is_inside(column, width) ? line + column * pixel_stride : zeros;
}

void point_block(const Windows *windows, const Tensor *x, const float *zeros, const Box *block, const float **rows) {
    const Taps *taps = windows->taps;
    const Span *input = windows->input.axis;
    int64_t count = length(block->axis[WIDTH]), pitch = rows_of(block);
    Shape at = box_start(block);
    at.rank = WIDTH;
    do {
        const float **tap = rows;
        for (int64_t i = 0; i < taps[DEPTH].size; i++) {
            for (int64_t j = 0; j < taps[HEIGHT].size; j++) {
                int64_t d = tap_position(taps[DEPTH], at.dim[DEPTH], i),
                        h = tap_position(taps[HEIGHT], at.dim[HEIGHT], j);
                bool exists = is_inside(d, input[DEPTH].hi) && is_inside(h, input[HEIGHT].hi);
                const float *line = exists ? pixel_at(x, at.dim[BATCH], d, h, 0) : NULL;
                for (int64_t k = 0; k < taps[WIDTH].size; k++, tap += pitch)
                    point_line(line, exists ? input[WIDTH].hi : 0, zeros, x->strides[WIDTH],
                               tap_position(taps[WIDTH], at.dim[WIDTH], k), taps[WIDTH].stride, count, tap);
            }
        }
        rows += count;
    } while (next_index(block, &at));
}

Box padded_box(const Windows *windows, const Box *pixels, Span channels) {
    Box box = *pixels;
    for (int axis = DEPTH; axis <= WIDTH; axis++) {
        Taps taps = windows->taps[axis];
        box.axis[axis] = (Span){tap_position(taps, pixels->axis[axis].lo, 0),
                                tap_position(taps, pixels->axis[axis].hi - 1, taps.size - 1) + 1};
    }
    box.axis[CHANNEL] = channels;
    return box;
}

Box read_box(const Windows *windows, const Box *pixels, Span channels) {
    Box box = padded_box(windows, pixels, channels);
    for (int axis = DEPTH; axis <= WIDTH; axis++) {
        int64_t extent = windows->input.axis[axis].hi, lo = clamp64(box.axis[axis].lo, 0, extent);
        box.axis[axis] = (Span){lo, clamp64(box.axis[axis].hi, lo, extent)};
    }
    return box;
}

Lookahead fetch_next_input(const Windows *windows, const Tensor *x, Blocks blocks, int64_t calls) {
    bool skips_rows = windows->taps[HEIGHT].stride > windows->taps[HEIGHT].size;
    if (skips_rows || !next_block(&blocks)) return (Lookahead){0};
    Box input = read_box(windows, &blocks.block, windows->input.axis[CHANNEL]);
    return plan_lookahead(x, &input, x, &(Box){IMAGE_RANK}, calls + 1);
}

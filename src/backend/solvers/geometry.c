#include "backend/solvers/geometry.h"

/* The taps first, first - step, ... of one axis, in the order in which a class reads its input. */
typedef struct {
    int64_t first, step;
} TapRange;

static int64_t gcd(int64_t a, int64_t b) { return b ? gcd(b, a % b) : a; }

/* Tap k reaches pixel p from output (p + pad - k * dilation) / stride, if that is whole. */
static Taps backward_taps(Taps forward, int64_t pixel, TapRange *range) {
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

const char *find_geometry(const Problem *problem, Geometry *g) {
    const Node *node = problem->node;
    const Conv *conv = &node->conv;
    if (core_dtype(node) != SNUG_F32) return "is not in f32";
    if (conv->direction == CONV_BACKWARD_WEIGHTS) return "is a weight gradient";
    bool forward = conv->direction == CONV_FORWARD;
    int last = node->shape.rank - 1;
    PixelClass whole = {0};
    lift_taps(conv->taps, node->shape.rank, whole.taps);
    whole.n_taps = whole.taps[DEPTH].size * whole.taps[HEIGHT].size * whole.taps[WIDTH].size;
    *g = (Geometry){
        .input = lifted_shape(&node->in[0]->shape),
        .spacing = {1, 1, 1, 1, 1},
        .n_classes = 1,
        .panels = {problem->cpu->kernels, .groups = conv->groups, .taps = whole.n_taps,
                   .depth = last_extent(node->in[0]) / conv->groups, .columns = last_extent(node) / conv->groups,
                   .depth_axis = forward ? last - 1 : last, .column_axis = forward ? last : last - 1},
    };
    if (forward)
        g->classes = pool_copy(problem->pool, &whole, 1, sizeof whole);
    else
        find_backward_classes(problem, whole.taps, g);
    return NULL;
}

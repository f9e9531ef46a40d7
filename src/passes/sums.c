/* A sum in f32 errs by a little for each term that is added to it in turn. Solvers add blocks of terms, which is enough
 * for any usual layer. A longer sum is halved here until its parts are short, and they are added in pairs. */
#include "passes/match.h"
#include "passes/passes.h"

enum {
    MOST_UNBLOCKED = 512, /* for pools and thin groups, whose kernels add all the taps in turn */
    MOST_BLOCKED = 1 << 15,
    MOST_HALVINGS = 10,
};

static Span half_of(int64_t extent, int half) { return half ? (Span){extent / 2, extent} : (Span){0, extent / 2}; }

/* An even depth has even halves, which a product of bf16 needs. */
static Span half_of_depth(int64_t depth, int half) {
    int64_t middle = round_up(depth / 2, 2);
    return half ? (Span){middle, depth} : (Span){0, middle};
}

static Value part_of(Graph *g, Value x, int axis, Span span) { return slice(g, x, axis, span.lo, length(span), 1); }

static void keep_taps(Taps *taps, Span span) {
    taps->size = length(span);
    taps->pad -= span.lo * taps->dilation;
}

static int64_t count_taps(const Node *node, const Taps *taps, int *longest) {
    double count = 1; /* which may overflow an integer */
    for (int axis = *longest = 0; axis < node->shape.rank - 2; axis++) {
        count *= (double)taps[axis].size;
        if (taps[axis].size > taps[*longest].size) *longest = axis;
    }
    return (int64_t)fmin(count, 0x1p62);
}

/* ---- Each of these makes `node` sum half of its terms, or returns false if it has few enough ---- */

static bool halve_window(Node *node, int half) {
    int axis;
    Taps *taps = node->window.taps;
    if (node->window.fold != FOLD_SUM || count_taps(node, taps, &axis) <= MOST_UNBLOCKED) return false;
    keep_taps(&taps[axis], half_of(taps[axis].size, half));
    return true;
}

/* Attention has its own way, and halves would keep it from being found. */
static bool weighs_values(const Node *product) {
    const Node *x = product->in[0];
    while (is_op(x, OP_CAST)) x = x->in[0];
    return x->prim == PRIM_NORM && x->norm.kind == NORM_SOFTMAX && x->shape.dim[x->shape.rank - 2] >= FEWEST_QUERIES;
}

static bool halve_matmul(Graph *g, Node *node, int half) {
    int last = node->shape.rank - 1;
    int64_t depth = last_extent(node->in[0]),
            blocks = node->n_core > SCALES ? node->in[SCALES]->shape.dim[last - 1] : 1;
    if (depth <= MOST_BLOCKED || weighs_values(node)) return false;
    Span span = blocks > 1 ? half_of(blocks, half) : half_of_depth(depth, half);
    for (int i = SCALES; blocks > 1 && i < node->n_core; i++) node->in[i] = part_of(g, node->in[i], last - 1, span);
    if (blocks > 1) span = (Span){span.lo * (depth / blocks), span.hi * (depth / blocks)};
    node->in[0] = part_of(g, node->in[0], last, span);
    node->in[WEIGHTS] = part_of(g, node->in[WEIGHTS], last - 1, span);
    return true;
}

/* A solver may need a copy of its input, which should not be all of it for each part. */
static void crop_input(Graph *g, Node *conv, int axis) {
    Box all = whole_box(&conv->shape);
    Span read = needed_box(conv, 0, &all).axis[axis];
    if (!length(read)) return;
    conv->in[0] = part_of(g, conv->in[0], axis, read);
    conv->conv.taps[axis - 1].pad += read.lo;
}

static bool halve_conv(Graph *g, Node *node, int half) {
    enum { THIN = 16 };
    int axis, last = node->shape.rank - 1;
    Conv *conv = &node->conv;
    int64_t taps = count_taps(node, conv->taps, &axis), depth = last_extent(node->in[0]) / conv->groups;
    int64_t terms = depth;
    for (int i = 0; i < last - 1; i++) /* backward, a pixel gets at most one tap from each pixel of dy */
        terms *= min64(conv->taps[i].size, conv->direction == CONV_FORWARD ? INT64_MAX : node->in[0]->shape.dim[i + 1]);
    bool is_thin = depth <= THIN && (conv->groups > 1 || depth * last_extent(node) == 1);
    if (terms <= (is_thin ? MOST_UNBLOCKED : MOST_BLOCKED)) return false;
    if (conv->groups == 1 && depth > taps) {
        node->in[0] = part_of(g, node->in[0], last, half_of_depth(depth, half));
        node->in[1] = part_of(g, node->in[1], last - (conv->direction == CONV_FORWARD), half_of_depth(depth, half));
        return true;
    }
    if (taps == 1) return false;
    Span span = half_of(conv->taps[axis].size, half);
    node->in[1] = part_of(g, node->in[1], axis, span);
    keep_taps(&conv->taps[axis], span);
    if (conv->direction == CONV_FORWARD) crop_input(g, node, axis + 1);
    return true;
}

/* Its solvers split the pixels of a small filter themselves. */
static bool halve_weight_gradient(Graph *g, Node *node, int half) {
    enum { MOST_PIXELS = 1 << 17, SMALL_FILTER = 1 << 14, OWN_PARTS = 16 };
    const Shape *dy = &node->in[1]->shape;
    if (volume(dy) / last_extent(node) <= (volume(&node->shape) <= SMALL_FILTER ? OWN_PARTS : 1) * MOST_PIXELS)
        return false;
    int axis = 0;
    while (dy->dim[axis] == 1) axis++;
    Span span = half_of(dy->dim[axis], half);
    node->in[1] = part_of(g, node->in[1], axis, span);
    if (axis)
        node->conv.taps[axis - 1].pad -= span.lo * node->conv.taps[axis - 1].stride;
    else
        node->in[0] = part_of(g, node->in[0], 0, span);
    return true;
}

static bool halve(Graph *g, Node *node, int half) {
    if (node->prim == PRIM_WINDOW) return halve_window(node, half);
    if (node->prim == PRIM_MATMUL) return halve_matmul(g, node, half);
    return (node->conv.direction == CONV_BACKWARD_WEIGHTS ? halve_weight_gradient : halve_conv)(g, node, half);
}

/* KEEP if the sum is short. */
static Value sum_in_halves(Graph *g, const Node *node, int halvings) {
    Value sums[2], in[MAX_OPERANDS];
    for (int half = 0; half < 2; half++) {
        Node part = *node;
        part.name = NULL;
        part.in = memcpy(in, node->in, node->n_in * sizeof(Value));
        if (halvings == MOST_HALVINGS || !halve(g, &part, half)) return KEEP;
        sums[half] = sum_in_halves(g, &part, halvings + 1);
        if (!sums[half]) sums[half] = add_node(g, part);
    }
    return add(g, sums[0], sums[1]);
}

static Value split_sum(Graph *g, Value node, void *context) {
    (void)context;
    bool is_sum = node->prim == PRIM_WINDOW || node->prim == PRIM_MATMUL || node->prim == PRIM_CONV;
    return is_sum && node->dtype == SNUG_F32 && volume(&node->shape) ? sum_in_halves(g, node, 0) : KEEP;
}

void split_long_sums(Graph *g) { rewrite(g, split_sum, NULL); }

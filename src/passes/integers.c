/* A product of dequantised bytes is a product of the bytes themselves, which is exact, with the zero points and the
 * scales applied to its result. */
#include "graph/reference.h"
#include "passes/match.h"
#include "passes/passes.h"

enum { LARGEST_TERM = 255 * 255 };

/* (levels - zero) * scale. The last two broadcast, and each may be NULL. */
typedef struct {
    Value levels, zero, scale;
} Dequantized;

/* Steps over a cast to 16-bit floats and back. */
static Value unrounded(Value x, bool may_skip) {
    bool widens = may_skip && is_op(x, OP_CAST) && is_float(x->in[0]->dtype) && dtypes[x->in[0]->dtype].bits == 16;
    return widens && is_op(x->in[0], OP_CAST) && x->in[0]->in[0]->dtype == SNUG_F32 ? x->in[0]->in[0] : x;
}

/* Whether x is a softmax that was only scaled and rounded since. */
static bool holds_probabilities(const Node *x) {
    enum { MOST_STEPS = 16 };
    for (int steps = 0; steps < MOST_STEPS && x->prim == PRIM_MAP && x->n_in; steps++) x = x->in[0];
    return x->prim == PRIM_NORM && x->norm.kind == NORM_SOFTMAX;
}

static bool find_dequantized(Graph *g, const Node *product, int input, Dequantized *found) {
    Value x = product->in[input];
    /* Any other product of two activations may feed a softmax, which would magnify any change in rounding. */
    bool may_skip = has_weights(product) || holds_probabilities(product->in[0]);
    enum { MOST_VIEWS = 4 };
    Value views[MOST_VIEWS];
    int count = 0;
    for (; count < MOST_VIEWS && is_view(x = unrounded(x, may_skip)); x = x->in[0]) views[count++] = x;
    x = unrounded(x, may_skip);
    bool is_wide = x->dtype == SNUG_F32 || x->dtype == SNUG_S32;
    Value scale = x->dtype == SNUG_F32 ? peel(&x, OP_MUL) : NULL, zero = is_wide ? peel(&x, OP_SUB) : NULL;
    if (is_wide && is_op(x, OP_CAST)) x = x->in[0];
    if (!is_int8(x->dtype)) return false;
    Value parts[] = {x, zero, scale};
    for (int i = 0; i < COUNT(parts); i++) {
        if (!parts[i]) continue;
        if (i && volume(&parts[i]->shape) == 1) {
            parts[i] = reshape(g, parts[i], (Shape){0});
            continue;
        }
        parts[i] = broadcast(g, parts[i], x->shape);
        for (int at = count - 1; at >= 0; at--) parts[i] = same_view(g, views[at], parts[i]);
        if (i) parts[i] = without_repeats(g, parts[i]);
    }
    *found = (Dequantized){parts[0], parts[1], parts[2]};
    return true;
}

/* Lines a parameter up with the product's result. False if it varies within a sum. */
static bool align(Graph *g, const Node *product, int input, Value *parameter) {
    Value p = *parameter;
    int last = product->shape.rank - 1;
    if (!p || volume(&p->shape) == 1) return true;
    if (product->prim == PRIM_MATMUL) return p->shape.dim[last - input] == 1;
    if (input == 1 && product->conv.direction == CONV_BACKWARD_DATA && product->conv.groups == 1)
        return is_per_channel(*parameter = move_axis(g, p, last - 1, last));
    return input == 1 && product->conv.direction == CONV_FORWARD && is_per_channel(p);
}

static bool find_operand(Graph *g, const Node *product, int input, Dequantized *x) {
    return find_dequantized(g, product, input, x) && align(g, product, input, &x->zero) &&
           align(g, product, input, &x->scale);
}

static Value same_product(Graph *g, const Node *product, Value a, Value b) {
    return product->prim == PRIM_MATMUL ? matmul(g, a, b) : convolve(g, &product->conv, a, b, product->shape.dim + 1);
}

static bool is_padded(const Node *conv, int axis) {
    Box all = whole_box(&conv->shape);
    return conv->conv.direction != CONV_FORWARD ||
           !contains((Span){0, conv->in[0]->shape.dim[axis]}, needed_span(conv, 0, axis, &all));
}

/* The product with ones in place of its left operand. It has extent 1 on each axis along which it would not vary. */
static Value column_sums(Graph *g, const Node *product, Value b, bool is_uniform) {
    Node small = *product;
    Shape ones = product->in[0]->shape;
    for (int axis = 0; axis < ones.rank - 1; axis++) {
        bool has_taps = product->prim == PRIM_CONV && axis > 0;
        if (has_taps && !is_uniform && is_padded(product, axis)) continue;
        small.shape.dim[axis] = ones.dim[axis] = 1;
        if (!has_taps) continue;
        Taps *taps = &small.conv.taps[axis - 1];
        *taps = (Taps){ones.dim[axis] = taps->size, 1, 1, 0};
    }
    return same_product(g, &small, broadcast(g, integer(g, SNUG_U8, 1), ones), b);
}

static Value right_ones(Graph *g, const Node *product) {
    Shape shape = product->in[1]->shape;
    bool is_backward = product->prim == PRIM_CONV && product->conv.direction != CONV_FORWARD;
    if (product->prim == PRIM_MATMUL || product->conv.groups == 1) shape.dim[shape.rank - 1 - is_backward] = 1;
    return broadcast(g, integer(g, SNUG_S8, 1), shape);
}

/* Padding that holds the zero point drops out like any other such level, so all pixels have the same column sums. */
static bool pads_with_zero_point(Graph *g, Node *conv, const Dequantized *a) {
    if (conv->prim != PRIM_CONV || conv->conv.direction != CONV_FORWARD || volume(&a->zero->shape) != 1) return false;
    const int32_t *zero = evaluate(g, cast(g, a->zero, SNUG_S32));
    if (!zero || *zero < dtypes[a->levels->dtype].lowest || *zero > dtypes[a->levels->dtype].highest) return false;
    conv->conv.fill = *zero;
    return true;
}

/* Neighbouring groups become one, whose weights are zeros off the diagonal, until they fill a vector. */
static Value merge_groups(Graph *g, Conv *conv, Value w) {
    enum { FEWEST_COLUMNS = 16, MOST_COLUMNS = 128 };
    int64_t depth = w->shape.dim[w->shape.rank - 2], columns = last_extent(w) / conv->groups, merged = 1;
    if (conv->direction != CONV_FORWARD || depth * columns == 1) return w;
    while (conv->groups % merged || (merged * columns < FEWEST_COLUMNS && merged < conv->groups))
        if (++merged * columns > MOST_COLUMNS) return w;
    if (merged == 1) return w;
    conv->groups /= merged;
    Shape shape = w->shape, block = SHAPE(merged, 1, 1, merged, 1);
    Value parts =
        reshape(g, w, SHAPE(volume(&shape) / depth / last_extent(w), 1, depth, conv->groups, merged, columns));
    Value is_own = binary(g, OP_EQUAL, iota(g, SNUG_S32, block, 0), iota(g, SNUG_S32, block, 3));
    shape.dim[shape.rank - 2] *= merged;
    return reshape(g, where(g, is_own, parts, integer(g, w->dtype, 0)), shape);
}

/* (a - zero) b, as a b - zero (1 b). The second term is usually a constant. */
static Value left_centred(Graph *g, const Node *product, const Dequantized *a, Value b) {
    Node own = *product;
    if (own.prim == PRIM_CONV) b = merge_groups(g, &own.conv, b);
    if (!a->zero) return same_product(g, &own, a->levels, b);
    bool is_uniform = pads_with_zero_point(g, &own, a);
    Value sums = same_product(g, &own, a->levels, b);
    return sub(g, sums, mul(g, column_sums(g, &own, b, is_uniform), cast(g, a->zero, SNUG_S32)));
}

/* The kernels want signed bytes on the right. */
static void make_signed(Graph *g, Dequantized *b) {
    enum { MIDDLE = 128 };
    if (b->zero) b->zero = cast(g, b->zero, SNUG_S32);
    if (b->levels->dtype == SNUG_S8) return;
    Shape order = storage_order(&b->levels->shape, &b->levels->strides);
    Value flipped = binary(g, OP_XOR, transpose(g, b->levels, order), integer(g, SNUG_U8, MIDDLE));
    b->levels = transpose(g, cast(g, flipped, SNUG_S8), inverse_order(&order));
    b->zero = sub(g, b->zero ? b->zero : integer(g, SNUG_S32, 0), integer(g, SNUG_S32, MIDDLE));
    const int32_t *zero = volume(&b->zero->shape) == 1 ? evaluate(g, b->zero) : NULL;
    if (zero && !*zero) b->zero = NULL;
}

static Value in_bytes(Graph *g, const Node *product, const Dequantized *a, Dequantized b) {
    make_signed(g, &b);
    Value sums = left_centred(g, product, a, b.levels);
    return b.zero ? sub(g, sums, mul(g, left_centred(g, product, a, right_ones(g, product)), b.zero)) : sums;
}

/* Zero points are whole if they were given as integers. */
static bool is_whole(const Node *zero) {
    if (!zero) return true;
    zero = viewed(zero);
    return !is_float(zero->dtype) || (is_op(zero, OP_CAST) && !is_float(zero->in[0]->dtype));
}

static int64_t terms_per_sum(const Node *product) {
    if (product->prim == PRIM_MATMUL) return last_extent(product->in[0]);
    return volume(&product->in[1]->shape) / last_extent(product);
}

/* The byte kernel would waste its lanes on narrow groups, and merge_groups() widens those of forward ones only. */
static bool suits_floats(const Node *product) {
    enum { WIDEST_GROUP = 8 };
    return product->prim == PRIM_CONV && product->conv.direction != CONV_FORWARD && product->dtype == SNUG_F32 &&
           product->conv.groups > 1 && last_extent(product) <= WIDEST_GROUP * product->conv.groups;
}

static bool could_multiply_bytes(const Node *node) {
    if (node->prim != PRIM_MATMUL && (node->prim != PRIM_CONV || node->conv.direction == CONV_BACKWARD_WEIGHTS))
        return false;
    return volume(&node->shape) && volume(&node->in[0]->shape) && volume(&node->in[1]->shape) &&
           (node->dtype == SNUG_S32 || (node->dtype == SNUG_F32 && terms_per_sum(node) <= INT32_MAX / LARGEST_TERM));
}

static Value multiply_levels(Graph *g, Value node, void *context) {
    (void)context;
    Dequantized a, b;
    if (!could_multiply_bytes(node) || suits_floats(node) || !find_operand(g, node, 0, &a) ||
        !find_operand(g, node, 1, &b) || !is_whole(a.zero) || !is_whole(b.zero))
        return KEEP;
    Value sums = in_bytes(g, node, &a, b);
    Value scale = a.scale && b.scale ? mul(g, a.scale, b.scale) : a.scale ? a.scale : b.scale;
    sums = cast(g, sums, node->dtype);
    return scale ? mul(g, sums, scale) : sums;
}

/* Whether each window has a tap in the input, and so a maximum that is one of its levels. */
static bool has_full_windows(const Node *pool) {
    for (int axis = 1; axis < pool->shape.rank - 1; axis++) {
        Taps taps = pool->window.taps[axis - 1];
        if (taps.dilation > 1 || taps.pad >= taps.size ||
            (pool->shape.dim[axis] - 1) * taps.stride - taps.pad >= pool->in[0]->shape.dim[axis])
            return false;
    }
    return true;
}

/* Whether x is (bytes - zero) * scale with one zero point and one positive scale; if so, finds them. */
static bool is_dequantized_alike(Value x, Dequantized *found) {
    Number factor;
    Value scale = peel(&x, OP_MUL), zero = peel(&x, OP_SUB);
    if (!scale || x->dtype != SNUG_F32 || volume(&scale->shape) != 1 || !is_scalar(scale, &factor) ||
        !(factor.f > 0 && factor.f < INFINITY) || (zero && (volume(&zero->shape) != 1 || !is_whole(zero))) ||
        !is_op(x, OP_CAST) || !is_int8(x->in[0]->dtype))
        return false;
    *found = (Dequantized){x->in[0], zero, scale};
    return true;
}

/* Exporters guard a softmax against NaN, which a quantised one cannot give. */
static bool asks_if_levels_are_nan(const Node *condition) {
    const Node *same = beside(condition, OP_XOR, 1);
    return same && is_op(same, OP_EQUAL) && same->in[0] == same->in[1] &&
           is_dequantized_alike(same->in[0], &(Dequantized){0});
}

/* What only moves or picks elements does so before they are dequantised. */
static Value move_levels(Graph *g, Value node, void *context) {
    (void)context;
    if (is_op(node, OP_SELECT) && asks_if_levels_are_nan(node->in[0])) return broadcast(g, node->in[2], node->shape);
    bool picks = node->prim == PRIM_WINDOW && node->window.fold == FOLD_MAX && has_full_windows(node);
    bool moves = node->prim == PRIM_GATHER || (is_view(node) && node->prim != PRIM_BROADCAST);
    Dequantized x;
    if (node->constant || !(picks || moves) || !is_dequantized_alike(node->in[0], &x)) return KEEP;
    Node moved = *node;
    moved.in = (Value[]){x.levels, node->in[node->n_in - 1]};
    moved.dtype = x.levels->dtype;
    moved.name = NULL;
    Value y = cast(g, is_view(node) ? same_view(g, node, x.levels) : add_node(g, moved), SNUG_F32);
    if (x.zero) y = sub(g, y, reshape(g, x.zero, (Shape){0}));
    return mul(g, y, reshape(g, x.scale, (Shape){0}));
}

void multiply_integers(Graph *g) {
    rewrite(g, move_levels, NULL);
    rewrite(g, multiply_levels, NULL);
}

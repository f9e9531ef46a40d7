/* A product of dequantised bytes is a product of the bytes themselves, which is exact, with the zero points and the
 * scales applied to its result. */
#include "passes/match.h"
#include "passes/passes.h"

enum { LARGEST_TERM = 255 * 255 };

/* (levels - zero) * scale. The last two broadcast, and each may be NULL. */
typedef struct {
    Value levels, zero, scale;
} Dequantized;

/* Keeps extent 1 of each axis along which x is only repeated. */
static Value without_repeats(Graph *g, Value x) {
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (!x->strides.dim[axis] && x->shape.dim[axis]) x = slice(g, x, axis, 0, 1, 1);
    return x;
}

/* Steps over a cast to 16-bit floats and back. */
static Value unrounded(Value x, bool may_skip) {
    bool widens = may_skip && is_op(x, OP_CAST) && is_float(x->in[0]->dtype) && dtypes[x->in[0]->dtype].bits == 16;
    return widens && is_op(x->in[0], OP_CAST) && x->in[0]->in[0]->dtype == SNUG_F32 ? x->in[0]->in[0] : x;
}

static bool find_dequantized(Graph *g, const Node *product, int input, Dequantized *found) {
    Value x = product->in[input];
    /* A product of two activations may feed a softmax, which would magnify any change in rounding. */
    bool may_skip = has_weights(product);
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
static Value column_sums(Graph *g, const Node *product, Value b) {
    Node small = *product;
    Shape ones = product->in[0]->shape;
    for (int axis = 0; axis < ones.rank - 1; axis++) {
        bool has_taps = product->prim == PRIM_CONV && axis > 0;
        if (has_taps && is_padded(product, axis)) continue;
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

/* (a - zero) b, as a b - zero (1 b). The second term is usually a constant. */
static Value left_centred(Graph *g, const Node *product, const Dequantized *a, Value b) {
    Value sums = same_product(g, product, a->levels, b);
    return a->zero ? sub(g, sums, mul(g, column_sums(g, product, b), cast(g, a->zero, SNUG_S32))) : sums;
}

static Value in_bytes(Graph *g, const Node *product, const Dequantized *a, const Dequantized *b) {
    Value sums = left_centred(g, product, a, b->levels);
    if (!b->zero) return sums;
    return sub(g, sums, mul(g, left_centred(g, product, a, right_ones(g, product)), cast(g, b->zero, SNUG_S32)));
}

static Value centred_floats(Graph *g, const Node *conv, int input) {
    Dequantized parts;
    find_dequantized(g, conv, input, &parts);
    Value x = cast(g, parts.levels, SNUG_F32);
    return parts.zero ? sub(g, x, cast(g, parts.zero, SNUG_F32)) : x;
}

static Value in_floats(Graph *g, const Node *conv) {
    Node whole = *conv;
    whole.conv.is_whole = true;
    return same_product(g, &whole, centred_floats(g, conv, 0), centred_floats(g, conv, 1));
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

/* The byte kernel wastes its lanes on a narrow group. But so few products stay below 2^24, where f32 is exact. */
static bool suits_floats(const Node *product) {
    enum { WIDEST_GROUP = 8 };
    return product->prim == PRIM_CONV && product->conv.groups > 1 &&
           last_extent(product) <= WIDEST_GROUP * product->conv.groups &&
           terms_per_sum(product) <= (1 << 24) / LARGEST_TERM;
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
    if (!could_multiply_bytes(node) || !find_operand(g, node, 0, &a) || !find_operand(g, node, 1, &b) ||
        !is_whole(a.zero) || !is_whole(b.zero))
        return KEEP;
    Value sums = suits_floats(node) ? in_floats(g, node) : in_bytes(g, node, &a, &b);
    Value scale = a.scale && b.scale ? mul(g, a.scale, b.scale) : a.scale ? a.scale : b.scale;
    sums = cast(g, sums, node->dtype);
    return scale ? mul(g, sums, scale) : sums;
}

void multiply_integers(Graph *g) { rewrite(g, multiply_levels, NULL); }

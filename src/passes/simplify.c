/* Rewrites that do the same arithmetic with fewer or cheaper operations. */
#include <math.h>
#include <stdlib.h>

#include "base/hash.h"
#include "passes/match.h"
#include "passes/passes.h"

/* The x of 1 + erf(x / sqrt 2). */
static Value under_erf(const Node *node) {
    Value erf = beside(node, OP_ADD, 1);
    if (!erf || !is_op(erf, OP_ERF)) return NULL;
    Value x = beside(erf->in[0], OP_DIV, M_SQRT2);
    return x ? x : beside(erf->in[0], OP_MUL, M_SQRT1_2);
}

/* Exporters multiply x, 1/2 and 1 + erf in any order. */
static Value gelu_argument(Value a, Value b) {
    Value halved = beside(b, OP_MUL, 0.5), x = under_erf(a);
    if (halved && (x == halved || under_erf(halved) == a)) return x == halved ? x : a;
    for (int i = 0; i < 2 && equals(b, 0.5) && is_op(a, OP_MUL); i++)
        if (under_erf(a->in[i]) == a->in[1 - i]) return a->in[1 - i];
    return NULL;
}

static bool is_product(const Node *x) {
    bool is_forward = x->prim == PRIM_MATMUL || (x->prim == PRIM_CONV && x->conv.direction == CONV_FORWARD);
    return is_forward && x->uses == 1 && x->in[1]->dtype == SNUG_F32 && x->in[1]->constant;
}

static bool is_channel_constant(const Node *c, const Node *x) {
    return c->constant && is_per_channel(c) && (last_extent(c) == 1 || last_extent(c) == last_extent(x));
}

/* The index of the product in product + bias, or -1. */
static int biased_product(const Node *x) {
    for (int i = 0; i < 2 && is_op(x, OP_ADD) && x->uses == 1; i++)
        if (is_product(x->in[i]) && is_channel_constant(x->in[1 - i], x->in[i])) return i;
    return -1;
}

static Value with_inputs(Graph *g, const Node *node, Value a, Value b) {
    Node changed = *node;
    changed.in = (Value[]){a, b};
    return add_node(g, changed);
}

/* Scales in the layout that the weights have, which is cheaper than in the one they are viewed in. */
static Value scaled_product(Graph *g, const Node *product, Value scale) {
    Value w = product->in[1];
    Shape order = storage_order(&w->shape, &w->strides);
    w = mul(g, transpose(g, w, order), transpose(g, scale, order));
    return with_inputs(g, product, product->in[0], transpose(g, w, inverse_order(&order)));
}

static Value simplify_mul(Graph *g, Value a, Value b) {
    if (equals(b, 1)) return a;
    if (is_op(b, OP_SIGMOID) && b->in[0] == a) return unary(g, OP_SILU, a);
    Value x = gelu_argument(a, b);
    if (x) return unary(g, OP_GELU, x);
    int i = biased_product(a);
    if (!is_channel_constant(b, a) || (i < 0 && !is_product(a)) || !(b = foldable_scale(g, b))) return KEEP;
    return i < 0 ? scaled_product(g, a, b) : add(g, scaled_product(g, a->in[i], b), mul(g, a->in[1 - i], b));
}

static Value simplify_add(Graph *g, Value a, Value b) {
    int i = biased_product(a);
    return i >= 0 && is_channel_constant(b, a) ? add(g, a->in[i], add(g, a->in[1 - i], b)) : KEEP;
}

/* A modest power of two, whose reciprocal is exact. */
static bool divides_like_a_product(const Node *divisor, Number *value) {
    int exponent;
    return divisor->dtype == SNUG_F32 && is_scalar(divisor, value) && fabs(frexp(value->f, &exponent)) == 0.5 &&
           abs(exponent) < 100;
}

static Value simplify_map(Graph *g, const Node *map) {
    Number divisor;
    if (is_op(map, OP_DIV) && same_extents(map, map->in[0]) && divides_like_a_product(map->in[1], &divisor))
        return mul(g, map->in[0], scalar_like(g, map->in[0], 1 / divisor.f));
    if (is_op(map, OP_POW) && equals(map->in[1], 2) && same_extents(map, map->in[0]))
        return mul(g, map->in[0], map->in[0]);
    for (int i = 0; i < 2 && (is_op(map, OP_MUL) || is_op(map, OP_ADD)); i++) {
        if (!same_extents(map, map->in[i])) continue;
        Value simpler = (is_op(map, OP_MUL) ? simplify_mul : simplify_add)(g, map->in[i], map->in[1 - i]);
        if (simpler) return simpler;
    }
    return KEEP;
}

/* The taps of a window that never leaves its input, or 0. */
static int64_t inner_taps(const Node *pool) {
    Box all = whole_box(&pool->shape);
    int64_t count = 1;
    for (int axis = 1; axis < all.rank - 1; axis++) {
        Span read = needed_span(pool, 0, axis, &all);
        if (read.lo < 0 || read.hi > pool->in[0]->shape.dim[axis]) return 0;
        count *= pool->window.taps[axis - 1].size;
    }
    return count;
}

/* A sum over pixels commutes with a 1x1 convolution, which then has fewer pixels to do. */
static Value simplify_window(Graph *g, const Node *pool) {
    Value x = pool->in[0];
    if (pool->window.fold != FOLD_ARGMAX && is_pointwise(pool, pool->window.taps)) return x;
    int i = biased_product(x);
    Value conv = i < 0 ? x : x->in[i];
    if (pool->window.fold != FOLD_SUM || !is_product(conv) || conv->prim != PRIM_CONV ||
        !is_pointwise(conv, conv->conv.taps) || !inner_taps(pool) || volume(&pool->shape) * 2 > volume(&x->shape))
        return KEEP;
    const int64_t *extents = pool->shape.dim + 1;
    Value y =
        convolve(g, &conv->conv, window(g, FOLD_SUM, conv->in[0], pool->window.taps, extents), conv->in[1], extents);
    return i < 0 ? y : add(g, y, mul(g, x->in[1 - i], scalar_like(g, y, (double)inner_taps(pool))));
}

/* Solvers fold one axis, so neighbours are joined if their strides allow it. A large image is folded row by row first,
 * which a chain can do as the rows pass. So is a product, which the fold could not take in through a reshape. */
static Value simplify_reduce(Graph *g, const Node *node) {
    enum { LARGE = 128 << 10 };
    Value x = node->in[0];
    uint32_t axes = node->reduce.axes;
    if (node->reduce.fold == FOLD_ARGMAX || __builtin_popcount(axes) == 1) return KEEP;
    for (int axis = x->shape.rank - 1; axis >= 0; axis--) {
        for (int outer = axis - 1; axes >> axis & 1 && outer >= 0 && axes >> outer & 1; outer--) {
            Shape joined = x->shape, strides;
            joined.dim[axis] *= joined.dim[outer];
            joined.dim[outer] = 1;
            bool goes_by_rows =
                (outer <= 1 && node_bytes(x) >= LARGE) || (is_op(x, OP_MUL) && x->uses == 1 && last_extent(node) > 1);
            if (!restride(&x->shape, &x->strides, &joined, &strides) || (goes_by_rows && !g->is_for_gpu)) break;
            x = reshape(g, x, joined);
        }
        x = reduce(g, node->reduce.fold, x, axes & 1U << axis);
    }
    return x;
}

/* The last concatenation that began with a value, and the parts that it was given. */
typedef struct {
    Value first, result, *parts;
    int count;
    UT_hash_handle hh;
} Joined;

/* A concatenation that extends an earlier one contains it, so the two can share memory. */
static Value simplify_concat(Graph *g, Value node, Joined **table) {
    Pool *pool = g->pool;
    Joined *earlier;
    HASH_FIND_PTR(*table, node->in, earlier);
    if (!earlier) {
        earlier = NEW(pool, Joined, 1);
        earlier->first = node->in[0];
        HASH_ADD_PTR(*table, first, earlier);
    }
    Value result = node;
    int shared = earlier->count;
    if (shared && shared <= node->n_in && earlier->result->uses && earlier->result->along.axis == node->along.axis &&
        !memcmp(earlier->parts, node->in, shared * sizeof(Value))) {
        Value *parts = pool_copy(pool, node->in + shared - 1, node->n_in - shared + 1, sizeof(Value));
        parts[0] = earlier->result;
        result = concat(g, parts, node->n_in - shared + 1, node->along.axis);
    }
    earlier->result = result;
    earlier->parts = node->in;
    earlier->count = node->n_in;
    return result;
}

static Value simplify_node(Graph *g, Value node, void *concats) {
    switch (node->prim) {
    case PRIM_MAP: return simplify_map(g, node);
    case PRIM_WINDOW: return simplify_window(g, node);
    case PRIM_REDUCE: return simplify_reduce(g, node);
    case PRIM_CONV: return simplify_conv(g, node);
    case PRIM_TRANSPOSE: return simplify_transpose(g, node);
    case PRIM_CONCAT: return simplify_concat(g, node, concats);
    default: return KEEP;
    }
}

void simplify(Graph *g) {
    Joined *concats = NULL;
    rewrite(g, simplify_node, (void *)&concats);
}

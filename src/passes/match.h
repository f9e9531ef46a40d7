/* Patterns that the rewrites look for. Before fuse(), each map is one operation on its inputs, in order. */
#pragma once

#include "graph/builders.h"

static inline bool is_op(const Node *node, Opcode op) {
    return node->prim == PRIM_MAP && node->expr.instrs[node->expr.count - 1].op == op;
}

static inline bool equals(const Node *x, double wanted) {
    Number value;
    return is_scalar(x, &value) && as_double(x->dtype, value) == wanted;
}

static inline bool same_extents(const Node *a, const Node *b) { return same_shape(&a->shape, &b->shape); }

/* Whether x varies along its last axis at most. */
static inline bool is_per_channel(const Node *x) { return volume(&x->shape) == last_extent(x); }

/* Keeps extent 1 of each axis along which x is only repeated. */
static inline Value without_repeats(Graph *g, Value x) {
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (!x->strides.dim[axis] && x->shape.dim[axis]) x = slice(g, x, axis, 0, 1, 1);
    return x;
}

/* Takes the second operand off x, if that is an `op`. */
static inline Value peel(Value *x, Opcode op) {
    Value map = *x;
    if (!is_op(map, op) || !same_extents(map, map->in[0])) return NULL;
    *x = map->in[0];
    return map->in[1];
}

/* Whether all the rows of a product share its right operand. */
static inline bool has_weights(const Node *product) {
    const Node *b = product->in[1];
    return product->prim == PRIM_CONV || volume(&b->shape) == last_extent(product->in[0]) * last_extent(b);
}

/* The other operand of a commutative `op` that has the number `wanted`, to six digits, as one. */
Value beside(const Node *node, Opcode op, double wanted);

/* The same view of the 16-bit floats that x was widened from, or else x. */
Value before_widening(Graph *g, Value x);

/* Does that to a pair of values, if they come from the same type. */
void narrow_both(Graph *g, Value pair[2]);

/* A constant scale for each channel, in the form in which weights may be multiplied by it; or NULL if they may not. */
Value foldable_scale(Graph *g, Value scale);

/* Attention with fewer is not fused: most lanes would idle, and the scores are no larger than the keys anyway. */
enum { FEWEST_QUERIES = 8 };

/* The origin of a node that does the work of two. */
const char *joined_origins(Pool *pool, const char *first, const char *then);

/* Rules of simplify(), in convolutions.c. */
Value simplify_conv(Graph *g, const Node *conv);
Value simplify_transpose(Graph *g, const Node *view);
